"""What the vector stores for LangChain and LlamaIndex share: opening a collection, ids, and checking keywords."""

import inspect
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

import sluicedb
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.types import PathLike
from sluicedb.store.collection import Collection
from sluicedb.store.query.results import Records
from sluicedb.store.schema.fields import DEFAULT_VECTOR

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
UUID_TEXT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class EmbeddingField(NamedTuple):
    """The vector field that holds a store's embeddings."""

    name: str
    dim: int | None  # None until the first write
    metric: str


def parameter_names(function: Callable[..., Any], *omitted: str) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(function).parameters if name not in omitted)


SETTINGS = parameter_names(sluicedb.open, "path")


def check_keywords(given: Iterable[str], known: tuple[str, ...], call: str, remedies: Mapping[str, str]) -> None:
    """Refuse a keyword that is not `known`, since ignoring it could return or delete the wrong documents.

    Each key of `remedies` lists some keywords of other stores, and its value says what takes their place.
    """
    for name in given:
        if name not in known:
            remedy = next((remedy for names, remedy in remedies.items() if name in names.split()), "leave it out")
            raise InputTypeError(f"{call} does not take {name!r}; {remedy}. It takes {', '.join(known)}")


def open_collection(collection: Collection | PathLike, settings: dict[str, Any]) -> Collection:
    """Open a folder with these settings, or return a collection that is open already."""
    if not isinstance(collection, Collection):
        return sluicedb.open(collection, **settings)
    if settings:
        raise InputTypeError(f"the collection is open already; pass {', '.join(settings)} to sluicedb.open")
    return collection


def embedding_field(collection: Collection) -> EmbeddingField:
    """The collection's default vector field or, without one, its only field of single vectors."""
    fields = {name: field for name, field in collection.vector_fields.items() if not field.multi}
    if not fields:
        return EmbeddingField(DEFAULT_VECTOR, None, collection.metric)
    (name, field), *others = fields.items()  # the default one comes first
    if others and name != DEFAULT_VECTOR:
        raise InputError(
            f"the store cannot choose among the vector fields {', '.join(map(repr, fields))}; make one the default "
            f"with collection.rename_field({name!r}, {DEFAULT_VECTOR!r})"
        )
    return EmbeddingField(name, field.dim, field.metric)


def embeddings_of(collection: Collection, rows: Records) -> Any:
    """The rows' vectors in the embedding field: an array or, if any row lacks one, a list that has None for it."""
    return rows.vectors[embedding_field(collection).name] if isinstance(rows.vectors, dict) else rows.vectors


def to_ids(collection: Collection, ids: Iterable[Any]) -> list[Any]:
    """Convert a framework's ids, which are text, for a collection that was made elsewhere with integers or UUIDs."""
    kind = collection.id_kind
    ids = [str(name) if isinstance(name, uuid.UUID) else name for name in ids]
    if kind not in ("integer", "uuid"):
        return ids
    form, convert = (WHOLE_NUMBER, int) if kind == "integer" else (UUID_TEXT, uuid.UUID)
    return [convert(name) if isinstance(name, str) and form.fullmatch(name) else name for name in ids]


def possible_ids(collection: Collection, ids: Iterable[Any]) -> list[Any]:
    """As `to_ids`, but each id comes once, and those that no row of this collection could have are left out."""
    kind = collection.id_kind
    return list(dict.fromkeys(key for key in to_ids(collection, ids) if _is_of_kind(key, kind)))


def _is_of_kind(key: Any, kind: str | None) -> bool:
    if kind == "integer":
        return isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63
    return isinstance(key, uuid.UUID if kind == "uuid" else str)
