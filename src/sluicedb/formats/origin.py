"""What an exported Parquet file records about its collection, in the schema's metadata."""

import json
from typing import Any, NamedTuple

from sluicedb.store.kinds import ArrowTable

KEY = b"sluicedb"
SETTINGS = ("metric", "dtype", "stemmer", "model")


class Origin(NamedTuple):
    settings: dict[str, str]  # those of `SETTINGS` that it has
    fields: dict[str, str]  # each column's field

    def attached(self, table: ArrowTable) -> ArrowTable:
        return table.replace_schema_metadata({KEY: json.dumps(self._asdict())})


def recorded(schema: Any) -> Origin:
    match json.loads((schema.metadata or {}).get(KEY, "null")):
        case None:
            return Origin({}, {})
        case {"settings": dict(settings), "fields": dict(fields)}:
            return Origin(*({key: str(value) for key, value in each.items()} for each in (settings, fields)))
    raise ValueError("the 'sluicedb' entry of its schema's metadata is damaged")
