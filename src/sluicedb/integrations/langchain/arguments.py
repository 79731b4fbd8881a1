"""Check what callers of the LangChain store pass, before anything is embedded."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.integrations import stores
from sluicedb.store.collection import Collection

COLLECTION_OPTIONS = stores.parameter_names(Collection.search, "self", "vector", "k", "where")
# A retriever passes its `search_kwargs` whatever its `search_type` is, so every search takes those of the others.
SEARCH_OPTIONS = ("filter", "hybrid", "score_threshold", "fetch_k", "lambda_mult", *COLLECTION_OPTIONS)

# The keywords of other stores, and what takes their place.
_REMEDIES = {
    "where filters expr pre_filter search_filter where_document": "pass filter=, such as {'year': {'$gte': 2022}}",
    "namespace partition_name": "keep it in a metadata field and pass filter=, or use a collection for each",
    "persist_directory folder_path path location collection_name index_name table_name": "pass collection=, a folder",
    "distance_strategy distance_func collection_metadata normalize_L2": "pass metric='cosine', 'dot' or 'l2'",
    "embedding_function embeddings": "pass embedding=",
    "top_k n_results limit": "pass k=",
    "metadata": "pass metadatas=",
}


def check_keywords(given: Iterable[str], known: tuple[str, ...], call: str) -> None:
    """Refuse a keyword that is not `known`, and name what takes its place."""
    stores.check_keywords(given, known, call, _REMEDIES)


def check_search_options(options: dict[str, Any], query: str | None = None) -> dict[str, Any]:
    """Check the options of a search, and replace `hybrid=True` by `text=query`."""
    check_keywords(options, SEARCH_OPTIONS, "a search")
    if callable(options.get("filter")):
        raise InputTypeError("filter must be a dict, such as {'year': {'$gte': 2022}}, not a function")
    threshold = options.get("score_threshold")
    if not isinstance(threshold, numbers.Real | None):
        raise InputTypeError(f"score_threshold must be a number, not {threshold!r}")
    others = {name: value for name, value in options.items() if name != "hybrid"}
    if options.get("hybrid") and options.get("text") is None:
        if query is None:
            raise InputTypeError("a search by vector has no words for hybrid=True; pass them as text=")
        others["text"] = query
    return others


def to_list(values: Any, name: str) -> list[Any]:
    """Python values from any iterable, or from a column of NumPy, pandas, Polars or Arrow. A missing one is None."""
    if isinstance(values, str | bytes):
        raise InputTypeError(f"{name} must be a list, not the one text {values!r:.60}")
    if sequences.is_table(values) or getattr(values, "ndim", 1) != 1 or not isinstance(values, Iterable):
        raise InputTypeError(f"{name} must be a list or one column, not this {type(values).__name__}")
    items = sequences.to_list(values)
    if hasattr(values, "isna"):  # pandas has several values for a missing one
        return [None if missing else item for item, missing in zip(items, values.isna(), strict=True)]
    return items


def check_documents(texts: Any, metadatas: Any, ids: Any) -> tuple[list[str], Any, list[Any]]:
    """Check that the three line up. Returns them as a collection takes them, with None for a missing id."""
    if metadatas is not None or ids is not None:
        for name, values in (("texts", texts), ("metadatas", metadatas), ("ids", ids)):
            if isinstance(values, set | frozenset) and len(values) > 1:
                raise InputTypeError(f"{name} must be in order, and a set has none; pass a list")
    texts = to_list(texts, "texts")
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputTypeError(f"texts[{at}] must be text, not {text!r:.60}. Nothing was written.")
    ids = [None] * len(texts) if ids is None else to_list(ids, "ids")
    ids = [None if isinstance(name, str) and not name else name for name in ids]
    ids = [str(name) if isinstance(name, UUID) else name for name in ids]
    if metadatas is not None and not sequences.is_table(metadatas) and not isinstance(metadatas, Mapping):
        metadatas = to_list(metadatas, "metadatas") or None
    for name, values in (("ids", ids), ("metadatas", metadatas)):
        if isinstance(values, list) and len(values) != len(texts):
            raise InputError(f"got {len(texts)} texts but {len(values)} {name}")
    return texts, metadatas, ids


def texts_and_embeddings(pairs: Any, texts: Any, embeddings: Any) -> tuple[Any, Any]:
    """Read either form of the arguments of `add_embeddings`."""
    if pairs is None and texts is not None and embeddings is not None:
        return texts, embeddings
    if pairs is not None and texts is None and embeddings is None:
        pairs = to_list(pairs, "text_embeddings")
        if all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            return [text for text, _ in pairs], [embedding for _, embedding in pairs]
    raise InputTypeError("add_embeddings takes either a list of (text, embedding), or texts= and embeddings= by name")
