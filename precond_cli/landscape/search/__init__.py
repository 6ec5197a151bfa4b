"""Finding critical points, and proving that a list of them is complete. Start at `box.py`."""
