"""The errors of the Faiss module. Each is a `SluiceError`, and also the built-in type that Faiss would raise."""

from sluicedb.core import errors


class ArgumentError(errors.InputError, AssertionError):
    """An argument has a wrong width, length or count, which Faiss checks with an `assert`."""


class FaissError(errors.RequestError, RuntimeError):
    """A call does not suit the index's kind or state, as when an untrained index is searched."""


class FaissValueError(errors.InputError, FaissError):
    """An argument has a value that cannot be used. Faiss raises RuntimeError for it, and sluicedb ValueError."""


class ArgumentTypeError(errors.InputTypeError, AttributeError):
    """An argument is not the kind of object that the call needs. Faiss raises TypeError or AttributeError for that."""


class IntegerRangeError(errors.InputError, OverflowError):
    """A number, such as an id, cannot be held in a 64-bit integer."""


class UnsupportedError(FaissError, NotImplementedError):
    """Faiss has this feature and this module does not. The message names the nearest alternative."""


class UnknownNameError(errors.RequestError, AttributeError):
    """The module, or a class's options, have no such name."""


class NoGpuError(errors.DeviceError, AttributeError):
    """A name for GPUs was used without one. faiss-cpu raises AttributeError for that, and faiss-gpu RuntimeError."""


class IndexFormatError(errors.FormatError, RuntimeError):
    """An index file is damaged, or is not an index file."""


class FileError(errors.StorageError, RuntimeError):
    """An index file cannot be opened, read or written."""


class MissingFileError(FileError, errors.PathNotFoundError):
    """An index file, or the folder for one, does not exist."""
