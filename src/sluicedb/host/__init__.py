"""The machine that Python runs on: its memory, threads and file system, and Numba's compiler."""
