"""A saved sharded index: a folder with an ordinary index file for each shard, and a manifest that lists them.

A save writes new shard files under fresh names, replaces the manifest atomically, and then deletes the old files.
Everything here that touches the folder runs on a worker.
"""

import operator
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from sluicedb.cluster.sources import RowSpan
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.errors import FormatError, PathExistsError, PathNotFoundError
from sluicedb.core.files import temporary
from sluicedb.core.files.container import BlockReader, BlockWriter, FileFormat
from sluicedb.core.files.filesystem import Directory
from sluicedb.core.files.paths import replacing_in
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import storage as dense_storage
from sluicedb.dense.partitioning import StoredPartition, check_lists
from sluicedb.partition.state import Partition

MANIFEST = "manifest"
FORMAT = FileFormat(b"SLUICESH", 1, "sharded index")
SHARD_NAME = re.compile(r"[0-9a-f]+-\d+\.sluice")  # what a manifest may list
# What a save names its files: a token, as `new_save_token` makes it or without the process, and the shard's number.
TOKEN_NAME = re.compile(r"[0-9a-f]{16}(?:(?P<machine>[0-9a-f]{8})(?P<process>[0-9a-f]{8}))?-\d+\.sluice")


class PartitionSettings(NamedTuple):
    """What `ShardedIndex.partition` was given."""

    lists: int | None


def shard_span(folder: str, name: str, rows: int) -> RowSpan:
    """The span of all the rows of one shard file."""
    return RowSpan(_read_shard, str(Path(folder, name)), 0, rows)


def new_save_token() -> str:
    """The start of the names of one save's files. It names the saving process, in case that is killed."""
    return f"{secrets.token_hex(8)}{temporary.machine_id()}{os.getpid():08x}"


def prepare(folder: str) -> None:
    """Make the folder, and delete what killed saves left in it."""
    Path(folder).mkdir(exist_ok=True)
    with Directory(Path(folder)) as directory:
        with suppress(FileNotFoundError), directory.open(MANIFEST, "r") as file:
            if file.read(len(FORMAT.magic)) != FORMAT.magic:
                path = Path(folder, MANIFEST)
                raise PathExistsError(f"{path} is not sluicedb's, and saving would replace it; choose another folder")
        # Ended saves are found first, so that none of them can write a manifest after this one is read.
        ended = {name for name in directory.names() if _save_has_ended(directory, name)}
        if (listed := _listed_files(directory)) is not None:
            _delete(directory, ended - listed)


def commit(folder: str, spec: VectorSpec, partition: PartitionSettings | None, files: dict[str, int]) -> None:
    """Make these files, each named with its number of rows, the folder's index, and delete the files of the old one."""
    with Directory(Path(folder)) as directory:
        for name in files:
            if not directory.status(name):
                advice = f"the workers must all share {folder}, and it must not move meanwhile"
                raise PathNotFoundError(f"{Path(folder, name)} is missing: {advice}")
        old = _listed_files(directory) or set()
        manifest = {**spec._asdict(), "shards": [{"file": name, "rows": rows} for name, rows in files.items()]}
        manifest |= {"partition": partition._asdict()} if partition else {}
        with replacing_in(directory, MANIFEST) as file:
            BlockWriter(file, FORMAT).write_header(manifest)
        _delete(directory, old - set(files))


def abandon(folder: str, files: dict[str, int]) -> None:
    """Delete the files of a save that failed, unless its manifest did get into place."""
    with Directory(Path(folder)) as directory:
        _delete(directory, set(files) - (_listed_files(directory) or set()))


def read_manifest(folder: str) -> tuple[VectorSpec, PartitionSettings | None, list[RowSpan]]:
    """The saved index's spec and partition, and a span for each shard file."""
    if not Path(folder, MANIFEST).is_file():
        raise PathNotFoundError(f"there is no sharded index in {folder}: it has no file named {MANIFEST!r}")
    with Path(folder, MANIFEST).open("rb") as file:
        spec, partition, shards = _parse_manifest(file)
    return spec, partition, [shard_span(folder, name, rows) for name, rows in shards]


def _parse_manifest(file: BinaryIO) -> tuple[VectorSpec, PartitionSettings | None, list[tuple[str, int]]]:
    """The spec, the partition, and each shard's file name and number of rows."""
    with BlockReader(file, FORMAT).header() as found:
        spec = VectorSpec.checked(found["dim"], found["metric"], found["dtype"], any_type=True)
        shards = [(shard["file"], operator.index(shard["rows"])) for shard in found["shards"]]
        if not shards or not all(SHARD_NAME.fullmatch(name) and rows > 0 for name, rows in shards):
            raise FormatError("a shard's name or size")
        partition = PartitionSettings(check_lists(found["partition"]["lists"])) if "partition" in found else None
    return spec, partition, shards


def _listed_files(directory: Directory) -> set[str] | None:
    """The shard files that the folder's manifest lists, or None if the manifest is damaged or too new."""
    try:
        with directory.open(MANIFEST, "r") as file:
            return {name for name, _ in _parse_manifest(file)[2]}
    except FileNotFoundError:
        return set()
    except FormatError:
        return None


def _save_has_ended(directory: Directory, name: str) -> bool:
    """Whether a file is a shard whose saving process is gone. For a process on another machine, only age can tell."""
    if not (found := TOKEN_NAME.fullmatch(name)) or not (status := directory.status(name)):
        return False
    local = found["machine"] == temporary.machine_id()
    return (local and not psutil.pid_exists(int(found["process"], 16))) or temporary.is_stale(status)


def _delete(directory: Directory, names: set[str]) -> None:
    for name in names:
        directory.remove(name)


def file_with_rows(spans: Sequence[RowSpan], rows: range) -> str | None:
    """The saved shard file that holds these rows of the whole index and no others, if there is one."""
    first = 0
    for span in spans:
        if span.read is _read_shard and rows == range(first, first + len(span)):
            return str(span.source)
        first += len(span)
    return None


def read_partition(path: str, wanted: PartitionSettings) -> tuple[Partition, StoredPartition] | None:
    """The lists in a shard file, if it has any that were made with these settings."""
    with Path(path).open("rb") as file:
        blocks = BlockReader(file, dense_storage.FORMAT)
        (spec, rows, _, partition), skipped = dense_storage.read_header(blocks), 0
        if not (partition and partition.calibration and partition.asked_lists == wanted.lists):
            return None
        while skipped < rows:
            skipped += len(blocks.read()) // 4
            blocks.skip()
        return partition, dense_storage.read_lists(blocks, spec, rows, partition.calibration)


def _read_shard(span: RowSpan) -> Iterator[NDArray[Any]]:
    """Yield a span's vectors from an index file, skipping the blocks before it."""
    with Path(span.source).open("rb") as file:
        blocks = BlockReader(file, dense_storage.FORMAT)
        spec, first = dense_storage.read_header(blocks)[0], 0
        while first < span.stop:
            rows = blocks.read().view(np.int32)
            if not np.array_equal(rows, np.arange(first, first + len(rows))):
                raise blocks.damaged("its rows are not those of a shard")
            if first + len(rows) <= span.start:
                blocks.skip()
            else:
                vectors = blocks.read().view(numpy_dtype(spec.dtype)).reshape(len(rows), spec.dim)
                yield vectors[max(span.start - first, 0) : span.stop - first]
            first += len(rows)
