"""Keep kernels from answering on untried hardware, or from an untried compiler, until they have been checked there."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import xxhash

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import DeviceError
from sluicedb.host import source_checksum

_faults: dict[tuple[object, ...], str] = {}
_locks: dict[int, threading.RLock] = {}  # by process: a forked child must not inherit a held lock


def require(backend: Backend, check: str, *arguments: object) -> None:
    """On an untried backend, run a self-check once, and raise DeviceError if it finds a fault.

    `check` names a function of `sluicedb.selfcheck`, such as "dense:first_use", which takes the backend and the
    arguments, and describes the first fault that it finds. It is loaded by name because it is built on the indexes
    that call this. Its verdict stands for the whole process, and a pass is also remembered on disk. A check that
    raises has given no verdict, and runs again the next time.
    """
    if backend.tried:
        return
    key = backend, check, *arguments
    if key not in _faults:
        with _locks.setdefault(os.getpid(), threading.RLock()):
            if key not in _faults:
                _faults[key] = _verdict(backend, check, arguments)
    if _faults[key]:
        raise _refusal(backend, _faults[key])


def _verdict(backend: Backend, check: str, arguments: tuple[object, ...]) -> str:
    """The fault that a check finds, or "" if it passes now or has passed before."""
    record = _record_of(backend, check, arguments)
    if os.path.exists(record):  # noqa: PTH110 - unlike Path.exists, it does not raise for a folder that cannot be read
        return ""
    try:
        with backend.guard():
            fault: str = resolve_name(f"sluicedb.selfcheck.{check}")(backend, *arguments)
    except MemoryError:
        raise
    except Exception as error:
        raise _refusal(backend, brief(error)) from error
    if not fault:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return fault


def _record_of(backend: Backend, check: str, arguments: tuple[object, ...]) -> Path:
    """The empty file that stands for a pass of this check, with this source, hardware and compiler."""
    subject = source_checksum.package_checksum(), backend.toolchain, check, arguments
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - it never raises
    return Path(cache, "sluicedb", "passed", xxhash.xxh3_128_hexdigest(repr(subject).encode()))


def _refusal(backend: Backend, fault: str) -> RuntimeError:
    if backend.name == "cpu":
        remedy = "Set NUMBA_CPU_NAME=generic, which compiles for the oldest processors of its kind"
    else:
        remedy = 'Use device="cpu", or CPU arrays for `ops`'
    return DeviceError(
        f"sluicedb has not been tested on {backend.name} ({backend.hardware}) with this compiler, and its kernels "
        f"failed a check against NumPy: {fault}. {remedy}. `sluicedb doctor` says more."
    )


def brief(error: Exception) -> str:
    """An error's type and last line, which is where a compiler puts the reason."""
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
