"""Find out whether an export to CSV or JSON Lines needs a note, because `import` would otherwise change something."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.formats import text_cells
from sluicedb.formats.column_mapping import Layout
from sluicedb.formats.export_metadata import Origin
from sluicedb.store.schema.kinds import LIST, TIMES, ArrowTable, Column

DEFAULTS = {"metric": "cosine", "dtype": "float32"}
NOT_TEXT = "|".join(text_cells.SHAPES.values())


class NoteNeeded(Exception):
    pass


def watched(tables: Iterable[ArrowTable], origin: Origin, is_csv: bool) -> Iterator[ArrowTable]:
    """The same tables. Raises NoteNeeded as soon as one shows the need, which may be after the last."""
    # CSV names every column, but JSON Lines has only those with values, and in both an empty list has no kind.
    unseen = {column for column in origin.fields if not is_csv or origin.kinds[column].startswith(LIST)}
    margins: Counter[str] = Counter()  # by how many a column's cells that can only be text outnumber its others
    for at, table in enumerate(tables):
        if (not at and _schema_needs_note(origin, table.column_names, is_csv)) or _lacks_text_to_search(table):
            raise NoteNeeded
        for column in ("id", *{"text"}.intersection(table.column_names), *origin.fields):
            is_list = pa.types.is_list(table[column].type)
            values = (pc.list_flatten(table[column]) if is_list else table[column]).drop_null()
            if not len(values):
                continue
            unseen.discard(column)
            if values.type == pa.float64() and (is_list or not is_csv) and pc.any(pc.is_inf(values)).as_py():
                raise NoteNeeded  # JSON writes an infinity as text
            if values.type == pa.large_string() and is_csv and not is_list:
                shaped = 0 if column == "text" else pc.sum(text_cells.matches(values, NOT_TEXT)).as_py()
                margins[column] += len(values) - 2 * shaped
                if margins[column] <= 0 or _would_be_trimmed(values):
                    raise NoteNeeded
        yield table
    if unseen:
        raise NoteNeeded


def _schema_needs_note(origin: Origin, columns: list[str], is_csv: bool) -> bool:
    if not origin.settings.items() <= DEFAULTS.items():
        return True
    layout, has_vectors = Layout(), "vector" in columns
    for column, name in origin.fields.items():
        kind = origin.kinds[column]
        is_time_as_text = kind.removeprefix(LIST) in TIMES and (kind.startswith(LIST) or not is_csv)
        is_like_vector = not has_vectors and (layout.find_vector([column]) or kind == f"{LIST}float")
        is_renamed = layout.field_names([column], []) != {column: name} or (is_csv and column != column.strip())
        if is_time_as_text or is_like_vector or is_renamed or layout.is_spare_index(column):
            return True
    return False


def _lacks_text_to_search(table: ArrowTable) -> bool:
    """Whether rows may seem to have nothing to search by, or the collection to have no text or no sparse vectors."""
    gaps = [table[column].null_count for column in ("text", "sparse") if column in table.column_names]
    return len(table) in gaps or ("vector" not in table.column_names and all(gaps))


def _would_be_trimmed(texts: Column) -> bool:
    lengths = pc.binary_length(pc.utf8_trim_whitespace(texts))
    return bool(pc.min(lengths).as_py() == 0 or not lengths.equals(pc.binary_length(texts)))
