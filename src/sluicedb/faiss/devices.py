"""Where an index runs: copies on the CPU or a GPU, the number of GPUs, and the number of CPU threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sluicedb.backends import choose
from sluicedb.faiss.base.index import AnyIndex, Index, check_index
from sluicedb.faiss.base.wrapper import joined
from sluicedb.faiss.coded.ivf_scalar import IndexIVFScalarQuantizer
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.errors import FaissValueError
from sluicedb.faiss.factory import ParameterSpace
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.ivf import IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.ivf_base import IndexIVF
from sluicedb.faiss.wrappers import spreading
from sluicedb.host import threads

INDICES_CPU, INDICES_IVF, INDICES_32_BIT, INDICES_64_BIT = range(4)
MAX_THREADS = threads.CORES  # before any call of `omp_set_num_threads`


def get_num_gpus() -> int:
    """Count the GPUs that sluicedb can use.

    Returns
    -------
    int
    """
    backend = choose("auto")[0]
    return int(backend.xp.cuda.device_count()) if backend.name.startswith("cuda") else 0


def get_compile_options() -> str:
    """Describe the build, as Faiss does.

    Returns
    -------
    str
        Has the word "GPU" if there is one, which is what programs look for.
    """
    return "OPTIMIZE GPU " if get_num_gpus() else "OPTIMIZE "


def omp_set_num_threads(num_threads: int) -> None:
    """Limit the threads of all of sluicedb's CPU kernels in this process.

    Parameters
    ----------
    num_threads : int
        The limit is at least 1, and at most one thread a core.
    """
    threads.CORES = max(1, min(arguments.integer(num_threads, "num_threads"), MAX_THREADS))


def omp_get_max_threads() -> int:
    """Get the limit on the threads of CPU kernels.

    Returns
    -------
    int
    """
    return threads.CORES


class StandardGpuResources:
    """Has no effect: memory comes from torch's allocator, and work runs on torch's current stream."""

    def setTempMemory(self, size: int) -> None:
        """Has no effect.

        Parameters
        ----------
        size : int
        """

    def noTempMemory(self) -> None:
        """Has no effect."""

    setPinnedMemory, setDefaultNullStreamAllDevices = setTempMemory, noTempMemory


@dataclass(slots=True)
class GpuClonerOptions:
    """Stands for all of Faiss's options and configs for GPUs.

    Attributes
    ----------
    useFloat16 : bool
        Whether a flat index stores float16.
    shard : bool
        Whether several GPUs each hold a share of the vectors, and not a copy of all.
    device : int or str
        The GPU for the `GpuIndex` constructors.
    useFloat16CoarseQuantizer, useFloat16LookupTables, usePrecomputed, usePrecomputedTables : bool
        Have no effect.
    storeTransposed, interleavedLayout, use_cuvs, allowCpuCoarseQuantizer, verbose : bool
        Have no effect.
    indicesOptions, reserveVecs, shard_type : int
        Have no effect.
    """

    useFloat16: bool = False
    device: int | str = 0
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
GpuIndexIVFScalarQuantizerConfig = GpuClonerOptions
GpuParameterSpace = ParameterSpace


def device_name(device: int | str) -> str:
    """Turn a GPU's number into sluicedb's name for it. A name is returned as it is."""
    return device if isinstance(device, str) else f"cuda:{arguments.integer(device, 'device')}"


def clone_index(index: AnyIndex) -> AnyIndex:
    """Copy an index.

    Parameters
    ----------
    index : Index

    Returns
    -------
    Index
        An independent index of the same class, on the same device.
    """
    return check_index(index)._copy(None)


def index_cpu_to_gpu(
    res: StandardGpuResources | None, device: int | str, index: AnyIndex, options: GpuClonerOptions | None = None
) -> AnyIndex:
    """Copy an index to an NVIDIA or AMD GPU.

    Parameters
    ----------
    res : StandardGpuResources or None
        Not used.
    device : int or str
        The GPU's number, or a device's name.
    index : Index
    options : GpuClonerOptions, optional
        Only `useFloat16` has an effect.

    Returns
    -------
    Index
        An independent index of the same class.

    Raises
    ------
    RuntimeError
        If there is no such GPU.
    """
    return check_index(index)._copy(device_name(device), "float16" if options and options.useFloat16 else None)


def index_gpu_to_cpu(index: Index) -> Index:
    """Copy an index to the CPU.

    Parameters
    ----------
    index : Index

    Returns
    -------
    Index
        An independent index of the same class. A flat one stores float32, and shards or replicas become one.
    """
    return joined(check_index(index)._frozen())._copy("cpu", "float32")


def index_cpu_to_gpus_list(
    index: Index, co: GpuClonerOptions | None = None, gpus: Sequence[int | str] | None = None, ngpu: int = -1
) -> Index:
    """Copy an index to some GPUs.

    Parameters
    ----------
    index : Index
    co : GpuClonerOptions, optional
    gpus : sequence of int or str, optional
        By default, the first `ngpu`.
    ngpu : int
        By default, all.

    Returns
    -------
    Index
        For one GPU, an index of the same class. For several, `IndexReplicas`, or with `co.shard`, `IndexShards`.

    Raises
    ------
    RuntimeError
        If there is no GPU.
    """
    if gpus is None:
        gpus = range(get_num_gpus() if ngpu == -1 else arguments.integer(ngpu, "ngpu"))
    if not len(gpus):
        raise FaissValueError(f"there is no GPU to move the index to: {choose('auto')[1].reason}")
    if len(gpus) == 1:
        return index_cpu_to_gpu(None, gpus[0], index, co)
    spread = spreading.shard if co and co.shard else spreading.replicate
    return spread(check_index(index), list(map(device_name, gpus)), "float16" if co and co.useFloat16 else None)


def index_cpu_to_all_gpus(index: Index, co: GpuClonerOptions | None = None, ngpu: int = -1) -> Index:
    """Copy an index to every GPU.

    Parameters
    ----------
    index, co, ngpu
        As for `index_cpu_to_gpus_list`, which also lists the errors.

    Returns
    -------
    Index
    """
    return index_cpu_to_gpus_list(index, co, ngpu=ngpu)


class _GpuIndexType(type):
    """The metaclass of `GpuIndexFlatL2` and the like, which have no instances of their own.

    An index has the same class on every device. So calling one of these makes an index of the class `kind` and moves
    it to the GPU, and `isinstance` is true of any index of that class that is on a GPU.
    """

    kind: Any

    def __call__(
        cls, res: StandardGpuResources, *given: Index | int | GpuClonerOptions, config: GpuClonerOptions | None = None
    ) -> Index:
        """Make an index on a GPU. In `isinstance`, this class stands for any index of its kind that is on a GPU.

        Parameters
        ----------
        res : StandardGpuResources
            Not used.
        *given
            An index to copy, or the arguments of the class without "Gpu". An IVF index's quantizer may be left out.
        config : GpuClonerOptions, optional

        Returns
        -------
        Index
        """
        if given and isinstance(last := given[-1], GpuClonerOptions):
            given, config = given[:-1], last
        if len(given) == 1 and isinstance(given[0], cls.kind):
            index: Index = given[0]
        elif issubclass(cls.kind, IndexIVF) and given and not isinstance(given[0], Index):
            metric = given[{IndexIVFFlat: 2, IndexIVFScalarQuantizer: 3}.get(cls.kind, 4) :][:1]
            index = cls.kind(IndexFlat(given[0], *metric), *given)  # type: ignore[arg-type]
        else:
            index = cls.kind(*given)
        return index_cpu_to_gpu(res, config.device if config else 0, index, config)

    def __instancecheck__(cls, index: Any) -> bool:
        return isinstance(index, cls.kind) and index.device != "cpu"


def _gpu_class(kind: type[Index]) -> Any:
    return _GpuIndexType(f"Gpu{kind.__name__}", (), {"kind": kind, "__doc__": _GpuIndexType.__call__.__doc__})


GpuIndex, GpuIndexFlat, GpuIndexFlatL2, GpuIndexFlatIP = map(_gpu_class, (Index, IndexFlat, IndexFlatL2, IndexFlatIP))
GpuIndexIVF, GpuIndexIVFFlat, GpuIndexIVFPQ, GpuIndexIVFScalarQuantizer = map(
    _gpu_class, (IndexIVF, IndexIVFFlat, IndexIVFPQ, IndexIVFScalarQuantizer)
)
