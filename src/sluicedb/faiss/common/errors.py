"""Errors that can be caught as Faiss's are, and as the rest of sluicedb's are."""

from sluicedb.core import errors


class ArgumentError(ValueError, AssertionError):
    """A wrong width, length or k, for which Faiss has an `assert`."""


class RefusedError(ValueError, RuntimeError):
    """A bad value, for which Faiss raises RuntimeError."""


class FormatError(errors.FormatError, RuntimeError):
    """An index file is damaged, or is not an index file."""


class FileError(OSError, RuntimeError):
    """An index file cannot be opened, read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """An index file, or the folder for one, does not exist."""
