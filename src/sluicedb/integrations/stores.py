"""What the vector stores for LangChain and LlamaIndex share: opening a collection, and checking keywords."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sluicedb
from sluicedb.core.arrays import as_array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.types import PathLike
from sluicedb.store.collection import Collection
from sluicedb.store.query.results import Records
from sluicedb.store.schema.fields import DEFAULT_VECTOR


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
    """The collection's default vector field or, without one, its only vector field."""
    fields = collection.vector_fields
    if DEFAULT_VECTOR in fields or not fields:
        return EmbeddingField(DEFAULT_VECTOR, collection.dim or None, collection.metric)
    (name, field), *others = fields.items()
    if others:
        raise InputError(
            f"the store cannot choose among the vector fields {', '.join(map(repr, fields))}; make one the default "
            f"with collection.rename_field({name!r}, {DEFAULT_VECTOR!r})"
        )
    return EmbeddingField(name, field.dim, field.metric)


def to_vectors(collection: Collection, embeddings: Any) -> Any:
    """The argument `vectors` of a write. In a first write, a bare array would add a default field beside named ones."""
    name = embedding_field(collection).name
    return embeddings if name == DEFAULT_VECTOR else {name: as_array(embeddings, "embeddings")}


def embeddings_of(collection: Collection, rows: Records) -> Any:
    """The rows' vectors in the embedding field: an array or, if any row lacks one, a list that has None for it."""
    return rows.vectors[embedding_field(collection).name] if isinstance(rows.vectors, dict) else rows.vectors
