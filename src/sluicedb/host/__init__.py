"""Running code on the CPU, for either backend: the thread pool, Numba's compiler, and building posting lists."""
