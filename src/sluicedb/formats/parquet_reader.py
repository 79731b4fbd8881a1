"""Read Parquet: a file, or a folder of them.

Arrow does the decoding. This module adds what Arrow's reader alone would change or leave out: the values in
subfolders' names, INT96 times and pandas' index.
"""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import FormatError, InputError
from sluicedb.formats import column_values, text_cells
from sluicedb.formats.column_mapping import BATCH_BYTES, PANDAS_INDEX, VECTOR_NAMES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import PARQUET_KEY, ExportedSchema, from_json
from sluicedb.store.query.results import CLASH_PREFIX
from sluicedb.store.schema import times
from sluicedb.store.schema.kinds import LIST, Column, element_namer
from sluicedb.store.schema.times import RowNamer

SUFFIXES = (".parquet", ".pq")
PERIOD = "pandas.period"
# Writers that may give an INT96 time before 1970 a negative time of day: Arrow's C++ before 23, its forks, and its Go.
FAULTY_WRITER = re.compile(r"parquet-(cpp|go)(?!-arrow version (2[3-9]|[3-9]\d|\d{3})\.)")
WRAP_MS, WRAP_NS = divmod(2**64, 10**6)  # 2**64 nanoseconds, about 584 years


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield the rows of a file, or of a folder's files. A subfolder named year=2020 gives its rows that field."""
    files = list_files(path)
    partitions = _partition_values(files, path, mapping) if path.is_dir() else {}
    for at, file in enumerate(files):
        constants = {name: values[at] for name, values in partitions.items()}
        with _prefix_errors(file, path):
            for batch in _read_file(file, mapping, constants):
                start = f"{batch.start} of {file.name}" if path.is_dir() else batch.start
                yield batch._replace(progress=(at + batch.progress) / len(files), start=start)


def read_schemas(path: Path, mapping: ColumnMapping) -> Iterator[ExportedSchema]:
    """The schemas that `export` recorded in a file, or in each of a folder's files."""
    for file in list_files(path):
        with _prefix_errors(file, path):
            if schema := _exported_schema(pq.read_schema(file)):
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
                    yield column_values.to_vectors(lists, column, _row_namer(start, f" of {path}"))
                if (first := first + len(batch)) >= rows.stop:
                    return


def _exported_schema(arrow_schema: Any) -> ExportedSchema | None:
    return from_json(arrow_schema.metadata[PARQUET_KEY]) if PARQUET_KEY in (arrow_schema.metadata or {}) else None


@contextmanager
def _prefix_errors(file: Path, path: Path) -> Iterator[None]:
    """Start any error's message with the file's name, if it is one of a folder's."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{file.relative_to(path)}: {error}" if path.is_dir() else str(error)) from error


def list_files(folder: Path) -> list[Path]:
    """A folder's Parquet files in natural order, without names that start with "." or "_". A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES and file.is_file()
        if not any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise InputError("the folder has no .parquet files")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _open(path: str | Path, int96_unit: str = "ms") -> Any:
    """Open a file for reading a batch at a time, with any checksums checked."""
    buffering = {"buffer_size": 2**20, "pre_buffer": False}
    return pq.ParquetFile(path, page_checksum_verification=True, coerce_int96_timestamp_unit=int96_unit, **buffering)


def _partition_values(files: list[Path], folder: Path, mapping: ColumnMapping) -> dict[str, Column]:
    """Make a column for each key in subfolders' names such as year=2020, with a value for each file."""
    pairs = [dict(part.split("=", 1) for part in file.relative_to(folder).parts[:-1] if "=" in part) for file in files]
    columns = {}
    for name in dict.fromkeys(name for found in pairs for name in found):
        texts = [found.get(name) for found in pairs]
        values = pa.array([unquote(t) if t and t != "__HIVE_DEFAULT_PARTITION__" else None for t in texts], pa.string())
        if (kind := mapping.kind(name, name)) is None:
            (inference := text_cells.KindInference(name)).add(values, lambda row: str(files[row].parent))
            kind = inference.kind()
        columns[name] = text_cells.parse(values, kind, name, lambda row: str(files[row].parent))
    return columns


def _read_file(path: Path, mapping: ColumnMapping, constants: dict[str, Any]) -> Iterator[RowBatch]:
    """Yield one file's rows in batches. `constants` are columns with one value for the whole file."""
    with _open(path) as file:
        mapping = mapping.with_schema(_exported_schema(file.schema_arrow))
        indexes, total = _range_index(file, mapping), file.metadata.num_rows
        for first, count, read in _read_columns(path, file, mapping):
            columns = {name: pa.repeat(value, count) for name, value in constants.items()}
            for name, numbers in indexes.items():
                columns[name] = pa.array(numbers[first] + numbers.step * np.arange(count))
            for name, values in read.items():
                if not (pa.types.is_integer(values.type) and mapping.is_unused_index(name)):
                    columns[name] = values
            yield column_values.to_batch(columns, count, mapping, _row_namer(first), (first + count) / total)


def _read_columns(path: Path, file: Any, mapping: ColumnMapping) -> Iterator[tuple[int, int, dict[str, Column]]]:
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
                count, name_row, flat = len(batch), _row_namer(first), _flatten(batch, mapping)
                if nanoseconds is not None:
                    (same_rows,), nanoseconds = nanoseconds[:count].to_batches(), nanoseconds[count:]
                    for name, fine in _flatten(same_rows, mapping).items():
                        if fine.type != flat[name].type:
                            held = mapping.stored_kinds.get(name.removeprefix(CLASH_PREFIX), "")
                            zone = "UTC" if name in zoned and held.removeprefix(LIST) != "timestamp" else None
                            flat[name] = _from_int96(flat[name], fine, name, mapping, units, zone, name_row)
                yield first, count, flat
                first += count


def _row_namer(first: int, suffix: str = "") -> RowNamer:
    return lambda row: f"row {first + row + 1:,}{suffix}"


def _flatten(batch: Any, mapping: ColumnMapping) -> dict[str, Column]:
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
            advice = "save them as timestamps or as text, or see --skip"
            raise InputError(f"the column {name!r} holds pandas periods; {advice}")
        else:
            yield name, values


def _is_period(field: Any) -> bool:
    """Whether an Arrow field holds pandas periods. Unless pandas has registered the type, only its metadata tells."""
    field = getattr(field.type, "value_field", field)
    written = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return bool(getattr(field.type, "extension_name", written) == PERIOD)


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
        if pa.types.is_struct(field.type):
            yield from _zoned_columns(field.type, f"{prefix}{field.name}.")
        elif getattr(getattr(field.type, "value_type", field.type), "tz", None):
            yield prefix + field.name


def _from_int96(
    milliseconds: Column,
    nanoseconds: Column,
    column: str,
    mapping: ColumnMapping,
    units: set[str],
    zone: str | None,
    name_row: RowNamer,
) -> Column:
    """Combine two readings of an INT96 column into timestamps or, if --type asks for it, into text.

    No unit of Arrow's holds every INT96 time. Milliseconds are cut, and nanoseconds wrap outside the years 1677 to
    2262. But they wrap modulo 2**64, so the difference between the two is exactly what was cut.

    A faulty writer's times before 1970 are read 2**64 ns too late. They are told from real times by being impossible
    in the `units` that they were written from: beyond the range of nanoseconds, or off a whole microsecond by the last
    digits of 2**64. A time that is sound in one of the units and late in another is refused.
    """
    if sequences.is_list(milliseconds.type):
        namer = element_namer(milliseconds, name_row)
        elements = _from_int96(milliseconds.flatten(), nanoseconds.flatten(), column, mapping, units, zone, namer)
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
        ending, separator = (pa.scalar(text, decimals.type) for text in ("Z" if zone else "", ""))
        return pc.binary_join_element_wise(times.as_text(milliseconds), decimals, ending, separator)
    if len(cut := np.flatnonzero(rest % 1000)):
        raise InputError(
            f"{name_time(cut[0])} has a time that is {times.TOO_FINE}; "
            f"round it to microseconds, or keep it exactly with --type {column}=text"
        )
    microseconds = pc.add(times.from_arrow(milliseconds, name_time), pa.array(rest // 1000, pa.duration("us")))
    return microseconds.cast(pa.timestamp("us", zone))


def _range_index(file: Any, mapping: ColumnMapping) -> dict[str, range]:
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
