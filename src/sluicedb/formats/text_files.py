"""Open a text file, which may be compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sluicedb.core.errors import FormatError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class TextFile(NamedTuple):
    text: io.TextIOWrapper
    progress: Callable[[], float]  # the share of the file on disk that has been read


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format, in lower case: ".csv" for both a.CSV and a.csv.gz."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextFile]:
    """Open a file as `open` does, and decompress it if its suffix says so."""
    size, compressed = max(1, path.stat().st_size), is_compressed(path)
    damage = (EOFError, OSError, zlib.error, lzma.LZMAError) if compressed else ()
    with path.open("rb") as raw:
        data = DECOMPRESSORS[path.suffix.lower()](raw) if compressed else raw
        try:
            with io.TextIOWrapper(data, encoding, newline=newline) as text:
                yield TextFile(text, lambda: raw.tell() / size)
        except damage as error:
            raise FormatError(f"it is truncated, damaged or not {path.suffix}: {error}") from error
