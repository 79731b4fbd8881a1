"""What an exported file records about its collection, so that an import gives the same collection back.

It is one JSON object. Parquet has it in the schema's metadata. CSV and JSON Lines have it only where the values alone
would be read differently: in the name of a last, empty column, or under a key of the first line.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from sluicedb.core.errors import FormatError
from sluicedb.store.schema.kinds import TYPES
from sluicedb.store.schema.vectors import Vector, stored_settings

PARQUET_KEY = b"sluicedb"
SCHEMA_KEY = "$sluicedb"  # no field's name starts with $
SETTINGS = ("metric", "dtype", "stemmer", "model")


class ExportedSchema(NamedTuple):
    """A collection's settings and fields. The attributes' names are the keys of the stored JSON."""

    settings: dict[str, str]  # those of `SETTINGS` that the collection has
    fields: dict[str, str]  # each column's field
    kinds: dict[str, str]  # of each column but the vectors; the sparse vectors are written as text
    vectors: dict[str, dict[str, Any]]  # the `dim`, `metric` and `dtype` of each vector field, and any `multi`
    declared: list[str]  # the columns of the fields whose kinds never widen

    def as_json(self) -> str:
        return json.dumps(self._asdict())


def from_json(text: str | bytes) -> ExportedSchema:
    """Parse and check a recorded schema. It may lack `kinds`, `vectors` and `declared`."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    match {"kinds": {}, "vectors": {}, "declared": [], **value} if isinstance(value, dict) else None:
        case {
            "settings": dict(settings),
            "fields": dict(fields),
            "kinds": dict(kinds),
            "vectors": dict(vectors),
            "declared": list(declared),
        }:
            settings, fields, kinds = ({key: str(each[key]) for key in each} for each in (settings, fields, kinds))
            with suppress(TypeError, ValueError):
                if all(kind in TYPES for kind in kinds.values()) and set(declared) <= fields.keys() & kinds.keys():
                    specs = {name: stored_settings(Vector(**spec)) for name, spec in vectors.items()}
                    return ExportedSchema(settings, fields, kinds, specs, declared)
    raise FormatError("what `sluicedb export` recorded in it about its collection is damaged")
