"""The CPU back end of compiled kernels.

`backend.py` calls the kernels, which `library.py` loads from the machine code in `cache.py`.
`compiler.py` makes that code, in a process of its own, from `chain.py`, `kernels.py` and `tile.py`.
Only those four, and `scalars.py`, import Numba.
"""
