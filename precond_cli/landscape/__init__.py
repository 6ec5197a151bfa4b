"""Losses: formulas, derivatives, critical points and descent. No I/O.

Text to graph    tokens, parser, functions, graph, calculus, factors, moments
Arithmetic       floats, intervals, precise, series, elimination
Losses           loss, equations, data, network
Finding points   search (prune, newton, branches, polish, kinks), survey for networks, budget
Verdicts         point, proven, verdict (taylor, forms, squares, spheres), rounded, matrix
Entry points     api, examine
"""
