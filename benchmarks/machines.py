"""Where a benchmark's arrays live. NumPy and torch share enough of an interface that only these methods differ."""

import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import psutil
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy array or a torch tensor, as the machine has it


class Machine(Protocol):
    """The array operations that differ between NumPy on the host and torch on a GPU."""

    xp: Any  # the array module
    device: str

    def normal(self, rows: int, dim: int, seed: int) -> Array:
        """Standard normal float32 values."""

    def largest(self, scores: Array, k: int) -> Array:
        """The columns of each row's k largest values, in any order."""

    def to_numpy(self, array: Array) -> NDArray[Any]: ...

    def synchronize(self) -> None:
        """Wait for all work that has been started."""

    def settle(self) -> None:
        """Clear up after one contender, so that the next has the machine to itself."""

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that `work` holds at one time, beyond what was held before it."""

    def libraries(self) -> list[str]:
        """What is loaded that bears on the timings."""


class Host:
    """The CPU. It never imports torch, whose thread pool and BLAS could displace those of the peers."""

    xp: Any = np
    device = "cpu"

    def normal(self, rows: int, dim: int, seed: int) -> Array:
        return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)

    def largest(self, scores: Array, k: int) -> Array:
        return np.argpartition(scores, -k, axis=1)[:, -k:]

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        pass

    def settle(self) -> None:
        time.sleep(0.25)  # idle BLAS and OpenMP threads spin for about a tenth of a second before they sleep
        if max(psutil.cpu_percent(0.1, percpu=True)) > 50:
            # Threads that spin while they wait for each other lose whole time slices, so the peers suffer most.
            print("warning: something else is using a core, which skews the next timing", file=sys.stderr)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        tracemalloc.start()  # sees NumPy's and Numba's arrays
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def libraries(self) -> list[str]:
        from threadpoolctl import threadpool_info

        return [
            f"{pool['prefix']} {pool['version']} ({pool.get('architecture')} kernels, {pool['num_threads']} threads)"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ]


class Accelerator:
    """A GPU, through torch."""

    def __init__(self, device: str) -> None:
        import torch

        self.xp: Any = torch
        self.device = device

    def normal(self, rows: int, dim: int, seed: int) -> Array:
        return self.xp.randn(rows, dim, device=self.device, generator=self.xp.Generator(self.device).manual_seed(seed))

    def largest(self, scores: Array, k: int) -> Array:
        return scores.topk(k, sorted=False).indices

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.cpu())

    def synchronize(self) -> None:
        self.xp.cuda.synchronize()

    def settle(self) -> None:
        self.xp.cuda.empty_cache()  # Faiss cannot use memory that torch keeps in reserve

    def peak_bytes(self, work: Callable[[], object]) -> int:
        self.xp.cuda.reset_peak_memory_stats()
        before = self.xp.cuda.memory_allocated()
        work()
        return int(self.xp.cuda.max_memory_allocated() - before)

    def libraries(self) -> list[str]:
        import triton

        return [f"torch {self.xp.__version__}", f"Triton {triton.__version__}"]
