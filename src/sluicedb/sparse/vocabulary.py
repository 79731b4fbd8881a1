"""A segment's sorted terms: integers for sparse vectors, or words for texts.

Both kinds are plain arrays, so a mapped file needs no work to open. A term's position is the id of its posting list.
The terms of a batch of queries take the same form, but are not sorted and may repeat.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.host.buffers import as_read_only
from sluicedb.host.postings import find_integers, find_words

ListIds = NDArray[np.int64]
Vocabulary = Any  # an IntegerVocabulary or a WordVocabulary: the same kind throughout an index and its queries


class IntegerVocabulary(NamedTuple):
    """The terms of sparse vectors."""

    terms: NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.terms)

    def find(self, wanted: "IntegerVocabulary") -> ListIds:
        """The position of each wanted term, or -1 if it is absent."""
        list_ids = np.empty(wanted.size, np.int64)
        find_integers(self.terms, wanted.terms, list_ids)
        return list_ids

    def take(self, list_ids: ListIds) -> "IntegerVocabulary":
        """The terms at some positions."""
        return IntegerVocabulary(as_read_only(self.terms[list_ids]))

    @staticmethod
    def union(vocabularies: Sequence["IntegerVocabulary"]) -> tuple["IntegerVocabulary", ListIds]:
        """The sorted, distinct terms of several vocabularies, and the new position of each term that was given."""
        terms, list_ids = np.unique(np.concatenate([each.terms for each in vocabularies]), return_inverse=True)
        return IntegerVocabulary(as_read_only(terms)), list_ids


class WordVocabulary(NamedTuple):
    """The terms of texts, as UTF-8, whose bytes sort as code points do. It has the methods of `IntegerVocabulary`."""

    offsets: NDArray[np.int64]  # [words + 1]: word i has the bytes from offsets[i] up to offsets[i + 1]
    utf8: NDArray[np.uint8]

    @classmethod
    def from_strings(cls, words: Collection[str]) -> "WordVocabulary":
        """Encode words, in the order given."""
        text = "".join(words)
        utf8 = _encode(text)
        sizes = map(len, words if len(utf8) == len(text) else map(_encode, words))
        offsets = np.array([0, *itertools.accumulate(sizes)], np.int64)
        offsets.setflags(write=False)
        return cls(offsets, np.frombuffer(utf8, np.uint8))

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    def find(self, wanted: "WordVocabulary") -> ListIds:
        list_ids = np.empty(wanted.size, np.int64)
        find_words(self.offsets, self.utf8, wanted.offsets, wanted.utf8, list_ids)
        return list_ids

    def take(self, list_ids: ListIds) -> "WordVocabulary":
        return _from_arrow(_to_arrow(self).take(list_ids))

    @staticmethod
    def union(vocabularies: Sequence["WordVocabulary"]) -> tuple["WordVocabulary", ListIds]:
        import pyarrow as pa
        import pyarrow.compute as pc

        words = pa.concat_arrays([_to_arrow(each) for each in vocabularies])
        list_ids = pc.rank(words, tiebreaker="dense").to_numpy().astype(np.int64) - 1
        examples = np.empty(list_ids.max(initial=-1) + 1, np.int64)  # one position of each distinct word
        examples[list_ids] = np.arange(len(list_ids))
        return _from_arrow(words.take(examples)), list_ids


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _to_arrow(words: WordVocabulary) -> Any:
    import pyarrow as pa

    return pa.Array.from_buffers(pa.large_binary(), words.size, [None, *map(pa.py_buffer, words)])


def _from_arrow(array: Any) -> WordVocabulary:
    if not len(array):
        return WordVocabulary.from_strings([])
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1)
    return WordVocabulary(as_read_only(offsets), as_read_only(np.frombuffer(array.buffers()[2], np.uint8, offsets[-1])))
