"""From text to a graph, its derivatives, and simpler forms of it. Start at `parser.py`."""
