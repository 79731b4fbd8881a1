"""Lay a matrix out for repeated products, and launch their kernels. `row_sums` describes the layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from sluicedb.backends.gpu.products import row_sums
from sluicedb.backends.gpu.products.arithmetic import SAMPLE_TYPES, real_type
from sluicedb.backends.gpu.products.staging import NO_COLUMN, StagedLayout, lay_out, stage_operand, staging_config
from sluicedb.backends.gpu.runtime.launch import Launch, Variant, current_stream
from sluicedb.backends.gpu.runtime.transfer import record_stream
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.errors import InputTypeError
from sluicedb.core.sizes import cdiv, power_of_two

HEAD_FLAG = -(2**31)  # the sign bit, which is set in the column of each row's first entry
FEW_COLUMNS = 3  # an operand with no more columns than this is quicker taken one column at a time


class Chunking(NamedTuple):
    """One way to cut a matrix's entries into chunks of equal length."""

    length: int
    first_rows: Tensor  # as in `ChunkedMatrix`
    split_rows: Tensor  # as `add_carries` takes them
    matrix: row_sums.ChunkedMatrix  # addresses of tensors that the `PreparedCsr` keeps alive


class PreparedCsr:
    """The GPU's `PreparedMatrix`, made from checked CSR arrays.

    Its entries are chunked in up to three ways: for a vector, for a staged vector, and for a dense matrix.

    `large` asks for staging even if the matrix is too small to gain by it, so that the self-check reaches those
    kernels.
    """

    def __init__(
        self, target: GpuTarget, pointers: Tensor, indices: Tensor, values: Tensor, width: int, large: bool
    ) -> None:
        self._target, self._rows, self._streams = target, len(pointers) - 1, {current_stream(values.device)}
        config, counts = staging_config(target), pointers.diff().long()
        starts = torch.cat([counts.new_zeros(1), counts.clamp(min=1).cumsum(0)])  # an empty row gets one entry
        self._entries = entries = int(starts[-1])
        lengths = _vector_chunk_length(target), _matrix_chunk_length(entries)
        padded = entries + max(config.window, *lengths) + 1  # kernels read whole chunks, and one head flag more
        self._columns, self._data = indices.new_full((padded,), NO_COLUMN, dtype=torch.int32), values.new_zeros(padded)
        stored = torch.ones(entries, dtype=torch.bool, device=values.device)
        stored[starts[:-1][counts == 0]] = False
        self._columns[:entries].masked_scatter_(stored, indices.int())
        self._data[:entries].masked_scatter_(stored, values)
        self._columns[starts] |= HEAD_FLAG
        self._row_ends = (starts[1:] - 1).int()
        self._for_vector, self._for_matrix = (self._chunk(starts, length) for length in lengths)

        self._staged: tuple[Chunking, StagedLayout] | None = None
        length = config.chunk_length(width)
        large = large or (entries >= config.min_entries and width > config.panel)  # one panel stays cached as it is
        if large and values.itemsize == 4 and length >= config.window // 2:
            layout = lay_out(self._columns[: cdiv(entries, length) * length].view(-1, length), width, config)
            self._staged = self._chunk(starts, length, layout), layout

    def __reduce__(self) -> NoReturn:  # a copy would keep the addresses of this one's tensors
        raise InputTypeError("a SparseMatrix on a GPU cannot be pickled or copied")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def to_csr(self) -> tuple[Tensor, Tensor, Tensor]:
        """Undo the layout. A negative column starts a row, and the one entry of each empty row is dropped."""
        columns, data = self._columns[: self._entries + 1], self._data[: self._entries + 1]
        starts, stored = (columns < 0).nonzero()[:, 0], (columns & NO_COLUMN) != NO_COLUMN
        empty = (~stored[starts]).long()
        return starts - (empty.cumsum(0) - empty), columns[stored] & NO_COLUMN, data[stored]

    def multiply(self, x: Tensor) -> Tensor:
        if x.ndim == 2 and x.shape[1] <= FEW_COLUMNS:
            return torch.stack([self.multiply(column) for column in x.T], 1)
        x, stream = x.contiguous(), self._use_stream()
        out = x.new_empty((self._rows, *x.shape[1:]))
        chunking, carries = (self._multiply_vector if x.ndim == 1 else self._multiply_matrix)(x, out, stream)
        if splits := chunking.split_rows.shape[0]:
            width = (x.shape[1] if x.ndim == 2 else 1) * (2 if x.is_complex() else 1)
            columns, split_rows = 2 if width <= 2 else 32, chunking.split_rows.data_ptr()
            launch = _bind(_carry_variant, x.device, splits * cdiv(width, columns), x.dtype, columns)
            launch(stream, out=out.data_ptr(), carries=carries.data_ptr(), split_rows=split_rows, width=width)
        return out

    def _multiply_vector(self, x: Tensor, out: Tensor, stream: int) -> tuple[Chunking, Tensor]:
        """Launch the product with a vector, all but its carries. Returns the chunking that it used, and the carries."""
        chunking = self._for_vector
        if self._staged and x.itemsize == 4:
            chunking, layout = self._staged
            source, picks, tasks = x, layout.picks, layout.tasks
            x = source.new_empty(picks.shape)
            launch = _bind(_stage_variant, x.device, tasks.shape[0], self._target)
            launch(stream, x=source.data_ptr(), picks=picks.data_ptr(), staged=x.data_ptr(), tasks=tasks.data_ptr())
        matrix, length, staged = chunking.matrix, chunking.length, chunking is not self._for_vector
        carries = x.new_empty(matrix.chunks)
        launch = _bind(_vector_variant, x.device, matrix.chunks, self._target, self._data.dtype, x.dtype, staged)
        launch(stream, matrix=matrix, length=length, x=x.data_ptr(), out=out.data_ptr(), carries=carries.data_ptr())
        return chunking, carries

    def _multiply_matrix(self, x: Tensor, out: Tensor, stream: int) -> tuple[Chunking, Tensor]:
        """Like `_multiply_vector`, for a dense matrix."""
        matrix, length, width = self._for_matrix.matrix, self._for_matrix.length, x.shape[1]
        columns, carries = min(32, max(8, power_of_two(width))), x.new_empty((matrix.chunks, width))
        programs = cdiv(matrix.chunks, _lanes(columns) // columns) * cdiv(width, columns)
        _bind(_matrix_variant, x.device, programs, self._target, self._data.dtype, x.dtype, columns)(
            stream, matrix=matrix, length=length, x=x.data_ptr(), out=out.data_ptr(), carries=carries.data_ptr(),
            width=width,
        )  # fmt: skip
        return self._for_matrix, carries

    def _chunk(self, starts: Tensor, length: int, staged: StagedLayout | None = None) -> Chunking:
        """Cut the entries into chunks. `starts` has the position of each row's first entry, and then their number.

        A *split row* is one that spans several chunks. `rows` has the row of each chunk's first entry.
        """
        edges = torch.arange(cdiv(self._entries, length) + 1, device=starts.device) * length
        rows = torch.searchsorted(starts, edges, right=True) - 1
        ending = ((starts[rows] < edges)[:-1] & (rows[1:] > rows[:-1])).nonzero()[:, 0]  # chunks that end a split row
        first_rows, split_rows = rows.int(), torch.stack([rows[ending], starts[rows[ending]] // length, ending], 1)
        columns, sectors = (staged.positions, staged.sectors) if staged else (self._columns, self._row_ends)
        matrix = row_sums.ChunkedMatrix(
            columns=columns.data_ptr(), data=self._data.data_ptr(), first_rows=first_rows.data_ptr(),
            row_ends=self._row_ends.data_ptr(), sectors=sectors.data_ptr(), chunks=len(edges) - 1,
        )  # fmt: skip
        return Chunking(length, first_rows, split_rows.int(), matrix)

    def _tensors(self) -> list[Tensor]:
        fields = [self._columns, self._data, self._row_ends, *self._for_vector, *self._for_matrix]
        fields += [*self._staged[0], *self._staged[1]] if self._staged else []
        return [field for field in fields if isinstance(field, Tensor)]

    def _use_stream(self) -> int:
        """Return the current stream, and keep torch from reusing this matrix's memory until its work ends."""
        device = self._columns.device
        if (stream := current_stream(device)) not in self._streams:
            record_stream(device, *self._tensors())
            self._streams.add(stream)
        return stream


def _vector_chunk_length(target: GpuTarget) -> int:
    """Entries in a chunk, for a vector that is not staged."""
    return 64 if target.family == "interpreter" else 1024


def _matrix_chunk_length(entries: int) -> int:
    """How many entries a chunk has, for a product with a dense matrix: an odd number of sectors of 8, from 1 to 63.

    Longer chunks leave fewer carries, but there must be enough chunks to fill the device, so the length grows by a
    sector for every 2**18 entries.
    """
    return 8 * (min(entries >> 18, 63) | 1)


def _lanes(columns: int) -> int:
    """Lanes in a program of `multiply_matrix` that takes so many columns of the operand."""
    return min(256, 16 * columns)


@functools.lru_cache(1024)
def _bind(choose: Callable[..., Variant], device: torch.device, programs: int, *arguments: object) -> Launch:
    """A cached launch of the variant `choose(*arguments)`. It is bound to the current device, so that is in the key."""
    return choose(*arguments).bind(programs)


def _type_choices(values: torch.dtype, x: torch.dtype) -> dict[str, Any]:
    return {"data": real_type(values), "COMPLEX": x.is_complex} | dict.fromkeys(("x", "out", "carries"), real_type(x))


def _stage_variant(target: GpuTarget) -> Variant:
    config = staging_config(target)
    warps = config.stage_threads // target.lanes
    return stage_operand.variant(picks="int16", PANEL=config.panel, STEP=config.step, warps=warps)


def _vector_variant(target: GpuTarget, values: torch.dtype, x: torch.dtype, staged: bool) -> Variant:
    config = staging_config(target)
    tile, threads = (config.window, config.sum_threads) if staged else (_vector_chunk_length(target), 128)
    return row_sums.multiply_vector.variant(
        columns="int16" if staged else "int32", TILE=tile, ROWS=min(threads, tile // 4), STAGED=staged,
        warps=threads // target.lanes, **_type_choices(values, x),
    )  # fmt: skip


def _matrix_variant(target: GpuTarget, values: torch.dtype, x: torch.dtype, columns: int) -> Variant:
    return row_sums.multiply_matrix.variant(
        columns="int32", LANES=_lanes(columns), COLUMNS=columns, warps=128 // target.lanes, **_type_choices(values, x)
    )


def _carry_variant(x: torch.dtype, columns: int) -> Variant:
    kind = real_type(x)
    return row_sums.add_carries.variant(out=kind, carries=kind, CHUNKS=512 // columns, COLUMNS=columns, warps=1)


def variants(target: GpuTarget) -> Iterator[Variant]:
    """A sample of the variants of the prepared products' kernels, for compiling without a GPU."""
    for types in SAMPLE_TYPES:
        yield from (_vector_variant(target, *types, staged=False), _matrix_variant(target, *types, columns=32))
        yield _carry_variant(types[1], columns=2)
    yield from (_stage_variant(target), _vector_variant(target, torch.float32, torch.float32, staged=True))
