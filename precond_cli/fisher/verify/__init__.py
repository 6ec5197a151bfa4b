"""Judging a given P against the definition, and saying why it fails."""
