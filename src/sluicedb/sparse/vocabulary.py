"""Terms in plain arrays, which need no work to open: the numbers of sparse vectors, or the words of texts."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.host.buffers import as_read_only
from sluicedb.host.postings import find_numbers, find_words

Places = NDArray[np.int64]


class Numbers(NamedTuple):
    numbers: NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.numbers)

    def find(self, asked: "Numbers") -> Places:
        """Where each of those asked is among these, which are sorted, or -1."""
        places = np.empty(asked.size, np.int64)
        find_numbers(self.numbers, asked.numbers, places)
        return places

    def take(self, places: Places) -> "Numbers":
        return Numbers(as_read_only(self.numbers[places]))

    @staticmethod
    def united(parts: Sequence["Numbers"]) -> tuple["Numbers", Places]:
        """The distinct terms in order, and the place among them of each term given."""
        numbers, places = np.unique(np.concatenate([part.numbers for part in parts]), return_inverse=True)
        return Numbers(as_read_only(numbers)), places


class Words(NamedTuple):
    """UTF-8, whose bytes sort as code points do."""

    offsets: NDArray[np.int64]
    letters: NDArray[np.uint8]

    @classmethod
    def of(cls, words: Collection[str]) -> "Words":
        text = "".join(words)
        letters = _utf8(text)
        sizes = map(len, words if len(letters) == len(text) else map(_utf8, words))
        offsets = np.array([0, *itertools.accumulate(sizes)], np.int64)
        offsets.setflags(write=False)
        return cls(offsets, np.frombuffer(letters, np.uint8))

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    def find(self, asked: "Words") -> Places:
        places = np.empty(asked.size, np.int64)
        find_words(*self, *asked, places)
        return places

    def take(self, places: Places) -> "Words":
        return _from_arrow(_to_arrow(self).take(places))

    @staticmethod
    def united(parts: Sequence["Words"]) -> tuple["Words", Places]:
        import pyarrow as pa
        import pyarrow.compute as pc

        words = pa.concat_arrays([_to_arrow(part) for part in parts])
        places = pc.rank(words, tiebreaker="dense").to_numpy().astype(np.int64) - 1
        firsts = np.empty(places.max(initial=-1) + 1, np.int64)
        firsts[places] = np.arange(len(places))
        return _from_arrow(words.take(firsts)), places


Vocabulary = Any  # Numbers or Words, the same throughout an index and its queries


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _to_arrow(words: Words) -> Any:
    import pyarrow as pa

    return pa.Array.from_buffers(pa.large_binary(), words.size, [None, *map(pa.py_buffer, words)])


def _from_arrow(array: Any) -> Words:
    if not len(array):
        return Words.of([])
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1)
    return Words(as_read_only(offsets), as_read_only(np.frombuffer(array.buffers()[2], np.uint8, offsets[-1])))
