"""Kernels take their arguments by name, in groups, and a wrong one is an error and not a wrong address."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

pytest.importorskip("triton")
torch = pytest.importorskip("torch")

import triton.language as tl  # noqa: E402

from sluicedb.backends.gpu.runtime import triton_internals  # noqa: E402
from sluicedb.backends.gpu.runtime.launch import (  # noqa: E402
    F32,
    F64,
    Int,
    Long,
    Pointer,
    Real,
    Tile,
    current_stream,
    device_function,
    kernel,
)

pytestmark = [pytest.mark.triton, pytest.mark.quick]


class Matrix(NamedTuple):
    items: Pointer  # [rows, width]
    width: Long


class Scaling(NamedTuple):
    column: Int
    factor: Real
    offsets: F32  # [rows]


@device_function
def from_row(matrix: Matrix, row: Tile) -> Matrix:
    return Matrix(items=matrix.items + row * matrix.width, width=matrix.width)


@kernel(unaligned=("matrix.items", "scaling"))
def scale_column(matrix: Matrix, scaling: Scaling, out: F64, ROWS: tl.constexpr) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rest = from_row(matrix, row)
    tl.store(
        out + row, tl.load(rest.items + scaling.column).to(tl.float64) * scaling.factor + tl.load(scaling.offsets + row)
    )


def launch_and_check(device):
    place = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    x, offsets = torch.arange(25, dtype=torch.int16, device=place)[1:], torch.arange(9.0, device=place)[1:]
    out, matrix = torch.zeros(8, dtype=torch.float64, device=place), Matrix(items=x.data_ptr(), width=3)
    launch = scale_column.variant(items="int16", ROWS=4).bind(2, matrix=matrix)
    launch(current_stream(place), out=out.data_ptr(), scaling=Scaling(column=2, factor=0.5, offsets=offsets.data_ptr()))
    assert out.tolist() == (x[2::3] * 0.5 + offsets).tolist()


def test_a_kernel_reads_the_fields_of_its_groups(device):
    launch_and_check(device)


@pytest.mark.gpu
def test_an_unknown_triton_launches_by_its_public_route(monkeypatch):
    monkeypatch.setattr(triton_internals, "DIRECT_LAUNCH", False)
    launch_and_check("cuda")


def test_a_wrong_argument_is_refused_before_anything_runs(device):
    variant = scale_column.variant(items="int16", ROWS=4)
    launch, matrix, scaling = variant.bind(1), Matrix(0, 0), Scaling(0, 0.0, 0)
    for message, arguments in (
        ("missing .* 'out'", {"matrix": matrix, "scaling": scaling}),
        ("unexpected .* 'extra'", {"matrix": matrix, "scaling": scaling, "out": 0, "extra": 0}),
        ("takes a Matrix as matrix, not Scaling", {"matrix": scaling, "scaling": matrix, "out": 0}),
        ("takes a Scaling as scaling", {"matrix": matrix, "scaling": tuple(scaling), "out": 0}),
    ):
        with pytest.raises(TypeError, match=message):
            launch(0, **arguments)
    with pytest.raises(TypeError, match="positional"):
        launch(0, matrix, scaling, 0)
    with pytest.raises(TypeError, match=r"no arguments named \['ROWS'\]"):
        variant.bind(1, ROWS=8)


class Hidden(NamedTuple):
    values: F32


def test_a_kernel_is_checked_where_it_is_defined(device):
    def hiding(group: Hidden) -> None: ...

    assert scale_column.aligned == [(2,)]
    with pytest.raises(TypeError, match=r"cannot take `group\.values: F32`"):
        kernel()(hiding)
    with pytest.raises(TypeError, match=r"no \['matrix\.item'\]"):
        kernel(unaligned=("matrix.item",))(scale_column.jit.fn)


def test_kernels_that_compile_side_by_side_load_one_at_a_time(device):
    from sluicedb.backends.gpu.runtime import triton_internals

    loading, overlaps = [], []

    class Compiled:
        function = packed_metadata = None

        @property
        def run(self):
            loading.append(self)
            time.sleep(0.01)
            overlaps.append(len(loading))
            loading.pop()
            return print

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: triton_internals.runner(Compiled(), (1,)), range(8)))
    assert overlaps == [1] * 8
