"""Read and write indexes and transforms in Faiss's file format."""

import io

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.types import PathLike
from sluicedb.faiss import kinds
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.base.wrapper import joined
from sluicedb.faiss.io import streams
from sluicedb.faiss.io.reading import IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.kinds.transforms import read_transform, write_transform
from sluicedb.faiss.transforms.basic import VectorTransform, check_transform

# A file is always read into memory, so these have no effect.
IO_FLAG_READ_ONLY, IO_FLAG_ONDISK_SAME_DIR, IO_FLAG_MMAP_IFC, IO_FLAG_MMAP = 2, 4, 512, 0x646F0008
IO_FLAG_SKIP_STORAGE, IO_FLAG_SKIP_IVF_DATA, IO_FLAG_SKIP_PRECOMPUTE_TABLE, IO_FLAG_PQ_SKIP_SDC_TABLE = 1, 8, 16, 32


def read_index(f: PathLike | streams.IOReader, io_flags: int = 0) -> Index:
    """Read an index that this module or Faiss wrote, into the CPU's memory.

    Parameters
    ----------
    f : path or IOReader
        A pipe or a reader is left just past the index's end.
    io_flags : int
        Has no effect.

    Returns
    -------
    Index

    Raises
    ------
    StorageError
        If the file is missing or cannot be read. This error and the next two are all RuntimeErrors.
    FormatError
        If the file is damaged.
    NotImplementedError
        If it holds a kind of index that only Faiss has.
    """
    with streams.open_source(f) as (source, name):
        return IndexParser(source, name, kinds.READERS).parse()


def deserialize_index(data: streams.BytesLike, io_flags: int = 0) -> Index:
    """Make an index from the bytes of its file.

    Parameters
    ----------
    data : bytes, or array of uint8
        Such as `serialize_index` returns.
    io_flags : int
        Has no effect.

    Returns
    -------
    Index

    Raises
    ------
    FormatError, NotImplementedError
        As `read_index` does.
    """
    return IndexParser(streams.MemorySource(data), "the data", kinds.READERS).parse()


def write_index(index: Index, f: PathLike | streams.IOWriter, io_flags: int = 0) -> None:
    """Write an index, from any device, as a file that Faiss can read.

    Parameters
    ----------
    index : Index
    f : path or IOWriter
        A regular file is replaced atomically: if the write fails, the old one is still there.
    io_flags : int
        Has no effect.

    Raises
    ------
    StorageError
        If the file cannot be written. It is also a RuntimeError.
    """
    view = _view(index)
    with streams.open_target(f) as write:
        IndexSerializer(write, kinds.WRITERS).index(view)


def serialize_index(index: Index, io_flags: int = 0) -> NDArray[np.uint8]:
    """Get the bytes that `write_index` would write.

    Parameters
    ----------
    index : Index
    io_flags : int
        Has no effect.

    Returns
    -------
    ndarray of uint8

    Raises
    ------
    MemoryError
        If they would not fit in free memory.
    """
    view = _view(index)
    size = sum(each.ntotal * (each._code_bytes() + 8) for each in stored_indexes(view))
    memory.require(size, f"the bytes of {index.ntotal:,} vectors", "write_index needs no such copy")
    file = io.BytesIO()
    IndexSerializer(file.write, kinds.WRITERS).index(view)
    return np.frombuffer(file.getbuffer(), np.uint8)


def read_VectorTransform(f: PathLike | streams.IOReader) -> VectorTransform:
    """Read a transform that this module or Faiss wrote.

    Parameters
    ----------
    f : path or IOReader
        As for `read_index`, which also lists the errors.

    Returns
    -------
    VectorTransform
    """
    with streams.open_source(f) as (source, name), (file := IndexParser(source, name, {})).blaming_the_file():
        return read_transform(file)


def write_VectorTransform(vt: VectorTransform, f: PathLike | streams.IOWriter) -> None:
    """Write a transform as a file that Faiss can read.

    Parameters
    ----------
    vt : VectorTransform
    f : path or IOWriter
        As for `write_index`, which also lists the errors.
    """
    check_transform(vt)
    with streams.open_target(f) as write:
        write_transform(IndexSerializer(write, {}), vt)


def _view(index: Index) -> Index:
    """What is written: the index at one moment, whatever other threads do."""
    return joined(check_index(index)._frozen())
