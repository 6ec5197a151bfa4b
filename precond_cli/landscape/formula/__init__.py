"""From text to a graph, its derivatives, and simpler forms of it."""
