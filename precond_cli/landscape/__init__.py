"""Losses: formulas, derivatives, critical points and descent. No I/O."""
