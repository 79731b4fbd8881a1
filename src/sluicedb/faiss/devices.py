"""Move indexes to and from a GPU."""

import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sluicedb.backends import choose
from sluicedb.faiss.base.index import AnyIndex, Index, checked
from sluicedb.faiss.common.errors import RefusedError
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.ivf import IndexIVF, IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.parameters import ParameterSpace
from sluicedb.faiss.processors import get_num_gpus

INDICES_CPU, INDICES_IVF, INDICES_32_BIT, INDICES_64_BIT = range(4)


class StandardGpuResources:
    """Has no effect: memory comes from torch's allocator, and work runs on torch's current stream."""

    def setTempMemory(self, size: int) -> None:
        pass

    def noTempMemory(self) -> None:
        pass

    def setPinnedMemory(self, size: int) -> None:
        pass

    def setDefaultNullStreamAllDevices(self) -> None:
        pass


@dataclass(slots=True)
class GpuClonerOptions:
    """Stands for all of Faiss's options and configs for GPUs."""

    useFloat16: bool = False  # a flat index stores float16
    device: int | str = 0  # for the GpuIndex constructors
    # These have no effect.
    useFloat16CoarseQuantizer: bool = False
    useFloat16LookupTables: bool = False
    usePrecomputed: bool = False
    usePrecomputedTables: bool = False
    indicesOptions: int = INDICES_64_BIT
    reserveVecs: int = 0
    storeTransposed: bool = False
    interleavedLayout: bool = True
    use_cuvs: bool = False
    allowCpuCoarseQuantizer: bool = False
    shard: bool = False
    shard_type: int = 1
    verbose: bool = False


GpuMultipleClonerOptions = GpuIndexFlatConfig = GpuIndexIVFFlatConfig = GpuIndexIVFPQConfig = GpuClonerOptions
GpuParameterSpace = ParameterSpace


def device_name(device: int | str) -> str:
    """A GPU's number, or any of sluicedb's names for a device."""
    return device if isinstance(device, str) else f"cuda:{operator.index(device)}"


def clone_index(index: AnyIndex) -> AnyIndex:
    """An independent copy on the same device."""
    return checked(index)._copy(index.device)


def index_cpu_to_gpu(
    res: object, device: int | str, index: AnyIndex, options: GpuClonerOptions | None = None
) -> AnyIndex:
    """A copy on an NVIDIA or AMD GPU. Raises RuntimeError if there is no such GPU."""
    return checked(index)._copy(device_name(device), "float16" if options and options.useFloat16 else None)


def index_gpu_to_cpu(index: AnyIndex) -> AnyIndex:
    return checked(index)._copy("cpu", "float32")


def index_cpu_to_gpus_list(
    index: AnyIndex, co: GpuClonerOptions | None = None, gpus: Sequence[int | str] | None = None, ngpu: int = -1
) -> AnyIndex:
    """A copy on the first of the GPUs."""
    if gpus is None:
        gpus = range(get_num_gpus() if ngpu == -1 else ngpu)
    if not len(gpus):
        raise RefusedError(f"there is no GPU to move the index to: {choose('auto')[1].reason}")
    if len(gpus) > 1:
        advice = "sluicedb.cluster.ShardedIndex spreads exact search over several"
        warnings.warn(f"the index goes to the first of the {len(gpus)} GPUs; {advice}", RuntimeWarning, stacklevel=2)
    return index_cpu_to_gpu(None, gpus[0], index, co)


def index_cpu_to_all_gpus(index: AnyIndex, co: GpuClonerOptions | None = None, ngpu: int = -1) -> AnyIndex:
    return index_cpu_to_gpus_list(index, co, ngpu=ngpu)


class _OnGpu(type):
    """There is one class for each kind of index on all devices, so Faiss's GPU classes only make and recognise them."""

    kind: Any

    def __call__(cls, res: object, *given: Any, config: GpuClonerOptions | None = None) -> Any:
        if given and isinstance(given[-1], GpuClonerOptions):
            given, config = given[:-1], given[-1]
        if len(given) == 1 and isinstance(given[0], cls.kind):
            index = given[0]
        elif issubclass(cls.kind, IndexIVF) and not isinstance(given[0], Index):
            metric = given[2:3] if cls.kind is IndexIVFFlat else given[4:5]
            index = cls.kind(IndexFlat(given[0], *metric), *given)
        else:
            index = cls.kind(*given)
        return index_cpu_to_gpu(res, config.device if config else 0, index, config)

    def __instancecheck__(cls, index: Any) -> bool:
        return isinstance(index, cls.kind) and index.device != "cpu"


GpuIndex, GpuIndexFlat, GpuIndexFlatL2, GpuIndexFlatIP, GpuIndexIVF, GpuIndexIVFFlat, GpuIndexIVFPQ = (
    _OnGpu(f"Gpu{kind.__name__}", (), {"kind": kind})
    for kind in (Index, IndexFlat, IndexFlatL2, IndexFlatIP, IndexIVF, IndexIVFFlat, IndexIVFPQ)
)
