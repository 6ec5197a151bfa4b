"""Solving equations from given starts, in floats and in high precision."""
