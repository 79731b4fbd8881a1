"""Durable collections. PyArrow is loaded only when one is opened."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluicedb.store.collection import Collection


def open(
    path: str | os.PathLike[str],
    dim: int | None = None,
    metric: str | None = None,
    dtype: Any = None,
    device: Any = "auto",
    read_only: bool = False,
    *,
    vectors_on: str = "auto",
    stemmer: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> "Collection":
    """Open the collection in a folder, or make one there unless `read_only`.

    A new collection's metric is cosine, and its first write settles `dim` and `dtype`, unless they are given.
    `stemmer` names the language of its text, such as "english", and `model` records what made its vectors. Settings
    given for an existing collection must match it.

    `vectors_on` is where this handle keeps the vectors that it searches: on the "device", in "host" memory, or on
    "disk" in the collection's own files. `memory()` reports what "auto" chose.

    Writers take turns. `timeout` is how many seconds a write waits for its turn before it raises TimeoutError; with
    None it waits as long as it takes, and logs what it is waiting for.
    """
    if os.name != "posix":
        raise OSError("collections need Linux, macOS or another POSIX system; on Windows, use WSL")
    from sluicedb.store.collection import Collection

    return Collection(
        path, device, vectors_on, read_only, timeout, dim=dim, metric=metric, dtype=dtype, stemmer=stemmer, model=model
    )
