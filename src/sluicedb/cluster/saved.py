"""A saved sharded index: a folder with an ordinary index file for each shard, and a manifest that lists them.

All of this runs on workers.
"""

import json
import operator
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import checks
from sluicedb.arrays import numpy_dtype
from sluicedb.backends.protocol import Form
from sluicedb.cluster.sources import Span
from sluicedb.dense import storage
from sluicedb.files import BLOCK, BlockReader, BlockWriter, FormatError, replacing

MANIFEST = "manifest"
MAGIC = b"SLUICESH"
VERSION = 1
SHARD_NAME = re.compile(r"[0-9a-f]+-\d+\.sluice")


class _SkippingReader(BlockReader):
    def skip(self) -> None:
        """Pass a block unread. Its recorded checksum seeds the next one's."""
        head = self._file.read(BLOCK.size)
        if len(head) < BLOCK.size or BLOCK.unpack(head)[0] > self.left:
            raise self.damaged("a block runs past the end, so the file may be truncated")
        length, self._checksum = BLOCK.unpack(head)
        self._file.seek(length, os.SEEK_CUR)


def shard_span(folder: str, name: str, rows: int) -> Span:
    return Span(_read_shard, str(Path(folder, name)), 0, rows)


def is_shard(span: Span) -> bool:
    return span.read is _read_shard


def prepare(folder: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    with suppress(FileNotFoundError), Path(folder, MANIFEST).open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise FileExistsError(f"{file.name} is not sluicedb's, and saving would replace it; choose another folder")


def commit(folder: str, form: Form, spans: Sequence[Span]) -> None:
    """Make these files the folder's index, and delete those of the index that it held."""
    for span in spans:
        if not Path(span.source).is_file():
            raise FileNotFoundError(f"{span.source} was written by another worker; they must all share {folder}")
    old: list[Span] = []
    with suppress(FileNotFoundError, FormatError):
        old = read_manifest(folder)[1]
    manifest = {**form._asdict(), "shards": [{"file": Path(span.source).name, "rows": len(span)} for span in spans]}
    with replacing(Path(folder, MANIFEST)) as file:
        BlockWriter(file, MAGIC, VERSION).write(np.frombuffer(json.dumps(manifest).encode(), np.uint8))
    _delete([span for span in old if span not in spans])


def abandon(folder: str, spans: Sequence[Span]) -> None:
    """Delete the files of a save that failed, unless its manifest did get into place."""
    with suppress(FileNotFoundError, FormatError):
        if read_manifest(folder)[1] == list(spans):
            return
    _delete(spans)


def read_manifest(folder: str) -> tuple[Form, list[Span]]:
    if not Path(folder, MANIFEST).is_file():
        raise FileNotFoundError(f"there is no sharded index in {folder}: it has no file named {MANIFEST!r}")
    with Path(folder, MANIFEST).open("rb") as file:
        blocks = BlockReader(file, MAGIC, VERSION, "sharded index")
        text = blocks.read().tobytes()
    try:
        found = json.loads(text)
        form = Form(
            checks.dimension(found["dim"]), checks.metric_name(found["metric"]), checks.storage_name(found["dtype"])
        )
        shards = [(shard["file"], operator.index(shard["rows"])) for shard in found["shards"]]
        if not shards or not all(SHARD_NAME.fullmatch(name) and rows > 0 for name, rows in shards):
            raise ValueError("a shard's name or size")
    except (KeyError, TypeError, ValueError) as error:
        raise blocks.damaged(f"its content is not valid ({error})") from error
    return form, [shard_span(folder, name, rows) for name, rows in shards]


def _delete(spans: Sequence[Span]) -> None:
    for span in spans:
        Path(span.source).unlink(missing_ok=True)


def _read_shard(span: Span) -> Iterator[NDArray[Any]]:
    with Path(span.source).open("rb") as file:
        blocks = _SkippingReader(file, storage.MAGIC, storage.VERSION, "index")
        form, first = storage.read_header(blocks)[0], 0
        while first < span.stop:
            rows = blocks.read().view(np.int32)
            if not np.array_equal(rows, np.arange(first, first + len(rows))):
                raise blocks.damaged("its rows are not those of a shard")
            if first + len(rows) <= span.start:
                blocks.skip()
            else:
                vectors = blocks.read().view(numpy_dtype(form.dtype)).reshape(len(rows), form.dim)
                yield vectors[max(span.start - first, 0) : span.stop - first]
            first += len(rows)
