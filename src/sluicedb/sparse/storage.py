"""Save and load a sparse or a text index: a JSON header, then for each part a bit for each row and its arrays."""

import json
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sluicedb.backends.protocols.postings import Lists
from sluicedb.core import checks
from sluicedb.files import BlockReader, BlockWriter, local_path, replacing
from sluicedb.host import memory
from sluicedb.sparse.corpus import Corpus
from sluicedb.sparse.postings import DTYPES, Part, Postings
from sluicedb.sparse.vocabulary import Numbers, Words

Index = TypeVar("Index")

VERSION = 1


class Kind(NamedTuple):
    magic: bytes
    name: str
    arrays: tuple[str, ...]


SPARSE = Kind(b"SLUICESP", "sparse index", (*Numbers._fields, *Lists._fields[1:]))
TEXT = Kind(b"SLUICETX", "text index", (*Words._fields, *Lists._fields[1:]))


def save(kind: Kind, settings: dict[str, Any], corpus: Corpus, path: str | os.PathLike[str]) -> None:
    header = {**settings, "parts": [part.count for part in corpus.parts]}
    with replacing(path) as file:
        blocks = BlockWriter(file, kind.magic, VERSION)
        blocks.write(np.frombuffer(json.dumps(header).encode(), np.uint8))
        for part in corpus.parts:
            blocks.write(np.packbits(np.ones(part.count, bool) if part.alive is None else part.alive))
            arrays = (Part.joined([part]) if part.waste else part).postings.arrays()  # removed rows are not written
            for name in kind.arrays:
                blocks.write(arrays[name])


def load(
    kind: Kind, path: str | os.PathLike[str], configure: Callable[[dict[str, Any]], Index]
) -> tuple[Index, list[Part]]:
    """What `configure` makes of the settings, and the parts."""
    with local_path(path).open("rb") as file:
        blocks = BlockReader(file, kind.magic, VERSION, kind.name)
        text = blocks.read().tobytes()
        try:
            header = json.loads(text)
            counts, configured = [operator.index(count) for count in header["parts"]], configure(header)
        except (KeyError, TypeError, ValueError) as error:
            raise blocks.damaged(f"its header is not valid ({error})") from error
        if min(counts, default=1) < 1 or sum(counts) > checks.MAX_ROWS:
            raise blocks.damaged("its header has a number of rows that is out of range")
        memory.require(blocks.left)
        parts = [_part(kind, blocks, count) for count in counts]
        if blocks.left:
            raise blocks.damaged(f"{blocks.left} bytes follow its last block")
    return configured, parts


def _part(kind: Kind, blocks: BlockReader, count: int) -> Part:
    bits, arrays = blocks.read(), {name: blocks.read() for name in kind.arrays}
    ragged = any(len(data) % np.dtype(DTYPES[name]).itemsize for name, data in arrays.items())
    if ragged or len(arrays["peaks"]) % 8 or len(bits) != -(-count // 8):
        raise blocks.damaged("its blocks do not match its header")
    postings = Postings.from_arrays(count, arrays)
    if fault := postings.fault():
        raise blocks.damaged(fault)
    return Part(postings, np.unpackbits(bits, count=count).view(bool), cleared=True)
