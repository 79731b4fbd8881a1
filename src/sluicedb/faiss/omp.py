"""How many threads the CPU uses."""

from sluicedb.backends.cpu import threads
from sluicedb.faiss import arguments

MOST_THREADS = threads.CORES


def omp_set_num_threads(num_threads: int) -> None:
    """Limit the threads of all of sluicedb's CPU kernels in this process, to at most NUMBA_NUM_THREADS."""
    threads.CORES = min(arguments.count(num_threads, "num_threads"), MOST_THREADS)


def omp_get_max_threads() -> int:
    return threads.CORES
