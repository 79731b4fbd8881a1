"""The errors that sluicedb raises. Each is a `SluiceError`, and also the built-in type that Python would use."""


class SluiceError(Exception):
    """The base of all of sluicedb's errors."""


class RequestError(SluiceError):
    """The call itself was wrong, and changed nothing. The index or collection is still sound."""


class InputError(RequestError, ValueError):
    """An argument, or a row of one, has a value that cannot be used."""


class InputTypeError(RequestError, TypeError):
    """An argument, or a row of one, has a type that cannot be used."""


class DuplicateIdError(InputError):
    """A new row's id is in the collection already, or comes twice in one write."""


class RowIndexError(RequestError, IndexError):
    """A row number is negative, or beyond the rows that were ever added."""


class NotFoundError(RequestError, KeyError):
    """No row has this id, or the row with this number has been removed."""


class ReadOnlyError(RequestError, PermissionError):
    """The collection was opened with `read_only=True`."""


class ClosedError(RequestError, ValueError):
    """The collection or the sharded index has been closed."""


class ConcurrencyError(RequestError, RuntimeError):
    """A call began inside another that it conflicts with, as from a signal handler, or its input changed meanwhile."""


class AccessError(RequestError, PermissionError):
    """A server refused the request's token, its Host or its Origin."""


class FormatError(SluiceError, ValueError):
    """A file is damaged, cut short, not sluicedb's, or in a newer format."""


class StorageError(SluiceError, OSError):
    """A file or folder cannot be used."""


class PathNotFoundError(StorageError, FileNotFoundError):
    """A file or folder that is needed does not exist."""


class PathExistsError(StorageError, FileExistsError):
    """Something is in the way of a file or folder that would be made."""


class PathIsFolderError(StorageError, IsADirectoryError):
    """A folder is where a file would be written."""


class PathPermissionError(StorageError, PermissionError):
    """The system does not let this user read or write a file or folder."""


class NotAFolderError(StorageError, NotADirectoryError):
    """A path that must lead to a folder leads to a file."""


class LockTimeoutError(StorageError, TimeoutError):
    """Another process held a collection's lock for longer than the timeout."""


class DeviceError(SluiceError, RuntimeError):
    """A device or a cluster cannot be used, or its kernels failed their self-check."""


class OutOfMemoryError(SluiceError, MemoryError):
    """A write or a result would not fit in memory. Nothing was changed."""


class ServerError(SluiceError, ConnectionError):
    """A server cannot be reached, or failed. The message says if a write may have been made."""


class ServerBusyError(ServerError):
    """A server has too many requests, or is stopping. Nothing was done, so the call can be repeated."""


class MissingExtraError(SluiceError, ModuleNotFoundError):
    """An optional package is not installed. The message names the extra that brings it."""


def as_storage_error(error: Exception) -> StorageError | None:
    """For an error from the operating system, make the StorageError of the same built-in type. Otherwise None."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, SluiceError):
        kinds: list[type[StorageError]] = [StorageError, *StorageError.__subclasses__()]
        for kind in kinds:
            if type(error) in kind.__bases__:
                converted = kind(error.errno, error.strerror, error.filename)
                if error.filename2:  # as an argument, it would follow a `winerror`, which Windows prints even if None
                    converted.filename2 = error.filename2
                return converted
    return None
