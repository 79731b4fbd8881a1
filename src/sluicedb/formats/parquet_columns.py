"""A Parquet file's columns, with what Arrow's reader alone would change or leave out: INT96 times and pandas' index."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core import sequences
from sluicedb.core.errors import InputError
from sluicedb.formats.column_mapping import PANDAS_INDEX, ColumnMapping
from sluicedb.store.query.results import CLASH_PREFIX
from sluicedb.store.schema import times
from sluicedb.store.schema.kinds import LIST, Column, element_namer
from sluicedb.store.schema.times import RowNamer

PERIOD = "pandas.period"
# Writers that may give an INT96 time before 1970 a negative time of day: Arrow's C++ before 23, its forks, and its Go.
FAULTY_WRITER = re.compile(r"parquet-(cpp|go)(?!-arrow version (2[3-9]|[3-9]\d|\d{3})\.)")
WRAP_MS, WRAP_NS = divmod(2**64, 10**6)  # 2**64 nanoseconds, about 584 years


def flatten(batch: Any, mapping: ColumnMapping) -> dict[str, Column]:
    """A record batch's columns, with the members of structs under dotted names."""
    found = list(_flatten_struct(batch.to_struct_array(), mapping, ""))
    if len(dict(found)) < len(found):
        raise InputError("two of its columns have the same name")
    return dict(found)


def _flatten_struct(struct: Column, mapping: ColumnMapping, prefix: str) -> Iterator[tuple[str, Column]]:
    for member, values in zip(struct.type, struct.flatten(), strict=True):
        name = prefix + member.name
        if pa.types.is_struct(values.type) and not mapping.is_sparse(name):
            yield from _flatten_struct(values, mapping, f"{name}.")
        elif _is_period(member) and not mapping.is_skipped(name):
            raise InputError(
                f"the column {name!r} holds pandas periods; save them as timestamps or as text, or see --skip"
            )
        else:
            yield name, values


def _is_period(field: Any) -> bool:
    """Whether a field holds pandas periods. Unless pandas has registered the type, only the field's metadata tells."""
    field = getattr(field.type, "value_field", field)
    written = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return bool(getattr(field.type, "extension_name", written) == PERIOD)


def faulty_int96_units(metadata: Any) -> set[str]:
    """The units that a file's INT96 times may have had, if a faulty writer made it. Otherwise the set is empty."""
    if not FAULTY_WRITER.match(metadata.created_by or ""):
        return set()
    stored = (metadata.metadata or {}).get(b"ARROW:schema")
    types = stored and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))).types
    return set(re.findall(r"timestamp\[(\w+)", str(types))) or {"ns", "us"}


def from_int96(
    milliseconds: Column, nanoseconds: Column, column: str, mapping: ColumnMapping, units: set[str], name_row: RowNamer
) -> Column:
    """Combine two readings of an INT96 column into timestamps or, if --type asks for it, into text.

    No unit of Arrow's holds every INT96 time. Milliseconds are cut, and nanoseconds wrap outside the years 1677 to
    2262. But they wrap modulo 2**64, so the difference between the two is exactly what was cut.

    A faulty writer's times before 1970 are read 2**64 ns too late. They are told from real times by being impossible
    in the `units` that they were written from: beyond the range of nanoseconds, or off a whole microsecond by the last
    digits of 2**64. A time that is sound in one of the units and late in another is refused.
    """
    if sequences.is_list(milliseconds.type):
        name_element = element_namer(milliseconds, name_row)
        elements = from_int96(milliseconds.flatten(), nanoseconds.flatten(), column, mapping, units, name_element)
        return sequences.with_elements(milliseconds, elements)
    if not pa.types.is_timestamp(milliseconds.type) or mapping.is_skipped(column):
        return milliseconds

    def name_time(row: int) -> str:
        return f"the column {column!r} at {name_row(int(row))}"

    coarse, fine = (each.cast(pa.int64()).fill_null(0).to_numpy() for each in (milliseconds, nanoseconds))
    rest, wrapped = fine - coarse * 10**6, fine // 10**6 != coarse
    from_ns, from_coarser = "ns" in units, bool(units - {"ns"})
    sound = (from_ns & ~wrapped) | (from_coarser & (rest % 1000 == 0))
    late = (from_ns & wrapped & (coarse > 0)) | (from_coarser & (rest % 1000 == WRAP_NS % 1000))
    late &= coarse <= WRAP_MS
    if len(ambiguous := np.flatnonzero(sound & late)):
        raise InputError(
            f"{name_time(ambiguous[0])} has a time that may be 584 years earlier than it reads, because Arrow before "
            "version 23 wrote INT96 times before 1970 wrongly; write the data again without INT96, or see --skip"
        )
    carry, rest = np.divmod(rest - late * WRAP_NS, 10**6)
    milliseconds = pa.array(coarse + carry - late * WRAP_MS, milliseconds.type, mask=np.asarray(milliseconds.is_null()))
    if mapping.declared_kind(column, column.removeprefix(CLASH_PREFIX)) in ("text", f"{LIST}text"):
        decimals = pc.utf8_lpad(pa.array(rest).cast(pa.large_string()), 6, "0")
        return pc.binary_join_element_wise(times.as_text(milliseconds), decimals, pa.scalar("", decimals.type))
    if len(cut := np.flatnonzero(rest % 1000)):
        raise InputError(
            f"{name_time(cut[0])} has a time that is {times.TOO_FINE}; "
            f"round it to microseconds, or keep it exactly with --type {column}=text"
        )
    return pc.add(times.from_arrow(milliseconds, name_time), pa.array(rest // 1000, pa.duration("us")))


def range_index(file: Any, mapping: ColumnMapping) -> dict[str, range]:
    """Recover a pandas index of evenly spaced integers, which is written as no column but as its ends in metadata."""
    schema, rows = file.schema_arrow, file.metadata.num_rows
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": name, "start": int(start), "stop": int(stop), "step": int(step)}]:
            column, numbers = PANDAS_INDEX if name is None else str(name), range(start, stop, step)
        case _:
            return {}
    if column in schema.names or mapping.is_unused_index(column):
        return {}
    if mapping.is_skipped(column):
        return {column: range(rows)}
    if len(numbers) != rows:  # as when pandas splits one frame among files
        raise InputError(
            f"pandas recorded its index {column!r} for {len(numbers):,} rows, but it has {rows:,}, so the values are "
            f"lost; save it again with to_parquet(index=True), or pass --skip {column}"
        )
    return {column: numbers}
