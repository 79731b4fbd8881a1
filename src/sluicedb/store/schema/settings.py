"""The settings that `open` takes, which a collection keeps for good."""

import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sluicedb.core import checks
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.store.schema.fields import Schema


def _stemmer(name: Any) -> Any:
    Tokenizer(name)
    return name


def _model(name: Any) -> str:
    if not isinstance(name, str):
        raise InputTypeError(f"model must be the name of the model that makes the vectors, not {name!r:.60}")
    return name


CHECKS: dict[str, Callable[[Any], Any]] = {
    "dim": checks.dimension,
    "metric": checks.metric_name,
    "dtype": checks.storage_name,
    "stemmer": _stemmer,
    "model": _model,
}


def checked(given: dict[str, Any]) -> dict[str, Any]:
    return {name: CHECKS[name](value) for name, value in given.items() if value is not None}


def timeout(seconds: Any) -> float | None:
    """This one belongs to a handle, and is not kept."""
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise InputTypeError(f"timeout must be a number of seconds, or None to wait without limit, not {seconds!r:.60}")
    if not float(seconds) >= 0:
        raise InputError(f"timeout must be 0 or more seconds, or None to wait without limit, not {seconds!r}")
    return float(seconds)


def unsettled(schema: Schema, wanted: dict[str, Any], path: Path) -> dict[str, Any]:
    """The wanted settings that have no value yet. Raises if one has another, or if stored rows did without it."""
    too_late = {"stemmer": schema.text, "model": schema.ids is not None}
    for name, value in wanted.items():
        if (held := getattr(schema, name)) != value and (held is not None or too_late.get(name)):
            raise InputError(f"the collection at {path} has {name}={held!r}, not {value!r}")
    return {name: value for name, value in wanted.items() if getattr(schema, name) is None}
