"""What differs between GPUs, and the scan tiles that follow from it.

The tiles of sm_90 were tuned on an H100. The others were chosen with the compiler alone, to fit and not to spill.
"""

from typing import NamedTuple

import torch
import triton

from sluicedb.backends.protocols.backend import PLANE
from sluicedb.core.bounds import Tier
from sluicedb.core.errors import DeviceError
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec
from sluicedb.host.versions import release

TRIED = {"sm_90": ((3, 6), (3, 7), (3, 8), (3, 9))}  # the families on which the tests have run, and with which Tritons
INSTINCT = ("gfx90a", "gfx942", "gfx950")
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227}  # the most shared memory for one program
SHARED_KIB |= {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "gfx1151": 64}
LEAST_SHARED_KIB = 48  # assumed of any other family
VECTOR_BYTES = 16  # the widest load that a thread can make
DIRECT_LOAD_BYTES = {"gfx942": 4, "gfx950": 16}  # the most that an AMD thread can load straight into shared memory
MOST_THREADS = 1024  # in one program
SCORING_REGISTERS = 128  # for each thread. Left alone, the compiler spends twice as many on loading the query early

# Between them, these batch sizes and dimensions reach every tile.
BATCHES = (16, 32, 64, 128)
PCA_BATCHES = (*BATCHES, 256)
DIMS = range(1, 2049)


class GpuTarget(NamedTuple):
    """The kind and size of a GPU, which is all that the choice of kernels depends on."""

    family: str  # such as "sm_90" or "gfx942"
    units: int  # multiprocessors or compute units

    @property
    def tried(self) -> bool:
        """Whether the tests have run on this family with this Triton. If not, a self-check runs at first use."""
        return self.family == "interpreter" or release(triton.__version__) in TRIED.get(self.family, ())

    @property
    def nvidia(self) -> bool:
        return self.family.startswith("sm_")

    @property
    def radeon(self) -> bool:
        return not self.nvidia and self.family not in (*INSTINCT, "interpreter")

    @property
    def can_refine(self) -> bool:
        """Whether rescoring can check the 8-bit sketch first. Triton 3.7 fails to compile that branch for 64 lanes."""
        return self.lanes == 32 or release(triton.__version__) != (3, 7)

    @property
    def lanes(self) -> int:
        """Threads in a warp."""
        return 64 if self.family.startswith("gfx9") else 32

    @property
    def shared_bytes(self) -> int:
        return 1024 * SHARED_KIB.get(self.family, LEAST_SHARED_KIB)

    @property
    def rows_scored(self) -> int:
        """Rows that one program scores or sketches at a time. The interpreter pays by the operation, so takes more."""
        return 512 if self.family == "interpreter" else 64

    @property
    def screens_halves(self) -> bool:
        """Whether the float tier's bound for float16 products has been checked against these matrix units."""
        return self.family in ("sm_90", "interpreter")

    @property
    def screen_precision(self) -> str:
        """How the float tier multiplies float32: as three bfloat16 products on the matrix units, or as IEEE prescribes.

        No worst case is documented for the sums of Radeons' matrix units, and the interpreter has only the second way.
        """
        return "bf16x3" if self.has_float32_matrices else "ieee"

    @property
    def has_tf32(self) -> bool:
        return self.nvidia

    @property
    def has_float32_matrices(self) -> bool:
        """Whether the matrix units multiply float32. Radeons do that on their vector units."""
        return self.nvidia or self.family in INSTINCT

    def columns_projected(self, step: int) -> int:
        """How many columns a projection takes at a time, where a GPU takes `step`."""
        return 256 if self.family == "interpreter" else step

    def product_type(self, stored: str) -> str:
        """The type in which to multiply stored rows, so that none of their bits is lost."""
        if stored in ("int8", "uint8"):
            return self.product_type("float16")
        if self.family == "interpreter" and stored == "bfloat16":  # its bfloat16 arithmetic is wrong
            return "float32"
        if self.family == "gfx90a" and stored == "float16":  # its matrix units take anything below 2**-14 for zero
            return "float32"
        return stored


INTERPRETER = GpuTarget("interpreter", 1)


def direct_load_bytes(family: str) -> int:
    """How many bytes a thread can load straight into an AMD GPU's shared memory, the LDS, or 0 if it cannot.

    Such loads are experimental in Triton, so are used only with the releases that have run in the emulator.
    """
    return DIRECT_LOAD_BYTES.get(family, 0) if release(triton.__version__) <= (3, 9) else 0


def dots_load_directly(family: str) -> bool:
    """Whether Triton may be asked to load the operands of a loop's dots straight into the LDS.

    Before 3.9, if that loop is inside another, a wave refills a buffer with no barrier while others still read it.
    """
    return direct_load_bytes(family) > 0 and release(triton.__version__) >= (3, 9)


def describe(device: torch.device) -> tuple[str, GpuTarget]:
    """A GPU's name and target. Raises DeviceError for one without integer matrix units that Triton can use."""
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return gpu.name, GpuTarget(gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count)
    if gpu.major < 8:
        raise DeviceError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and 8.0 is needed")
    return gpu.name, GpuTarget(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count)


class ScanTile(NamedTuple):
    """The shape of a scan's program: it multiplies a tile of `rows` rows by a tile of `queries` queries."""

    rows: int
    queries: int
    step: int  # columns in one dot
    resident: bool  # the queries stay on the chip while rows stream past
    warps: int
    stages: int
    per_unit: int  # programs that share a multiprocessor
    registers: int | None = None  # for each thread


class RescoreConfig(NamedTuple):
    """The shape of a program that scores and selects for one query."""

    warps: int
    rows: int  # scored at a time
    block: int  # keys selected among at a time
    per_unit: int  # programs that share a multiprocessor


def rescore_config(target: GpuTarget, one_warp: bool) -> RescoreConfig:
    """The shape of the programs that rescore.

    `one_warp` is faster for many queries: each step of a program waits for the last, so small programs overlap better.
    """
    if target.family == "interpreter":
        return RescoreConfig(1, 128, 256, 2) if one_warp else RescoreConfig(8, target.rows_scored, 1024, 2)
    return RescoreConfig(1, 8, 256, 16) if one_warp else RescoreConfig(8, target.rows_scored, 2048, 2)


def scan_tile(target: GpuTarget, tier: Tier, width: int, batch: int) -> ScanTile:
    """The screen's tile for rows of `width` codes, or of `width` stored components in the float tier.

    The step is the one that pads the width least, where each step costs as much as 16 more columns.
    """
    queries = _tile_queries(batch)
    step = min((128, 64, 32), key=lambda size: cdiv(width, size) * (size + 16))
    if target.family == "interpreter":
        return ScanTile(256, queries, step, resident=tier != Tier.FLOAT and width <= 512, warps=4, stages=1, per_unit=2)
    if target.family == "sm_90":
        return _hopper_tile(tier, width, queries, step)
    step = 32 if tier == Tier.FLOAT or (tier == Tier.INT4 and target.radeon) else 64  # or Triton 3.8 spills there
    tile = _untuned_tile(target, queries, step, sums=1 if tier == Tier.INT8 else 2)
    return tile._replace(step=16, stages=1) if tier == Tier.FLOAT and target.radeon and _spills_sooner() else tile


def halves_tile(target: GpuTarget, dim: int, batch: int) -> ScanTile:
    """The float tier's tile if it multiplies float16."""
    queries = _tile_queries(batch)
    if target.family == "interpreter":
        return ScanTile(256, queries, 64, resident=False, warps=4, stages=1, per_unit=2)
    if queries == 128:
        return ScanTile(128, queries, 64, resident=False, warps=8, stages=4, per_unit=1)
    return ScanTile(64, queries, 64, resident=False, warps=4, stages=4, per_unit=2 if queries == 64 else 4)


def bytes_tile(target: GpuTarget, dtype: str, width: int, batch: int) -> ScanTile:
    """The screen's tile for stored bytes. It is the 8-bit sketch's, with fewer queries where registers run short."""
    if dtype == "uint8" or width > 384 or width % 16:
        batch = min(batch, 16 if target.radeon else 32 if width > 384 and width % 16 else 64)
    if not _spills_sooner():
        return scan_tile(target, Tier.INT8, width, batch)
    tile = scan_tile(target, Tier.INT8, width, min(batch, 64) if target.family == "sm_90" else batch)
    return tile._replace(step=32) if target.radeon and width % 16 else tile


def bits_tile(target: GpuTarget, width: int, batch: int) -> ScanTile:
    """The screen's tile for rows of `width` bytes of bits. A step of 32 bytes meets 256 components of each query."""
    queries = _tile_queries(batch)
    if target.family == "interpreter":
        return ScanTile(256, queries, 32, resident=width <= 64, warps=4, stages=1, per_unit=2)
    if target.family != "sm_90":  # ptxas spills a little unless it is told its limit
        return ScanTile(64, 16, 32, False, warps=4, stages=1, per_unit=4, registers=255 if target.nvidia else None)
    if width > 128:
        return ScanTile(128, queries, 32, resident=False, warps=8, stages=3, per_unit=1 if queries >= 64 else 2)
    fitting = 200 * 1024 // (256 * cdiv(width, 32) * queries)  # programs whose queries a multiprocessor holds
    if fitting == 1:
        return ScanTile(128, queries, 32, resident=True, warps=8, stages=3, per_unit=1)
    return ScanTile(64, queries, 32, resident=True, warps=4, stages=3, per_unit=min(fitting, 2 if queries > 32 else 6))


def pca_tile(target: GpuTarget, planes: int, batch: int, subgroup: int) -> ScanTile:
    """The tile of a PCA tier's scan, which keeps its queries on the chip and multiplies a plane at a time."""
    queries = _tile_queries(batch)
    if target.family == "interpreter":
        return ScanTile(128, queries, PLANE, resident=True, warps=4, stages=1, per_unit=2)
    if target.family == "sm_90":
        if batch <= 64:
            return ScanTile(64, 64, PLANE, resident=True, warps=4, stages=3, per_unit=4 if planes <= 3 else 2)
        if batch <= 128 or planes <= 3 or (subgroup == 2 and planes == 4):
            return ScanTile(64, 128, PLANE, resident=True, warps=4, stages=3, per_unit=3 if planes <= 3 else 2)
        return ScanTile(64, 256, PLANE, resident=True, warps=8, stages=3, per_unit=2 if planes == 4 else 1)
    wide = planes > (3 if target.radeon else 4)
    stages = 1 if wide or target.family not in SHARED_KIB else 2
    most, limit = (16, 255) if wide else (32, None)  # left to choose, NVIDIA's assembler would sooner spill
    return ScanTile(64, min(queries, most), PLANE, resident=True, warps=4, stages=stages, per_unit=4, registers=limit)


def page_tile(target: GpuTarget, planes: int, width: int, members: int) -> ScanTile:
    """The tile that screens a page of a partition, for about so many queries. `planes` is 0 for the 8-bit sketch."""
    step, resident = 128 if width % 128 == 0 else 64, planes > 0
    if target.family == "interpreter":
        return ScanTile(64, 64, 128, resident, warps=4, stages=1, per_unit=2)
    if target.family == "sm_90":
        if members < 64 or not 0 < planes <= 8:
            return ScanTile(64, 64, step, resident, warps=4, stages=3, per_unit=3 if planes <= 4 else 2)
        if members < 384:
            return ScanTile(64, 128, step, resident, warps=4, stages=3, per_unit=2 if planes <= 5 else 1)
        return ScanTile(64, 256, step, resident, warps=8, stages=3, per_unit=1)
    wide = planes > (3 if target.radeon and _spills_sooner() else 4)
    stages = 1 if wide or target.family not in SHARED_KIB else 2
    queries = 16 if planes > 4 or members < 24 or target.radeon else 32
    return ScanTile(64, queries, 64, resident, warps=4, stages=stages, per_unit=4)


def scores_tile(target: GpuTarget, spec: VectorSpec, batch: int) -> ScanTile:
    """The tile of the full scan, which launches one program for each tile."""
    queries = min(_tile_queries(batch), 64)
    if target.family == "interpreter":
        return ScanTile(256, queries, 128, resident=False, warps=4, stages=1, per_unit=0)
    if target.family == "sm_90":
        step = 32 if spec.dtype == "float32" or (spec.dim % 2 and queries == 64) else 64
        return ScanTile(128, queries, step, resident=False, warps=4 if queries == 16 else 8, stages=3, per_unit=0)
    return _untuned_tile(target, queries, 32, sums=2)


def _spills_sooner() -> bool:
    """Whether this Triton needs smaller tiles in a few scans, to keep them in registers."""
    return release(triton.__version__) == (3, 8)


def _tile_queries(batch: int) -> int:
    """How many queries of a batch a tile takes."""
    return next((size for size in BATCHES if batch <= size), BATCHES[-1])


def _hopper_tile(tier: Tier, width: int, queries: int, step: int) -> ScanTile:
    """The screen's tile on sm_90."""
    if tier != Tier.INT8:
        queries = min(queries, 64)
    if tier == Tier.FLOAT and queries == 16:
        return ScanTile(64, queries, min(step, 64), resident=False, warps=4, stages=3, per_unit=4)
    if tier == Tier.FLOAT and queries == 64 and width % 4:  # loads of single items take more registers
        return ScanTile(128, queries, 32, resident=False, warps=8, stages=3, per_unit=1)
    if tier == Tier.FLOAT:  # under Triton 3.9 the widest spills a little, unless ptxas is told its limit
        limit = 255 if queries == 64 else None
        return ScanTile(128, queries, min(step, 64), resident=False, warps=8, stages=3, per_unit=1, registers=limit)
    if width <= 512:
        stages, per_unit = 2 if queries == 128 else 3, 2 if queries >= 64 or width > 192 else 4
        return ScanTile(64, queries, step, resident=True, warps=4, stages=stages, per_unit=per_unit)
    if queries == 128:
        return ScanTile(128, queries, step, resident=False, warps=8, stages=4, per_unit=1)
    if queries == 64 and width <= 768 and tier == Tier.INT8:
        return ScanTile(64, queries, step, resident=True, warps=4, stages=3, per_unit=1)
    step = 256 if width % 256 == 0 and tier == Tier.INT8 else step
    return ScanTile(64, queries, step, resident=False, warps=4, stages=3, per_unit=2 if queries > 16 else 6)


def _untuned_tile(target: GpuTarget, queries: int, step: int, sums: int) -> ScanTile:
    """A small tile that fits the family. `sums` is 2 for a kernel that holds twice the operands of a plain dot."""
    if target.family not in SHARED_KIB:
        return ScanTile(64, 16, 32, resident=False, warps=4, stages=1, per_unit=4)
    if target.family in INSTINCT:  # whose 64 lanes share a tile among twice the threads
        return ScanTile(64, min(queries, 64), step, resident=False, warps=4, stages=2, per_unit=4)
    if target.nvidia:
        return ScanTile(64, min(queries, 64 // sums), step, resident=False, warps=4, stages=3, per_unit=4)
    return ScanTile(64, min(queries, 32 // sums), step, resident=False, warps=4, stages=2, per_unit=4)
