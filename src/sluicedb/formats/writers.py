"""Write tables from `Records.to_arrow` as Parquet, JSON Lines or CSV.

Each writer takes the file, all the tables, the first of them (for its columns), and any schema to record.
"""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sluicedb.core import sequences
from sluicedb.formats import text_cells
from sluicedb.formats.exported_schema import PARQUET_KEY, SCHEMA_KEY, ExportedSchema
from sluicedb.formats.json_text import to_json
from sluicedb.store.query.results import ROW_COLUMNS
from sluicedb.store.schema import times
from sluicedb.store.schema.kinds import ArrowTable, Column, single_array

Tables = Iterable[ArrowTable]

TEXT = pa.large_string()
# The float32 values whose shortest digits do not come back through JSON's numbers: "-0" is the integer 0, and
# "7.038531e-26" is so near a tie that rounding it to a float64 first gives the next float32.
FRAGILE_BITS = np.array([0x80000000, 0x15AE43FD, 0x95AE43FD], np.uint32)


def write_parquet(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write Parquet, with page checksums. Only fields are dictionary-encoded."""
    fields = [name for name in first.column_names if name not in ROW_COLUMNS]
    arrow_schema = first.schema.with_metadata({PARQUET_KEY: schema.as_json()}) if schema else first.schema
    with pq.ParquetWriter(file, arrow_schema, use_dictionary=fields, write_page_checksum=True) as out:
        for table in tables:
            out.write_table(table)


def write_jsonl(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write JSON Lines. A missing value has no key."""
    names = sorted(first.column_names, key=AS_JSON.__contains__)  # the vectors come last, as they are long
    keys = [f"{', ' if at else '{'}{to_json(name)}: " for at, name in enumerate(names)]  # the first is the id's
    schema_member = f', "{SCHEMA_KEY}": {schema.as_json()}' if schema else ""
    for table in tables:
        members = map(_concat, keys, (AS_JSON.get(name, _to_json)(table[name]) for name in names))
        ends, schema_member = pa.array([schema_member + "}\n", *["}\n"] * (len(table) - 1)], TEXT), ""
        _write_lines(file, *(member.fill_null("") for member in members), ends)


def write_csv(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write CSV. Arrow's own writer would write the float 2.0 as 2, and cannot take 2 GB of text at once."""
    names = first.column_names + ([f"{SCHEMA_KEY} {schema.as_json()}"] if schema else [])
    file.write(f"{','.join(_to_cells(pa.array(names, TEXT), False).to_pylist())}\n".encode())
    for table in tables:
        parts: list[Column | str] = []
        for name in table.column_names:
            if name == "vector":  # most of the file, and never missing or with a quote to double
                parts += [",", '"[', _join_numbers(table[name]), ']"']
            else:
                texts = _quote(_sparse_texts(table[name])) if name == "sparse" else _to_cells(table[name], bool(schema))
                parts += [",", texts.fill_null("")]
        _write_lines(file, *parts[1:], ",\n" if schema else "\n")


def _write_lines(file: BinaryIO, *parts: Column | str) -> None:
    file.writelines(_concat(*parts).cast(pa.large_binary()).to_pylist())


def _to_cells(values: Column, verbatim: bool) -> Column:
    """Format a column as CSV cells, so that each is read back as the same kind."""
    if pa.types.is_list(values.type):
        return _quote(_to_json(values))
    if values.type == TEXT:
        return _quote(text_cells.escape_formulas(values, verbatim))
    if pa.types.is_timestamp(values.type):
        return times.as_text(values)
    texts = values.cast(TEXT)
    return pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0") if values.type == pa.float64() else texts


def _quote(texts: Column) -> Column:
    return _concat('"', pc.replace_substring(texts, '"', '""'), '"')


def _to_json(values: Column) -> Column:
    """Format each value that is not missing as JSON."""
    rows = values.to_pylist()
    flat = rows and not pa.types.is_list(values.type)
    texts = to_json(rows, "\n")[1:-1].split("\n") if flat else list(map(to_json, rows))
    return pc.if_else(values.is_null(), None, pa.array(texts, TEXT))


def _concat(*texts: Column | str) -> Column:
    """Join columns of text and constant text, row by row. A row is null where any part is."""
    parts = (pa.scalar(text, TEXT) if isinstance(text, str) else text for text in (*texts, ""))
    return pc.binary_join_element_wise(*parts)


def _sparse_texts(sparse: Column) -> Column:
    indices, values = (_join_numbers(pc.struct_field(sparse, name)) for name in ("indices", "values"))
    return _concat('{"indices": [', indices, '], "values": [', values, "]}")


def _join_numbers(lists: Column) -> Column:
    """Format each list's numbers, with commas between."""
    numbers = (lists := single_array(lists)).flatten()
    texts = numbers.cast(TEXT) if pa.types.is_integer(numbers.type) else _float32_texts(numbers.cast(pa.float32()))
    return pc.binary_join(sequences.with_elements(lists, texts), pa.scalar(",", TEXT))


def _float32_texts(numbers: Column) -> Column:
    """Format each float32 with the fewest digits that give it back."""
    texts, values = numbers.cast(TEXT), numbers.to_numpy()
    if not (fragile := np.isin(values.view(np.uint32), FRAGILE_BITS)).any():
        return texts
    return pc.replace_with_mask(texts, fragile, pa.array(map(repr, values[fragile].tolist()), TEXT))


AS_JSON = {"vector": lambda vectors: _concat("[", _join_numbers(vectors), "]"), "sparse": _sparse_texts}
WRITERS = {".parquet": write_parquet, ".jsonl": write_jsonl, ".csv": write_csv}
