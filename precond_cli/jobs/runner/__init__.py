"""The one way from stored arrays to outputs. `operation.py` says what a command brings."""
