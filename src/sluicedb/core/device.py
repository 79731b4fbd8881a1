"""A device's name, and the array operations that every backend offers on it."""

from typing import Any, Protocol, Self

from sluicedb.core.arrays import Array


class Device(str):
    """A device's name, such as "cpu" or "cuda:0". It is a `str`.

    Attributes
    ----------
    hardware : str
        The processor's model.
    reason : str
        Why this device was picked.
    """

    hardware: str
    reason: str

    def __new__(cls, name: str, hardware: str = "", reason: str = "") -> Self:
        device = super().__new__(cls, name)
        device.hardware, device.reason = hardware, reason
        return device

    def __repr__(self) -> str:
        return f"<{self}, {self.hardware}: {self.reason}>"


class ArrayBackend(Protocol):
    """Arrays on one device, which share NumPy's indexing and operators. `backends.protocols` adds the kernels."""

    xp: Any  # numpy or torch

    def guard(self) -> Any:
        """A context that selects the device and turns its out-of-memory errors into MemoryError."""

    def empty(self, shape: tuple[int, ...], dtype: str, spare: int = 0) -> Array:
        """Allocate an uninitialised array. Raises MemoryError unless `spare` more bytes could be had afterwards."""

    def put(self, array: Array) -> Array:
        """Move a NumPy array or a tensor to this device, without a copy if it is there already."""

    def assign(self, target: Array, source: Array) -> None:
        """Copy vectors of any kind and type into `target`, rounding them to float32 first."""

    def wait(self) -> None:
        """Return when other threads and streams can see what this one has written."""

    def count(self, mask: Array) -> int:
        """Count the true values of a mask that this backend allocated, or of a slice from the start of one."""

    def squares(self, vectors: Array) -> Array:
        """Each row's squared norm, summed in float64 in the order that `reference.ordered_sum` defines."""
