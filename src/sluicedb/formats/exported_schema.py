"""What an exported file records about its collection, so that an import gives the same collection back.

It is one JSON object. Parquet has it in the schema's metadata. CSV and JSON Lines have it only where the values alone
would be read differently: in the name of a last, empty column, or under a key of the first line.
"""

import json
from typing import NamedTuple

from sluicedb.core.errors import FormatError
from sluicedb.store.schema.kinds import TYPES

PARQUET_KEY = b"sluicedb"
SCHEMA_KEY = "$sluicedb"  # no field's name starts with $
SETTINGS = ("metric", "dtype", "stemmer", "model")


class ExportedSchema(NamedTuple):
    """A collection's settings and fields. The attributes' names are the keys of the stored JSON."""

    settings: dict[str, str]  # those of `SETTINGS` that the collection has
    fields: dict[str, str]  # each column's field
    kinds: dict[str, str]  # of each column but the vectors; the sparse vectors are written as text

    def as_json(self) -> str:
        return json.dumps(self._asdict())


def from_json(text: str | bytes) -> ExportedSchema:
    """Parse and check a recorded schema. It may lack `kinds`."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    match {"kinds": {}, **value} if isinstance(value, dict) else None:
        case {"settings": dict(settings), "fields": dict(fields), "kinds": dict(kinds)}:
            if all(str(kind) in TYPES for kind in kinds.values()):
                return ExportedSchema(*({key: str(each[key]) for key in each} for each in (settings, fields, kinds)))
    raise FormatError("what `sluicedb export` recorded in it about its collection is damaged")
