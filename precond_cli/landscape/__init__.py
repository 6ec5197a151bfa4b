"""Losses: formulas, derivatives, critical points and descent. No I/O.

Start at `critical_points.py`. A `formula` becomes one of the `losses`, which runs over each
`arithmetic`. The `search` finds points, and `classify` gives each its kind.
"""
