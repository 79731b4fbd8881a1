"""What the registry knows of a kind of index."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from sluicedb.faiss.base.index import Index
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer

NUMBER = r"\d{1,12}"


class Token(NamedTuple):
    """A factory string that a kind's pattern has matched."""

    groups: re.Match[str]
    d: int
    metric: int
    build: Callable[[int, str], Index]  # makes an inner index, from its `d` and its part of the string


class Kind(NamedTuple):
    """A class of index, with its factory strings and its part of a file."""

    cls: type[Index]  # its subclasses belong to the kind too, unless they have their own
    pattern: str  # matches a whole factory string
    make: Callable[[Token], Index]
    tags: tuple[bytes, ...]
    read: Callable[[IndexParser, IndexHeader], Index]  # reads what follows the header
    write: Callable[[IndexSerializer, Any], None]  # writes a frozen index, with its header
