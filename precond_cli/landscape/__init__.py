"""Losses: formulas, derivatives, critical points and descent. No I/O.

Start at `critical_points.py`. Each package imports only those before it in this list:
`arithmetic` runs a graph of operations over several kinds of number, `formula` reads text into a
graph, `losses` gives values and derivatives, `roots` solves equations from a given start,
`classify` gives a point its kind, and `search` finds the points. `point.py` holds the results.
"""
