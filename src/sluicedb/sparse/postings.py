"""Build, merge and validate the inverted index of a range of rows.

Postings never change once they are built, and hold nothing that depends on other rows, such as BM25's statistics. So
they can be searched beside any others, and be stored and mapped as they are.
"""

import array
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.postings import PostingLists
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError
from sluicedb.host import postings as kernels
from sluicedb.host import threads
from sluicedb.host.buffers import as_read_only
from sluicedb.sparse.tokens import TextsLike, Tokenizer, token_lists
from sluicedb.sparse.vectors import SparseRows
from sluicedb.sparse.vocabulary import IntegerVocabulary, Vocabulary, WordVocabulary

Mask = NDArray[np.bool_]

# The stored name and dtype of each array, in stored order: a vocabulary's fields, and then those of `PostingLists`.
LIST_ARRAYS = {"starts": "i8", "rows": "i4", "values": "f4", "peaks": "f4", "lengths": "i4"}
VECTOR_ARRAYS = {"numbers": "i8", **LIST_ARRAYS}
TEXT_ARRAYS = {"offsets": "i8", "letters": "u1", **LIST_ARRAYS}
NO_LENGTHS, NO_WEIGHTS = as_read_only(np.empty(0, np.int32)), as_read_only(np.empty(0, np.float32))
SORT_NS = 3  # the time that one pass of the counting sort takes for each entry


class Postings:
    """A sorted vocabulary and a posting list for each of its terms, on the host."""

    def __init__(self, vocabulary: Vocabulary, lists: PostingLists) -> None:
        self.vocabulary, self.lists, self.row_count = vocabulary, lists, lists.row_count
        self._prepared: dict[Backend, Any] = {}

    @classmethod
    def from_vectors(cls, vectors: SparseRows) -> Self:
        """Invert sparse vectors that `read_vectors` has checked."""
        width = int(vectors.terms.max(initial=0)) + 1
        if width <= len(vectors.terms):  # small terms can be their own list ids, which saves a sort
            terms, list_ids = np.arange(width), vectors.terms
        else:
            terms, list_ids = np.unique(vectors.terms, return_inverse=True)
        vocabulary = IntegerVocabulary(as_read_only(terms, np.int64))
        return cls._invert(vocabulary, vectors.pointers, list_ids, vectors.weights, NO_LENGTHS)

    @classmethod
    def from_texts(cls, texts: TextsLike, tokenizer: Tokenizer, name: str = "texts", optional: bool = False) -> Self:
        """Tokenize and invert texts. If `optional`, None is a row with no text, which BM25's statistics leave out."""
        seen: dict[str, int] = defaultdict(itertools.count().__next__)  # numbers words in order of first appearance
        numbers, sizes, number_of = array.array("i"), array.array("i"), seen.__getitem__
        for tokens in token_lists(texts, tokenizer, name, optional):
            sizes.append(-1 if tokens is None else len(tokens))
            numbers.fromlist(list(map(number_of, tokens or ())))
        words, list_ids = WordVocabulary.union([WordVocabulary.from_strings(seen)])
        lengths, pointers = np.array(sizes, np.int32), np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(np.maximum(lengths, 0), out=pointers[1:])
        return cls._invert(words, pointers, list_ids.astype(np.int32)[np.asarray(numbers)], NO_WEIGHTS, lengths)

    @classmethod
    def merge(cls, sources: Sequence[tuple["Postings", Mask | None]], renumber: bool = True) -> Self:
        """Lay the rows of several postings end to end. Each comes with a mask of the rows to keep, or None for all.

        With `renumber`, the rows that are kept close up. Without it, the others stay as empty rows.
        """
        inputs = [(each, np.ones(each.row_count, bool) if keep is None else keep) for each, keep in sources]
        vocabularies = [each.vocabulary for each, _ in inputs]
        vocabulary, list_ids = vocabularies[0].union(vocabularies)
        new_ids = np.split(list_ids, np.cumsum([each.size for each in vocabularies[:-1]], dtype=np.int64))
        sizes = np.zeros(vocabulary.size, np.int64)
        for (postings, keep), ids in zip(inputs, new_ids, strict=True):
            sizes[ids] += postings._count_kept(keep)
        ends, (rows, values), count, lengths = sizes.cumsum() - sizes, _allocate(int(sizes.sum())), 0, [NO_LENGTHS]
        for (postings, keep), ids in zip(inputs, new_ids, strict=True):
            new_rows = np.where(keep, keep.cumsum() + (count - 1) if renumber else np.arange(len(keep)) + count, -1)
            count += int(np.count_nonzero(keep)) if renumber else len(keep)
            kernels.append_lists(postings.lists, new_rows.astype(np.int32), ids, ends, rows, values)
            if len(own := postings.lists.lengths):
                lengths.append(own[keep] if renumber else np.where(keep, own, -1))
        return cls._assemble(vocabulary, sizes, count, rows, values, np.concatenate(lengths))

    @classmethod
    def from_arrays(cls, row_count: int, arrays: Mapping[str, Array]) -> Self:
        """Wrap what `arrays` returned, or the same bytes. Nothing is copied, and nothing is checked: see `fault`."""
        kind, dtypes = (IntegerVocabulary, VECTOR_ARRAYS) if "numbers" in arrays else (WordVocabulary, TEXT_ARRAYS)
        typed = (as_read_only(arrays[name].reshape(-1).view(dtype)) for name, dtype in dtypes.items())
        *terms, starts, rows, values, extremes, lengths = typed
        return cls(kind(*terms), PostingLists(row_count, starts, rows, values, extremes.reshape(-1, 2), lengths))

    def arrays(self) -> dict[str, Array]:
        """The arrays to store, by their stored names."""
        names = TEXT_ARRAYS if isinstance(self.vocabulary, WordVocabulary) else VECTOR_ARRAYS
        return dict(zip(names, (*self.vocabulary, *self.lists[1:]), strict=True))

    def fault(self) -> str:
        """Say why the kernels could not rely on arrays that came from a file. Returns "" if they can."""
        (count, starts, rows, values, extremes, lengths), vocabulary = self.lists, self.vocabulary
        text, terms = isinstance(vocabulary, WordVocabulary), vocabulary.size
        sizes = (len(starts), len(extremes), len(values), len(lengths))
        if terms < 0 or sizes != (terms + 1, terms, len(rows), count * text):
            return "its arrays do not match in size"
        if not _ascends(starts, len(rows), 1) or (text and not _ascends(vocabulary.offsets, len(vocabulary.utf8), 0)):
            return "its offsets are out of order"
        if not np.array_equal(vocabulary.union([vocabulary])[1], np.arange(terms)):
            return "its terms are out of order"
        actual = np.empty_like(extremes)
        if not kernels.find_extremes(count, starts, rows, values, lengths, actual):
            return "a list's rows are out of order"
        if not (np.isfinite(values).all() and values.all() and np.array_equal(actual, extremes)):
            return "a list's weights are not valid"
        return "a text's length is not valid" if text and (actual <= 0).any() else ""

    def lists_on(self, backend: Backend) -> Any:
        """The lists as a backend's kernels take them. They are prepared, and copied to a GPU, on first use."""
        if backend not in self._prepared:
            self._prepared[backend] = backends.kernels(backend, "postings").prepare(self.lists)
        return self._prepared[backend]

    def _count_kept(self, keep: Mask) -> NDArray[np.int64]:
        """How many postings of each list belong to the rows that a mask keeps."""
        lists, terms, dropped = self.lists, self.vocabulary.size, np.flatnonzero(~keep)
        sizes, cache, keep = np.zeros(terms, np.int64), np.zeros(terms, np.uint32), as_read_only(keep)
        kernels.add_live_list_sizes(lists.starts, lists.rows, keep, dropped, cache, np.arange(terms), sizes)
        return sizes

    @classmethod
    def _invert(cls, vocabulary: Vocabulary, pointers: Array, list_ids: Array, weights: Array, lengths: Array) -> Self:
        """Turn rows in CSR form into lists by a counting sort. Each thread counts a chunk of rows on its own."""
        count, terms, nanoseconds = len(pointers) - 1, vocabulary.size, SORT_NS * len(list_ids)
        if count > checks.MAX_ROWS:
            raise InputError(f"got {count:,} rows; the limit is {checks.MAX_ROWS:,}")
        chunks = max(1, min(threads.CORES, len(list_ids) // (16 * terms + 2**16)))
        edges = pointers.searchsorted(np.arange(chunks + 1) * len(list_ids) // chunks)
        source = edges, as_read_only(pointers, np.int64), as_read_only(list_ids, np.int32)
        counts, seen = np.zeros((chunks, terms), np.int64), np.full((chunks, terms), -1, np.int32)
        threads.run_parallel(kernels.count_postings, (*source, counts, seen), nanoseconds, chunks)
        sizes, weights = counts.sum(0), as_read_only(weights, np.float32)
        ends, (rows, values) = sizes.cumsum() - sizes + counts.cumsum(0) - counts, _allocate(int(sizes.sum()))
        seen.fill(-1)
        threads.run_parallel(kernels.fill_postings, (*source, weights, ends, seen, rows, values), nanoseconds, chunks)
        return cls._assemble(vocabulary, sizes, count, rows, values, lengths)

    @classmethod
    def _assemble(cls, terms: Vocabulary, sizes: Array, count: int, rows: Array, values: Array, lengths: Array) -> Self:
        """Finish filled lists of the given sizes: drop the terms whose lists are empty, and find the extremes."""
        if not sizes.all():
            terms, sizes = terms.take(np.flatnonzero(sizes)), sizes[sizes > 0]
        starts, extremes = as_read_only(np.concatenate([[0], sizes.cumsum()])), np.empty((len(sizes), 2), np.float32)
        rows, values, lengths = as_read_only(rows), as_read_only(values), as_read_only(lengths, np.int32)
        kernels.find_extremes(count, starts, rows, values, lengths, extremes)
        return cls(terms, PostingLists(count, starts, rows, values, as_read_only(extremes), lengths))


def _allocate(postings: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Uninitialised rows and values, if there is memory for them."""
    memory.require(8 * postings)
    return np.empty(postings, np.int32), np.empty(postings, np.float32)


def _ascends(offsets: NDArray[np.int64], last: int, min_step: int) -> bool:
    """Whether offsets run from 0 to `last`, in steps of at least `min_step`."""
    return bool(offsets[0] == offsets.min() == 0 and offsets[-1] == last and (np.diff(offsets) >= min_step).all())
