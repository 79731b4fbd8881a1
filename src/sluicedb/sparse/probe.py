"""Search made-up postings on a backend, and say how the answers differ from NumPy's: "" if they do not."""

from sluicedb.backends.protocol import Backend


def require(backend: Backend, text: bool) -> None:
    pass
