"""Save and load an index: a JSON header, then the live rows' numbers and vectors in alternating blocks.

Sketches are not saved. They are quick to rebuild, and their layout differs between backends.
"""

import json
import operator
import os
from dataclasses import replace

import numpy as np

from sluicedb.backends.protocols.backend import Backend, VectorSpec
from sluicedb.core import checks
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.dense.state import BadRow, State
from sluicedb.files import BlockReader, BlockWriter, local_path, replacing

MAGIC = b"SLUICEDX"
VERSION = 1


def save(state: State, path: str | os.PathLike[str]) -> None:
    table = state.table
    header = {**table.spec._asdict(), "rows": state.live, "row_count": state.row_count}
    with replacing(path) as file:
        blocks = BlockWriter(file, MAGIC, VERSION)
        blocks.write(np.frombuffer(json.dumps(header).encode(), np.uint8))
        for pick in state.live_chunks():
            if len(rows := pick(table.rows)):
                blocks.write(to_numpy(rows))
                blocks.write(to_numpy(pick(table.vectors)))


def load(backend: Backend, path: str | os.PathLike[str], vectors_on: str) -> State:
    with local_path(path).open("rb") as file:
        blocks = BlockReader(file, MAGIC, VERSION, "index")
        spec, live, row_count = read_header(blocks)
        state = replace(State.new(backend, spec, live, vectors_on), row_count=row_count)
        while state.slots < live:
            numbers, vectors = blocks.read(), blocks.read()
            count = len(numbers) // 4
            if len(numbers) % 4 or not 0 < count <= live - state.slots or len(vectors) != count * spec.row_bytes:
                raise blocks.damaged("its blocks do not match its header")
            rows = numbers.view(np.int32)
            if rows.min() < 0 or rows.max() >= row_count:
                raise blocks.damaged("a row number is out of range")
            try:
                state = state.append(vectors.view(numpy_dtype(spec.dtype)).reshape(count, spec.dim), rows)
            except BadRow as bad:
                raise blocks.damaged(f"row {rows[bad.position]} is not a valid vector") from None
        if blocks.left:
            raise blocks.damaged(f"{blocks.left} bytes follow its last block")
        if not state.in_order and not np.diff(np.sort(to_numpy(state.table.rows[:live]))).all():
            raise blocks.damaged("a row number is repeated")
    return state


def read_header(blocks: BlockReader) -> tuple[VectorSpec, int, int]:
    text = blocks.read().tobytes()
    try:
        header = json.loads(text)
        live, row_count = operator.index(header["rows"]), operator.index(header["row_count"])
        spec = VectorSpec(
            checks.dimension(header["dim"]), checks.metric_name(header["metric"]), checks.storage_name(header["dtype"])
        )
    except (KeyError, TypeError, ValueError) as error:
        raise blocks.damaged(f"its header is not valid ({error})") from error
    if not 0 <= live <= row_count <= checks.MAX_ROWS or live * spec.row_bytes > blocks.left:
        raise blocks.damaged(f"it is too short for {live} rows, so it may be truncated")
    return spec, live, row_count
