"""Durable collections: folders of rows that any number of threads and processes can search and write.

`collection.Collection` is the public class. Each sub-package imports only those before it: `schema` converts a caller's
values, `indexes` holds the search structures, `storage` the files and commits, `query` the searches, and `methods`
the public calls. None of them is imported, and so neither is PyArrow, until a collection is opened.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from sluicedb.core.types import DeviceLike, Metric, PathLike, Placement, StorageType

if TYPE_CHECKING:
    from sluicedb.store.collection import Collection
    from sluicedb.store.schema.vectors import Vector


def open(
    path: PathLike,
    dim: int | None = None,
    metric: Metric | None = None,
    dtype: "StorageType | None" = None,
    device: DeviceLike = "auto",
    read_only: bool = False,
    *,
    vectors: "Mapping[str, Vector] | None" = None,
    vectors_on: Placement = "auto",
    stemmer: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> "Collection":
    """Open the collection in a folder, or make one if the folder is new or empty.

    A collection keeps `dim`, `metric`, `dtype`, `stemmer` and `model` for good. Any that is given for an existing
    collection must match it. The other arguments belong to the handle that is returned.

    Parameters
    ----------
    path : str or path-like
        The folder, which must be on a local disk.
    dim : int, optional
        The width of the vectors. By default the first write settles it. Beside `vectors`, it makes a default field.
    metric : {"cosine", "dot", "l2", "hamming"}, optional
        How vectors are scored. A new collection's default is "cosine". "l2" is the squared distance. "hamming" counts
        the bits that differ, in vectors that are packed as by `np.packbits`.
    dtype : {"float32", "float16", "bfloat16", "int8", "uint8"} or a NumPy or torch dtype, optional
        The type in which vectors are stored. By default it is that of the first write if that is float16 or bfloat16,
        uint8 under "hamming", and otherwise float32.
    device : str or torch.device
        Where to search: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
    read_only : bool
        Refuse writes. The collection must then exist, and its folder need not be writable.
    vectors : dict of str to Vector, optional
        Named vector fields, beside the default one that `dim`, `metric` and `dtype` describe. Any that an existing
        collection lacks is added, and any that it has must match.
    vectors_on : {"auto", "device", "host", "disk"}
        Where to keep the vectors that are searched. "disk" leaves them in the collection's own files.
        `Collection.memory` reports what "auto" chose.
    stemmer : str, optional
        The language of the text, such as "english", so that words match by their stems. It must come before any text.
    model : str, optional
        A label for the model that made the vectors. It must come before any rows.
    timeout : float, optional
        How many seconds a write waits for other writers before it raises LockTimeoutError. By default it waits as long
        as it takes, and logs what it is waiting for.

    Returns
    -------
    Collection

    Raises
    ------
    InputError
        If a setting is not valid, or differs from the collection's.
    PathNotFoundError
        If `read_only` is set and there is no collection.
    PathExistsError
        If the folder holds files that are not a collection's.
    FormatError
        If the collection is damaged, or in a newer format.
    StorageError
        If the folder cannot be read or written.
    DeviceError
        If the device cannot be used.

    Examples
    --------
    >>> with sluicedb.open("photos") as db:
    ...     db.upsert(["beach.jpg", "owl.jpg"], [[1.0, 0.1], [0.0, 1.0]])
    ...     db.search([1.0, 0.0], k=1).ids
    ['beach.jpg']
    """
    from sluicedb.store.collection import Collection

    settings = {"dim": dim, "metric": metric, "dtype": dtype, "stemmer": stemmer, "model": model}
    return Collection(path, settings, device, vectors_on, read_only, timeout, vectors)
