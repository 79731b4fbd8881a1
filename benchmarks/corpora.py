"""The benchmarks' data, made on the device. Every row and query has unit length, so that all metrics rank alike."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.machines import Array, Machine

QUERIES = 4096
CHUNK = 2**26  # components made at a time
LOUD_DIMENSIONS = 4
LOUDNESS = 200


@dataclass(frozen=True)
class Corpus:
    """Rows and queries, on the machine that searches them."""

    rows: Array
    queries: Array  # float32, but with values that the rows' type holds exactly: a peer loses nothing by narrowing them

    def batches(self, size: int) -> list[Array]:
        """Up to 32 different batches, in the order of `queries`."""
        return [self.queries[start : start + size] for start in range(0, QUERIES - size + 1, size)[:32]]


def gaussian(machine: Machine, rows: int, dim: int, dtype: str) -> Corpus:
    """Rows with no structure."""

    def draw(count: int, seed: int) -> Array:
        return machine.normal(count, dim, seed)

    return _generate(machine, rows, dtype, draw, draw(QUERIES, 0))


def unprunable(machine: Machine, rows: int, dim: int, dtype: str) -> Corpus:
    """Rows that a floating-point scan can separate and an 8-bit sketch cannot.

    A few loud dimensions set the sketch's step, which drowns the others; the queries look only at those others.
    The loud values vary in sign alone: centring cannot remove them, and no row stands out by its norm.
    """

    def draw(count: int, seed: int) -> Array:
        values = machine.normal(count, dim, seed)
        values[:, :LOUD_DIMENSIONS] = LOUDNESS * machine.xp.sign(values[:, :LOUD_DIMENSIONS])
        return values

    queries = machine.normal(QUERIES, dim, 0)
    queries[:, :LOUD_DIMENSIONS] = 0
    return _generate(machine, rows, dtype, draw, queries)


def _generate(machine: Machine, count: int, dtype: str, draw: Callable[[int, int], Array], queries: Array) -> Corpus:
    dim = queries.shape[1]
    rows = machine.xp.empty((count, dim), dtype=getattr(machine.xp, dtype), device=machine.device)
    step = CHUNK // dim
    for seed, start in enumerate(range(0, count, step), 1):
        rows[start : start + step] = _unit(machine, draw(min(step, count - start), seed), dtype)
    return Corpus(rows, _queries(machine, queries, dtype))


def _queries(machine: Machine, values: Array, dtype: str) -> Array:
    return machine.xp.asarray(_unit(machine, values, dtype), dtype=machine.xp.float32)


def _unit(machine: Machine, values: Array, dtype: str) -> Array:
    values /= machine.xp.linalg.norm(values, axis=1, keepdims=True)
    return machine.xp.asarray(values, dtype=getattr(machine.xp, dtype))
