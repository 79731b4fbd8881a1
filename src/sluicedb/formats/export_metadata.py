"""What an exported file records about its collection.

Parquet has it in the schema's metadata. CSV and JSON Lines have it as a note, where they need one: the name of a last,
empty column, or a key of the first line.
"""

import json
from typing import Any, NamedTuple

from sluicedb.core.errors import InputError
from sluicedb.store.schema.kinds import TYPES, ArrowTable

KEY = b"sluicedb"
NOTE = "$sluicedb"  # no field's name starts with $
SETTINGS = ("metric", "dtype", "stemmer", "model")


class Origin(NamedTuple):
    settings: dict[str, str]  # those of `SETTINGS` that it has
    fields: dict[str, str]  # each column's field
    kinds: dict[str, str]  # of each column but the vectors; the sparse vectors are written as text

    def attached(self, table: ArrowTable) -> ArrowTable:
        return table.replace_schema_metadata({KEY: self.as_json()})

    def as_json(self) -> str:
        return json.dumps(self._asdict())


def recorded(schema: Any) -> Origin | None:
    """From an Arrow schema."""
    return from_json(schema.metadata[KEY]) if KEY in (schema.metadata or {}) else None


def from_json(text: str | bytes) -> Origin:
    try:
        return from_object(json.loads(text))
    except json.JSONDecodeError:
        return from_object(None)


def from_object(value: Any) -> Origin:
    match {"kinds": {}, **value} if isinstance(value, dict) else None:
        case {"settings": dict(settings), "fields": dict(fields), "kinds": dict(kinds)}:
            origin = Origin(*({key: str(value) for key, value in each.items()} for each in (settings, fields, kinds)))
            if all(kind in TYPES for kind in origin.kinds.values()):
                return origin
    raise InputError("what `sluicedb export` recorded in it about its collection is damaged")
