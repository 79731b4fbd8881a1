"""Write tables from `Records.to_arrow` as Parquet, JSON Lines or CSV."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sluicedb.core import sequences
from sluicedb.formats import text_cells
from sluicedb.formats.export_metadata import NOTE, Origin
from sluicedb.formats.json_text import to_json
from sluicedb.store.query.results import ROW_COLUMNS
from sluicedb.store.schema import times
from sluicedb.store.schema.kinds import ArrowTable, Column, single_array

TEXT = pa.large_string()
# The float32 values whose shortest digits do not come back through JSON's numbers: "-0" is the integer 0, and
# "7.038531e-26" is so near a tie that rounding it to a float64 first gives the next float32.
FRAGILE_BITS = np.array([0x80000000, 0x15AE43FD, 0x95AE43FD], np.uint32)


def parquet(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable, origin: Origin | None) -> None:
    fields = [name for name in first.column_names if name not in ROW_COLUMNS]
    schema = (origin.attached(first) if origin else first).schema
    with pq.ParquetWriter(file, schema, use_dictionary=fields, write_page_checksum=True) as out:
        for table in tables:
            out.write_table(table)


def json_lines(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable, origin: Origin | None) -> None:
    names = sorted(first.column_names, key=AS_JSON.__contains__)
    keys = [f"{', ' if at else '{'}{to_json(name)}: " for at, name in enumerate(names)]  # the first is the id's
    note = f', "{NOTE}": {origin.as_json()}' if origin else ""
    for table in tables:
        members = (_joined(key, AS_JSON.get(name, _json)(table[name])) for key, name in zip(keys, names, strict=True))
        ends, note = pa.array([note + "}\n", *["}\n"] * (len(table) - 1)], TEXT), ""
        _write_lines(file, _joined(*(member.fill_null("") for member in members), ends))


def delimited(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable, origin: Origin | None) -> None:
    """Arrow's own writer would write the float 2.0 as the integer 2, and cannot take 2 GB of text at once."""
    names = first.column_names + ([f"{NOTE} {origin.as_json()}"] if origin else [])
    file.write(f"{','.join(_cells(pa.array(names, TEXT), False).to_pylist())}\n".encode())
    for table in tables:
        parts: list[Column | str] = []
        for name in table.column_names:
            if name == "vector":  # most of the file, and never missing or with a quote to double
                parts += [",", '"[', _listed(table[name]), ']"']
            else:
                texts = _quoted(_sparse_texts(table[name])) if name == "sparse" else _cells(table[name], bool(origin))
                parts += [",", texts.fill_null("")]
        _write_lines(file, _joined(*parts[1:], ",\n" if origin else "\n"))


def _write_lines(file: BinaryIO, lines: Column) -> None:
    file.writelines(lines.cast(pa.large_binary()).to_pylist())


def _cells(values: Column, verbatim: bool) -> Column:
    if pa.types.is_list(values.type):
        return _quoted(_json(values))
    if values.type == TEXT:
        return _quoted(text_cells.guarded(values, verbatim))
    if pa.types.is_timestamp(values.type):
        return times.as_text(values)
    texts = values.cast(TEXT)
    return pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0") if values.type == pa.float64() else texts


def _quoted(texts: Column) -> Column:
    return _joined('"', pc.replace_substring(texts, '"', '""'), '"')


def _json(values: Column) -> Column:
    """Each value that is not missing, as JSON."""
    rows = values.to_pylist()
    flat = rows and not pa.types.is_list(values.type)
    texts = to_json(rows, "\n")[1:-1].split("\n") if flat else list(map(to_json, rows))
    return pc.if_else(values.is_null(), None, pa.array(texts, TEXT))


def _joined(*texts: Column | str) -> Column:
    """Null where any of them is."""
    parts = (pa.scalar(text, TEXT) if isinstance(text, str) else text for text in (*texts, ""))
    return pc.binary_join_element_wise(*parts)


def _vector_texts(vectors: Column) -> Column:
    return _joined("[", _listed(vectors), "]")


def _sparse_texts(sparse: Column) -> Column:
    indices, values = (_listed(pc.struct_field(sparse, name)) for name in ("indices", "values"))
    return _joined('{"indices": [', indices, '], "values": [', values, "]}")


def _listed(lists: Column) -> Column:
    """Each list's numbers, with commas between."""
    numbers = (lists := single_array(lists)).flatten()
    texts = numbers.cast(TEXT) if pa.types.is_integer(numbers.type) else _float32_texts(numbers.cast(pa.float32()))
    return pc.binary_join(sequences.with_elements(lists, texts), pa.scalar(",", TEXT))


def _float32_texts(numbers: Column) -> Column:
    """With the fewest digits that give each back."""
    texts, values = numbers.cast(TEXT), numbers.to_numpy()
    if not (fragile := np.isin(values.view(np.uint32), FRAGILE_BITS)).any():
        return texts
    return pc.replace_with_mask(texts, fragile, pa.array(map(repr, values[fragile].tolist()), TEXT))


AS_JSON: dict[str, Callable[[Column], Column]] = {"vector": _vector_texts, "sparse": _sparse_texts}
WRITERS: dict[str, Callable[[BinaryIO, Iterable[ArrowTable], ArrowTable, Origin | None], None]] = {
    ".parquet": parquet,
    ".jsonl": json_lines,
    ".csv": delimited,
}
