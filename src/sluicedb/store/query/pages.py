"""The arguments that choose a page of a search's hits or of a selection's rows."""

from typing import Any, NamedTuple, Self

import numpy as np

from sluicedb.core import checks
from sluicedb.core.errors import InputError, InputTypeError


class Page(NamedTuple):
    """At most `size` consecutive results, of which the first is number `offset`, counting from 0."""

    size: int
    offset: int

    @classmethod
    def of_search(cls, k: object, offset: object) -> Self:
        return cls(min(checks.positive(k, "k"), checks.MAX_ROWS), _not_negative(offset, "offset"))

    @classmethod
    def of_select(cls, limit: object, offset: object) -> Self:
        return cls(checks.MAX_ROWS if limit is None else _not_negative(limit, "limit"), _not_negative(offset, "offset"))

    @property
    def stop(self) -> int:
        """How many results there are up to the end of the page."""
        return min(self.offset + self.size, checks.MAX_ROWS)


def check_flag(value: object, name: str) -> bool:
    """Check an argument that is True or False. Text such as "desc" would otherwise pass as True."""
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def _not_negative(value: Any, name: str) -> int:
    if (number := checks.integer(value, name)) < 0:
        raise InputError(f"{name} must be 0 or more, not {number}")
    return min(number, checks.MAX_ROWS)
