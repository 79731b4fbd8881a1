"""How many threads the CPU uses, and how many GPUs there are."""

import operator

from sluicedb.backends import choose
from sluicedb.host import threads

MOST_THREADS = threads.CORES


def get_num_gpus() -> int:
    backend = choose("auto")[0]
    return int(backend.xp.cuda.device_count()) if backend.name.startswith("cuda") else 0


def get_compile_options() -> str:
    """Has the word "GPU" if there is one, which is what programs look for."""
    return "OPTIMIZE GPU " if get_num_gpus() else "OPTIMIZE "


def omp_set_num_threads(num_threads: int) -> None:
    """Limit the threads of all of sluicedb's CPU kernels in this process, to `num_threads`, which is at least 1."""
    threads.CORES = max(1, min(operator.index(num_threads), MOST_THREADS))


def omp_get_max_threads() -> int:
    return threads.CORES
