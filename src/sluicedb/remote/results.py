"""A server's answers: results and errors as trees, and back.

In JSON, hits and rows are the dicts of `to_list`. In MessagePack they go by column, in the form in which a result holds
them, so that the client has the same `Found` or `Records` as a local caller.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from sluicedb.core import errors, extras, memory
from sluicedb.core.device import Device
from sluicedb.core.errors import ServerError, SluiceError
from sluicedb.core.results import Duplicates, Graph, Pairs
from sluicedb.dense.accessors import Memory
from sluicedb.remote import values
from sluicedb.remote.values import COPIES, JSON, RESULT
from sluicedb.store.query.info import Info
from sluicedb.store.query.results import Found, Records
from sluicedb.store.schema.rows import read_table, write_table
from sluicedb.store.schema.runs import single_array

with extras.importing("client"):
    import msgpack

CLASSES: dict[str, Any] = {
    kind.__name__: kind for kind in (Found, Records, Pairs, Duplicates, Graph, Info, Memory, Device)
}
ARRAY, CHUNKED_ARRAY = "Array", "ChunkedArray"  # Arrow's, as IPC streams of one column
JSON_GROWTH = 24  # a float32 becomes a Python float, some text, and two copies of that
FEW_ROWS = 100


def encode(result: Any, media_type: str) -> bytes:
    """The body of an answer."""
    return values.write({"result": values.to_tree(result, _as_rows if media_type == JSON else _as_state)}, media_type)


def encode_error(error: SluiceError, message: str, media_type: str) -> bytes:
    """The body of an answer that reports an error, under the nearest class that is public."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    number = {"errno": error.errno} if isinstance(error, OSError) and error.errno else {}
    return values.write({"error": kind.__name__, "message": message, **number}, media_type)


def decode(pieces: Iterable[bytes]) -> Iterator[Any]:
    """Yield each result of an answer in MessagePack, or raise its error."""
    unpacker = msgpack.Unpacker(object_hook=_from_labelled, unicode_errors="surrogatepass", max_buffer_size=0)
    for piece in pieces:
        unpacker.feed(piece)
        for answer in unpacker:
            if "error" in answer:
                raise _as_error(answer)
            yield answer["result"]


def _as_error(answer: dict[str, Any]) -> SluiceError:
    kind = getattr(errors, answer["error"], None)
    error = (kind if isinstance(kind, type) and issubclass(kind, SluiceError) else ServerError)(answer["message"])
    if isinstance(error, OSError):
        error.errno = answer.get("errno")
    return error


def _fields(result: Any) -> dict[str, Any]:
    return dataclasses.asdict(result) if dataclasses.is_dataclass(type(result)) else result._asdict()


def _as_rows(result: Any) -> Any:
    if isinstance(result, Device):
        return str.__str__(result)
    if isinstance(result, Graph):
        memory.require(JSON_GROWTH * result.neighbours.nbytes, "the answer as JSON", "lower k")
        result = result._replace(neighbours=result.neighbours.tolist(), scores=result.scores.tolist())
    if not isinstance(result, Found | Records):
        return values.to_tree(_fields(result), _as_rows)
    if len(result) > FEW_ROWS:
        memory.require(JSON_GROWTH * result.to_arrow().nbytes, "the answer as JSON", memory.FEWER_ROWS)
    rows: Any = result.to_list()
    is_batch = bool(rows) and isinstance(rows[0], list)
    for each, metadata in zip(rows, result.metadata, strict=True) if is_batch else [(rows, result.metadata)]:
        for row, fields in zip(each, metadata, strict=True):
            row["metadata"] = values.to_tree(fields, _as_rows)  # a request has more labels than `to_list` knows of
    return rows


def _as_state(result: Any) -> Any:
    if isinstance(result, pa.Array | pa.ChunkedArray):
        memory.require(COPIES * result.nbytes, "a column of the answer", memory.FEWER_ROWS)
        write_table(pa.table({"values": result}), sink := pa.BufferOutputStream())
        return {RESULT: [ARRAY if isinstance(result, pa.Array) else CHUNKED_ARRAY, sink.getvalue().to_pybytes()]}
    if isinstance(result, Device):
        state: Any = {"name": str.__str__(result), **vars(result)}
    else:
        state = result.__getstate__() if isinstance(result, Found | Records) else _fields(result)
    return {RESULT: [type(result).__name__, values.to_tree(state, _as_state)]}


def _from_state(named: list[Any]) -> Any:
    name, state = named
    if name in (ARRAY, CHUNKED_ARRAY):
        column = read_table(state).column(0)
        return single_array(column) if name == ARRAY else column
    if (kind := CLASSES[name]) not in (Found, Records):
        return kind(**state)
    result = kind.__new__(kind)
    result.__setstate__(state)
    return result


READERS = {**values.READERS, RESULT: _from_state}


def _from_labelled(members: dict[str, Any]) -> Any:
    return values.from_labelled(members, READERS)
