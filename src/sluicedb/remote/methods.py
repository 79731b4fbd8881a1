"""The table of a collection's methods that are served. Routes, the client and the OpenAPI description come from it.

Each method's parameters are read from `Collection`, so a new keyword needs no change here.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import sluicedb.store
from sluicedb.core.arrays import too_large
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.collection import Collection
from sluicedb.store.schema.fields import unknown_name_error

READS = (
    *("search", "search_range", "pairs", "duplicates", "knn_graph"),
    *("get", "select", "count", "count_by", "info", "memory", "verify"),
)
STREAMS = ("batches", "pair_batches")  # reads that return an iterator
WRITES = (
    *("add", "upsert", "add_batches", "update", "update_metadata", "delete"),
    *("add_field", "rename_field", "drop_field", "create_index", "drop_index", "compact"),
)
NOT_SERVED = ("backup", "restore")  # they name a path
PROPERTIES = ("dim", "metric", "dtype", "id_kind", "fields", "vector_fields", "device")
SETTINGS = ("dim", "metric", "dtype", "vectors", "stemmer", "model", "read_only")  # of `sluicedb.open`

TRANSACTION_HEADER = "sluicedb-transaction"


class Method(NamedTuple):
    """What `POST /{collection}/{name}` does. Its body has the parameters by name."""

    name: str
    parameters: Mapping[str, inspect.Parameter]
    doc: str
    writes: bool = False

    def check(self, arguments: Mapping[str, Any]) -> None:
        """Raise if an argument is unknown or missing, or cannot be the flag or the float that is wanted."""
        for name in arguments.keys() - self.parameters.keys():
            raise InputTypeError(f"{self.name}: {unknown_name_error('argument', name, list(self.parameters))}")
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise InputTypeError(f"{self.name} needs the argument {name!r}")
        for name, value in arguments.items():
            if (kind := self.parameters[name].annotation) is bool and not isinstance(value, int):
                raise InputTypeError(f"{name} must be True or False, not {value!r:.60}")
            if kind in (float, float | None) and too_large(value):
                raise InputError(f"{name} is too large for a float")


def _of_collection(name: str) -> Method:
    function = getattr(Collection, name)
    _, *parameters = inspect.signature(function).parameters.items()
    return Method(name, dict(parameters), inspect.cleandoc(function.__doc__), name in WRITES)


_OPEN = inspect.signature(sluicedb.store.open).parameters
METHODS = {
    method.name: method
    for method in (
        Method("open", {name: _OPEN[name] for name in SETTINGS}, "Make the collection, or check its settings."),
        Method("properties", {}, f"Report the collection's {', '.join(PROPERTIES)}."),
        *map(_of_collection, (*READS, *STREAMS, *WRITES)),
        Method("begin", {}, f"Start a transaction. Calls that give its id in {TRANSACTION_HEADER} are in it.", True),
        Method("commit", {}, "Commit the transaction that the header names."),
        Method("rollback", {}, "Undo the transaction that the header names."),
    )
}
