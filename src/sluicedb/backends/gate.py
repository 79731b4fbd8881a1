"""Keep kernels from answering on untried hardware, or from an untried compiler, until they have been checked there."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from sluicedb.backends.protocols.backend import Backend
from sluicedb.host import source_checksum

_faults: dict[tuple[object, ...], str] = {}
_locks: dict[int, threading.RLock] = {}  # by process: a forked child must not inherit a held lock


def require(backend: Backend, probe: Callable[..., str], *arguments: object) -> None:
    """Raise RuntimeError if `probe(backend, *arguments)` names a fault. Its verdict stands for the whole process.

    A pass is also remembered on disk. A probe that raises has given no verdict, and runs again the next time.
    """
    if backend.tried:
        return
    key = backend, probe, *arguments
    if key not in _faults:
        with _locks.setdefault(os.getpid(), threading.RLock()):
            if key not in _faults:
                _faults[key] = _verdict(backend, probe, arguments)
    if _faults[key]:
        raise _refusal(backend, _faults[key])


def _verdict(backend: Backend, probe: Callable[..., str], arguments: tuple[object, ...]) -> str:
    record = _record_of(backend, probe, arguments)
    if os.path.exists(record):  # noqa: PTH110 - unlike Path.exists, it does not raise for a folder that cannot be read
        return ""
    try:
        with backend.guard():
            fault = probe(backend, *arguments)
    except MemoryError:
        raise
    except Exception as error:
        raise _refusal(backend, brief(error)) from error
    if not fault:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return fault


def _record_of(backend: Backend, probe: Callable[..., str], arguments: tuple[object, ...]) -> Path:
    """The empty file that stands for a pass of this probe, with this source, hardware and compiler."""
    subject = source_checksum.package_checksum(), backend.toolchain, probe.__module__, probe.__qualname__, arguments
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - it never raises
    return Path(cache, "sluicedb", "passed", xxhash.xxh3_128_hexdigest(repr(subject).encode()))


def _refusal(backend: Backend, fault: str) -> RuntimeError:
    if backend.name == "cpu":
        remedy = "Set NUMBA_CPU_NAME=generic, which compiles for the oldest processors of its kind"
    else:
        remedy = 'Use device="cpu", or CPU arrays for `ops`'
    return RuntimeError(
        f"sluicedb has not been tested on {backend.name} ({backend.hardware}) with this compiler, and its kernels "
        f"failed a check against NumPy: {fault}. {remedy}. `sluicedb doctor` says more."
    )


def brief(error: Exception) -> str:
    """An error's type and last line, which is where a compiler puts the reason."""
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
