"""The CPU back end that Numba compiles. Only `choice.py` loads it, for work that repays that."""
