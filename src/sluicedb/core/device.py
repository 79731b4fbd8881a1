"""A device's name, and the array operations that every backend offers on it."""

from typing import Any, Protocol, Self

from sluicedb.core.arrays import Array


class Device(str):
    """A device's name, such as "cpu" or "cuda:0", with what it is and why it was picked."""

    hardware: str
    reason: str

    def __new__(cls, name: str, hardware: str = "", reason: str = "") -> Self:
        device = super().__new__(cls, name)
        device.hardware, device.reason = hardware, reason
        return device

    def __repr__(self) -> str:
        return f"<{self}, {self.hardware}: {self.reason}>"


class ArrayBackend(Protocol):
    """Arrays on one device. They share NumPy's indexing and operators. `backends.protocols.backend` adds the kernels."""

    xp: Any  # numpy or torch

    def guard(self) -> Any:
        """A context that selects the device and turns its out-of-memory errors into MemoryError."""

    def empty(self, shape: tuple[int, ...], dtype: str, spare: int = 0) -> Array:
        """Raises MemoryError unless `spare` more bytes could be had afterwards."""

    def put(self, array: Array) -> Array:
        """A NumPy array or a tensor as this backend's kind of array, perhaps without a copy."""

    def assign(self, target: Array, source: Array) -> None:
        """Copy vectors of any kind and type into `target`, rounding them to float32 first."""

    def wait(self) -> None:
        """Return when other threads and streams can see what this one has written."""

    def count(self, mask: Array) -> int:
        """How many booleans are true, in an array of this backend's making or a slice from its start."""

    def squares(self, vectors: Array) -> Array:
        """Each row's squared norm, in float64 and in the order of the contract."""
