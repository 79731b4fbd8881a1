"""Write tables from `Records.to_arrow` as Parquet, JSON Lines or CSV."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from sluicedb.formats import cells
from sluicedb.formats.jsontext import to_json
from sluicedb.store.kinds import ArrowTable, Column
from sluicedb.store.results import ROW_COLUMNS


def parquet(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable) -> None:
    fields = [name for name in first.column_names if name not in ROW_COLUMNS]
    with pq.ParquetWriter(file, first.schema, use_dictionary=fields, write_page_checksum=True) as out:
        for table in tables:
            out.write_table(table)


def json_lines(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable) -> None:
    names = sorted(first.column_names, key=AS_JSON.__contains__)
    keys = [f"{', ' if at else '{'}{to_json(name)}: " for at, name in enumerate(names)]  # the first is the id's
    for table in tables:
        members = (_joined(key, AS_JSON.get(name, _json)(table[name])) for key, name in zip(keys, names, strict=True))
        file.writelines(
            _joined(*(member.fill_null("") for member in members), "}\n").cast(pa.large_binary()).to_pylist()
        )


def delimited(file: BinaryIO, tables: Iterable[ArrowTable], first: ArrowTable) -> None:
    names = cells.guarded(pa.array(first.column_names)).to_pylist()
    for at, table in enumerate(tables):
        columns = [AS_JSON.get(name, _cells)(table[name]) for name in table.column_names]
        arrow_csv.write_csv(pa.table(columns, names), file, arrow_csv.WriteOptions(include_header=not at))


def _cells(values: Column) -> Column:
    if pa.types.is_list(values.type):
        return _json(values)
    return cells.guarded(values) if values.type == pa.large_string() else values


def _json(values: Column) -> Column:
    """Each value that is not missing, as JSON."""
    rows = values.to_pylist()
    flat = rows and not pa.types.is_list(values.type)
    texts = to_json(rows, "\n")[1:-1].split("\n") if flat else list(map(to_json, rows))
    return pc.if_else(values.is_null(), None, pa.array(texts, pa.large_string()))


def _joined(*texts: Column | str) -> Column:
    """Null where any of them is."""
    parts = (pa.scalar(text, pa.large_string()) if isinstance(text, str) else text for text in (*texts, ""))
    return pc.binary_join_element_wise(*parts)


def _vector_texts(vectors: Column) -> Column:
    """JSON lists with the fewest digits that give each float32 back."""
    return _joined("[", _listed(vectors.cast(pa.list_(pa.float32()))), "]")


def _sparse_texts(sparse: Column) -> Column:
    indices, values = (_listed(pc.struct_field(sparse, name)) for name in ("indices", "values"))
    return _joined('{"indices": [', indices, '], "values": [', values, "]}")


def _listed(lists: Column) -> Column:
    return pc.binary_join(lists.cast(pa.list_(pa.large_string())), pa.scalar(",", pa.large_string()))


AS_JSON: dict[str, Callable[[Column], Column]] = {"vector": _vector_texts, "sparse": _sparse_texts}
WRITERS: dict[str, Callable[[BinaryIO, Iterable[ArrowTable], ArrowTable], None]] = {
    ".parquet": parquet,
    ".jsonl": json_lines,
    ".csv": delimited,
}
