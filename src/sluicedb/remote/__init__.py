"""The protocol of `sluicedb serve`, and its client.

`methods` is the table of what is served, `values` and `results` turn Python's values into messages and back, and
`collection` is what `sluicedb.connect` returns. The server is in `sluicedb.server`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from sluicedb.core.types import Metric, StorageType

if TYPE_CHECKING:
    from sluicedb.store.collection import Collection
    from sluicedb.store.schema.vectors import Vector


def connect(
    url: str,
    token: str | None = None,
    *,
    dim: int | None = None,
    metric: Metric | None = None,
    dtype: "StorageType | None" = None,
    read_only: bool = False,
    vectors: "Mapping[str, Vector] | None" = None,
    stemmer: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> "Collection":
    """Open a collection that `sluicedb serve` holds, or make one there. This needs the extra `client`.

    Its methods give the results and errors of a local collection's, within the server's limits. `path`, `backup` and
    `restore` raise InputError. Any call can also raise the errors below.

    Parameters
    ----------
    url : str
        The server's address and then the collection's name, such as "http://127.0.0.1:8420/photos".
    token : str, optional
        The server's token, if it has one.
    dim, metric, dtype, read_only, vectors, stemmer, model
        As for `sluicedb.open`.
    timeout : float, optional
        How many seconds a call waits for its answer before it raises ServerError. By default, as long as it takes.

    Returns
    -------
    Collection

    Raises
    ------
    AccessError
        If the token is missing or wrong.
    ServerBusyError
        If the server has too many requests. Nothing was done, so the call can be repeated.
    ServerError
        If the server cannot be reached, or the connection breaks.
    """
    from sluicedb.remote.collection import open_remote

    settings = {"dim": dim, "metric": metric, "dtype": dtype, "stemmer": stemmer, "model": model}
    return open_remote(url, token, settings, vectors, read_only, timeout)
