"""Write tables from `Records.to_arrow` as Parquet, JSON Lines or CSV."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from sluicedb.cli.formats import cells
from sluicedb.cli.terminal import to_json
from sluicedb.store.kinds import ArrowTable, Column
from sluicedb.store.results import ROW_COLUMNS


def parquet(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable) -> None:
    fields = [name for name in first.column_names if name not in ROW_COLUMNS]
    with pq.ParquetWriter(file, first.schema, use_dictionary=fields, write_page_checksum=True) as out:
        for table in tables:
            out.write_table(table)


def json_lines(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable) -> None:
    for table in tables:
        written = {
            name: as_json(table[name]).to_pylist() for name, as_json in AS_JSON.items() if name in first.column_names
        }
        for row, *texts in zip(table.drop_columns(list(written)).to_pylist(), *written.values(), strict=True):
            present = to_json({name: value for name, value in row.items() if value is not None})
            rest = "".join(f', "{name}": {text}' for name, text in zip(written, texts, strict=True) if text)
            file.write(f"{present[:-1]}{rest}}}\n".encode())


def delimited(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable) -> None:
    names = cells.guarded(pa.array(first.column_names)).to_pylist()
    for at, table in enumerate(tables):
        columns = [AS_JSON.get(name, _cells)(table[name]) for name in table.column_names]
        arrow_csv.write_csv(pa.table(columns, names), file, arrow_csv.WriteOptions(include_header=not at))


def _cells(values: Column) -> Column:
    if pa.types.is_list(values.type):
        return pa.array([None if row is None else to_json(row) for row in values.to_pylist()], pa.large_string())
    return cells.guarded(values) if values.type == pa.large_string() else values


def _vector_texts(vectors: Column) -> Column:
    """JSON lists with the fewest digits that give each float32 back."""
    return pc.binary_join_element_wise("[", _listed(vectors.cast(pa.list_(pa.float32()))), "]", "")


def _sparse_texts(sparse: Column) -> Column:
    indices, values = (_listed(pc.struct_field(sparse, name)) for name in ("indices", "values"))
    return pc.binary_join_element_wise('{"indices": [', indices, '], "values": [', values, "]}", "")


def _listed(lists: Column) -> Column:
    return pc.binary_join(lists.cast(pa.list_(pa.string())), ",")


AS_JSON: dict[str, Callable[[Column], Column]] = {"vector": _vector_texts, "sparse": _sparse_texts}
WRITERS: dict[str, Callable[[BinaryIO, Iterable[ArrowTable], ArrowTable], None]] = {
    ".parquet": parquet,
    ".jsonl": json_lines,
    ".csv": delimited,
}
