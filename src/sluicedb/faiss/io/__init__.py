"""Faiss's index file format. `layout` describes it."""

from sluicedb.faiss.base.index import FileCodec
from sluicedb.faiss.io.reading import deserialize_index
from sluicedb.faiss.io.writing import serialize_index

FileCodec.serialize, FileCodec.deserialize = serialize_index, deserialize_index
