"""Read Parquet: a file, or a folder of them.

Arrow does the decoding. This module keeps INT96 times exact, which Arrow's reader alone would not.
"""

import base64
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import FormatError, InputError
from sluicedb.formats import column_values, table_folders
from sluicedb.formats.arrow_columns import ColumnBatches, exported_schema, flatten, row_namer, to_batches
from sluicedb.formats.column_mapping import BATCH_BYTES, VECTOR_NAMES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import ExportedSchema
from sluicedb.store.query.results import CLASH_PREFIX
from sluicedb.store.schema import times
from sluicedb.store.schema.kinds import LIST, Column, element_namer
from sluicedb.store.schema.times import RowNamer

SUFFIXES = (".parquet", ".pq")
# Writers that may give an INT96 time before 1970 a negative time of day: Arrow's C++ before 23, its forks, and its Go.
FAULTY_WRITER = re.compile(r"parquet-(cpp|go)(?!-arrow version (2[3-9]|[3-9]\d|\d{3})\.)")
WRAP_MS, WRAP_NS = divmod(2**64, 10**6)  # 2**64 nanoseconds, about 584 years


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield the rows of a file, or of a folder's files."""
    return table_folders.read(path, list_files(path), mapping, _read_file)


def read_schemas(path: Path, mapping: ColumnMapping) -> Iterator[ExportedSchema]:
    """The schemas that `export` recorded in a file, or in each of a folder's files."""
    for file in list_files(path):
        with table_folders.prefix_errors(file, path):
            if schema := exported_schema(pq.read_schema(file)):
                yield schema


def find_vector_column(path: Path, wanted: str | None) -> tuple[str, int]:
    """The name of a file's column of vectors, which is `wanted` or else a usual one, and the file's number of rows."""
    try:
        metadata = pq.read_metadata(path)
    except pa.ArrowInvalid as error:
        raise FormatError(f"{path}: {error}") from error
    names = metadata.schema.to_arrow_schema().names
    if found := [name for name in ([wanted] if wanted else VECTOR_NAMES) if name in names]:
        return found[0], metadata.num_rows
    sought = repr(wanted) if wanted else "'vector' or 'embedding'"
    raise InputError(f"{path} has no column {sought}; pass column= with one of {names[:20]}")


def read_vectors(path: str | Path, column: str, rows: range, batch_rows: int) -> Iterator[NDArray[Any]]:
    """Yield the vectors of a range of rows in batches, without reading other columns or other row groups."""
    with _open(path) as file:
        end = 0
        for group in range(file.num_row_groups):
            first, end = end, end + file.metadata.row_group(group).num_rows
            if end <= rows.start:
                continue
            for batch in file.iter_batches(batch_rows, [group], [column], use_threads=False):
                start, stop = max(rows.start, first), min(rows.stop, first + len(batch))
                if start < stop:
                    lists = batch.column(0)[start - first : stop - first]
                    yield column_values.to_vectors(lists, column, row_namer(start, f" of {path}"))
                if (first := first + len(batch)) >= rows.stop:
                    return


def list_files(folder: Path) -> list[Path]:
    """A folder's Parquet files in natural order, without names that start with "." or "_". A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    if not (files := table_folders.find_files(folder, SUFFIXES)):
        raise InputError("the folder has no .parquet files")
    return files


def _open(path: str | Path, int96_unit: str = "ms") -> Any:
    """Open a file for reading a batch at a time, with any checksums checked."""
    buffering = {"buffer_size": 2**20, "pre_buffer": False}
    return pq.ParquetFile(path, page_checksum_verification=True, coerce_int96_timestamp_unit=int96_unit, **buffering)


def _read_file(path: Path, mapping: ColumnMapping, constants: dict[str, Any]) -> Iterator[RowBatch]:
    """Yield one file's rows in batches. `constants` are columns with one value for the whole file."""
    with _open(path) as file:
        mapping = mapping.with_schema(exported_schema(file.schema_arrow))
        columns = _read_columns(path, file, mapping)
        yield from to_batches(columns, file.schema_arrow, file.metadata.num_rows, mapping, constants)


def _read_columns(path: Path, file: Any, mapping: ColumnMapping) -> ColumnBatches:
    """Yield each batch's first row, length and flattened columns. INT96 columns are read a second time to be exact.

    They are the columns whose type changes when the file is opened with another unit for INT96; see `_from_int96`. A
    column's size is taken to be at least 4 bytes a value, because an encoded one may be far smaller than it decodes to.
    """
    groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
    chunks = (chunk for group in groups for chunk in map(group.column, range(group.num_columns)))
    size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
    batch_rows, first = max(1, BATCH_BYTES * file.metadata.num_rows // max(1, size)), 0
    with _open(path, int96_unit="ns") as finer:
        pairs = zip(file.schema_arrow, finer.schema_arrow, strict=True)
        int96 = [column.name for column, other in pairs if column.type != other.type]
        units = _faulty_int96_units(file.metadata) if int96 else set()
        zoned = set(_zoned_columns(_written_schema(file.metadata))) if int96 else set()
        for at in range(len(groups)):  # one at a time, or Arrow keeps what it has read
            nanoseconds = finer.read_row_group(at, int96, use_threads=False).combine_chunks() if int96 else None
            for batch in file.iter_batches(batch_rows, [at], use_threads=False):
                count, name_row, flat = len(batch), row_namer(first), flatten(batch, mapping)
                if nanoseconds is not None:
                    (same_rows,), nanoseconds = nanoseconds[:count].to_batches(), nanoseconds[count:]
                    for name, fine in flatten(same_rows, mapping).items():
                        if fine.type != flat[name].type:
                            flat[name] = _from_int96(flat[name], fine, name, mapping, units, zoned, name_row)
                yield first, count, flat
                first += count


def _faulty_int96_units(metadata: Any) -> set[str]:
    """The units that a file's INT96 times may have had, if a faulty writer made it. Otherwise the set is empty."""
    if not FAULTY_WRITER.match(metadata.created_by or ""):
        return set()
    return set(re.findall(r"timestamp\[(\w+)", str(_written_schema(metadata).types))) or {"ns", "us"}


def _written_schema(metadata: Any) -> Any:
    """The Arrow schema that a file's writer stored in it, or an empty one."""
    stored = (metadata.metadata or {}).get(b"ARROW:schema")
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else pa.schema([])


def _zoned_columns(fields: Any, prefix: str = "") -> Iterator[str]:
    """The dotted names of the Arrow fields whose times have a zone. INT96 holds such times in UTC, without the zone."""
    for field in fields:
        inner = field.type
        while pa.types.is_map(inner) or sequences.is_list(inner):
            inner = inner.item_type if pa.types.is_map(inner) else inner.value_type
        if pa.types.is_struct(inner):
            yield from _zoned_columns(inner, f"{prefix}{field.name}.")
        elif getattr(inner, "tz", None):
            yield prefix + field.name


def _from_int96(
    milliseconds: Column,
    nanoseconds: Column,
    column: str,
    mapping: ColumnMapping,
    units: set[str],
    zoned: set[str],
    name_row: RowNamer,
) -> Column:
    """Combine two readings of an INT96 column into timestamps or, if --type asks for it, into text.

    No unit of Arrow's holds every INT96 time. Milliseconds are cut, and nanoseconds wrap outside the years 1677 to
    2262. But they wrap modulo 2**64, so the difference between the two is exactly what was cut.

    A faulty writer's times before 1970 are read 2**64 ns too late. They are told from real times by being impossible
    in the `units` that they were written from: beyond the range of nanoseconds, or off a whole microsecond by the last
    digits of 2**64. A time that is sound in one of the units and late in another is refused.
    """
    if pa.types.is_map(milliseconds.type):
        entries, finer = (
            sequences.plain_arrow(column_values.map_entries(each)) for each in (milliseconds, nanoseconds)
        )
        (keys, items), namer = entries.flatten().flatten(), element_namer(entries, name_row)
        items = _from_int96(items, finer.flatten().field(1), column, mapping, units, zoned, namer)
        return pa.MapArray.from_arrays(entries.offsets.cast(pa.int32()), keys, items, mask=entries.is_null())
    if sequences.is_list(milliseconds.type):
        namer = element_namer(milliseconds, name_row)
        elements = _from_int96(milliseconds.flatten(), nanoseconds.flatten(), column, mapping, units, zoned, namer)
        return sequences.with_elements(milliseconds, elements)
    if pa.types.is_struct(milliseconds.type) and milliseconds.type != nanoseconds.type:
        names = [member.name for member in milliseconds.type]
        members = [
            _from_int96(coarse, fine, f"{column}.{name}", mapping, units, zoned, name_row)
            for name, coarse, fine in zip(names, milliseconds.flatten(), nanoseconds.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(members, names, mask=milliseconds.is_null())
    if not pa.types.is_timestamp(milliseconds.type) or mapping.is_skipped(column):
        return milliseconds
    held = mapping.stored_kinds.get(column.removeprefix(CLASH_PREFIX), "")
    zone = "UTC" if column in zoned and held.removeprefix(LIST) != "timestamp" else None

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
    within = itertools.accumulate(column.split("."), "{}.{}".format)  # the objects that hold the column, and itself
    if any(mapping.declared_kind(name, name.removeprefix(CLASH_PREFIX)) in ("text", f"{LIST}text") for name in within):
        decimals = pc.utf8_lpad(pa.array(rest).cast(pa.large_string()), 6, "0")
        ending, separator = (pa.scalar(text, decimals.type) for text in ("Z" if zone else "", ""))
        return pc.binary_join_element_wise(times.as_text(milliseconds), decimals, ending, separator)
    if len(cut := np.flatnonzero(rest % 1000)):
        raise InputError(
            f"{name_time(cut[0])} has a time that is {times.TOO_FINE}; "
            f"round it to microseconds, or keep it exactly with --type {column}=text"
        )
    microseconds = pc.add(times.from_arrow(milliseconds, name_time), pa.array(rest // 1000, pa.duration("us")))
    return microseconds.cast(pa.timestamp("us", zone))
