"""An inverted index of a run of rows. It never changes, and holds nothing that depends on other rows."""

import array
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.postings import Lists
from sluicedb.core import checks, memory
from sluicedb.core.errors import InputError
from sluicedb.host import postings as build
from sluicedb.host import threads
from sluicedb.host.buffers import as_read_only
from sluicedb.sparse.texts import token_lists
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.sparse.vectors import SparseRows
from sluicedb.sparse.vocabulary import Numbers, Vocabulary, Words

Mask = NDArray[np.bool_]

DTYPES = {"starts": "i8", "rows": "i4", "values": "f4", "peaks": "f4", "lengths": "i4"}
DTYPES |= {"numbers": "i8", "offsets": "i8", "letters": "u1"}
NO_LENGTHS, NO_WEIGHTS = as_read_only(np.empty(0, np.int32)), as_read_only(np.empty(0, np.float32))
ENTRY_NS = 3


class Postings:
    """Sorted terms, and a list for each, on the host. It keeps a copy of the lists on each GPU that searches it."""

    def __init__(self, vocabulary: Vocabulary, lists: Lists) -> None:
        self.vocabulary, self.lists, self.count = vocabulary, lists, lists.row_count
        self._held: dict[Backend, Any] = {}

    @classmethod
    def from_vectors(cls, bags: SparseRows) -> Self:
        width = int(bags.terms.max(initial=0)) + 1
        if width <= len(bags.terms):
            numbers, codes = np.arange(width), bags.terms
        else:
            numbers, codes = np.unique(bags.terms, return_inverse=True)
        return cls._inverted(Numbers(as_read_only(numbers, np.int64)), bags.pointers, codes, bags.weights, NO_LENGTHS)

    @classmethod
    def from_texts(cls, texts: Any, tokenizer: Tokenizer, name: str = "texts", optional: bool = False) -> Self:
        """If `optional`, None is a row with no text, which BM25's statistics do not count."""
        known: dict[str, int] = defaultdict(itertools.count().__next__)
        codes, sizes, code_of = array.array("i"), array.array("i"), known.__getitem__
        for tokens in token_lists(texts, tokenizer, name, optional):
            if tokens is None:
                sizes.append(-1)
            else:
                sizes.append(len(tokens))
                codes.fromlist(list(map(code_of, tokens)))
        words, places = Words.united([Words.of(known)])
        lengths, pointers = np.array(sizes, np.int32), np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(np.maximum(lengths, 0), out=pointers[1:])
        return cls._inverted(words, pointers, places.astype(np.int32)[np.asarray(codes)], NO_WEIGHTS, lengths)

    @classmethod
    def merge(cls, pieces: Sequence[tuple["Postings", Mask | None]], renumber: bool = True) -> Self:
        """One or more runs laid end to end, with only the rows that their masks keep.

        Unless `renumber` is set, the other rows stay as empty ones.
        """
        vocabulary, places = pieces[0][0].vocabulary.united([postings.vocabulary for postings, _ in pieces])
        codes = np.split(places, list(itertools.accumulate(postings.vocabulary.size for postings, _ in pieces)))
        sizes = np.zeros(vocabulary.size, np.int64)
        for (postings, keep), mine in zip(pieces, codes, strict=False):
            live, terms, lists = np.zeros(len(mine), np.int64), np.arange(len(mine)), postings.lists
            if keep is None:
                build.add_sizes(lists.starts, terms, live)
            else:
                deleted, cache = np.flatnonzero(~keep), np.zeros(len(mine), np.uint32)
                build.add_live_sizes(lists.starts, lists.rows, as_read_only(keep), deleted, cache, terms, live)
            sizes[mine] += live
        ends, new, count, lengths = sizes.cumsum() - sizes, _room(int(sizes.sum())), 0, []
        for (postings, keep), mine in zip(pieces, codes, strict=False):
            lists, keep = postings.lists, np.ones(postings.count, bool) if keep is None else keep
            numbers = np.where(keep, keep.cumsum() + (count - 1) if renumber else np.arange(len(keep)) + count, -1)
            count += int(np.count_nonzero(keep)) if renumber else len(keep)
            build.carry(lists.starts, lists.rows, lists.values, numbers.astype(np.int32), mine, ends, new)
            if len(lists.lengths):
                lengths.append(lists.lengths[keep] if renumber else np.where(keep, lists.lengths, -1))
        return cls._finished(vocabulary, sizes, count, *new, np.concatenate([NO_LENGTHS, *lengths]))

    @classmethod
    def from_arrays(cls, count: int, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """From what `arrays` gave, or from the same bytes. Nothing is copied, and nothing is checked: see `fault`."""
        typed = {name: as_read_only(arrays[name].reshape(-1).view(DTYPES[name])) for name in DTYPES if name in arrays}
        typed["peaks"] = typed["peaks"].reshape(-1, 2)
        kind: Any = Numbers if "numbers" in typed else Words
        return cls(kind(*(typed[name] for name in kind._fields)), Lists(count, *(typed[n] for n in Lists._fields[1:])))

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {**self.vocabulary._asdict(), **dict(zip(Lists._fields[1:], self.lists[1:], strict=True))}

    def fault(self) -> str:
        """Why the kernels could not rely on these arrays, or ""."""
        (count, starts, rows, values, peaks, lengths), vocabulary = self.lists, self.vocabulary
        text, terms = isinstance(vocabulary, Words), vocabulary.size
        sizes = (len(starts), len(peaks), len(values), len(lengths))
        if terms < 0 or sizes != (terms + 1, terms, len(rows), count * text):
            return "its arrays do not match in size"
        if not _rises(starts, len(rows), 1) or (text and not _rises(vocabulary.offsets, len(vocabulary.letters), 0)):
            return "its offsets are out of order"
        if not np.array_equal(vocabulary.united([vocabulary])[1], np.arange(terms)):
            return "its terms are out of order"
        found = np.empty_like(peaks)
        if not build.find_peaks(count, starts, rows, values, lengths, found):
            return "a list's rows are out of order"
        if not (np.isfinite(values).all() and values.all() and np.array_equal(found, peaks)):
            return "a list's weights are not valid"
        return "a text's length is not valid" if text and (found <= 0).any() else ""

    def on(self, backend: Backend) -> Any:
        if backend not in self._held:
            self._held[backend] = backends.kernels(backend, "postings").hold(self.lists)
        return self._held[backend]

    @classmethod
    def _inverted(
        cls, vocabulary: Vocabulary, pointers: NDArray[Any], codes: NDArray[Any], weights: NDArray[Any], lengths: Any
    ) -> Self:
        """A counting sort of the entries by code. Each thread takes a run of rows, and has its own counts."""
        count, terms = len(pointers) - 1, vocabulary.size
        if count > checks.MAX_ROWS:
            raise InputError(f"got {count:,} rows; the limit is {checks.MAX_ROWS:,}")
        pointers, codes, weights = (
            as_read_only(pointers, np.int64),
            as_read_only(codes, np.int32),
            as_read_only(weights, np.float32),
        )
        runs = max(1, min(threads.CORES, len(codes) // (16 * terms + 2**16)))
        cuts = pointers.searchsorted(np.arange(runs + 1) * len(codes) // runs)
        counts, latest = np.zeros((runs, terms), np.int64), np.full((runs, terms), -1, np.int32)
        time = ENTRY_NS * len(codes)
        threads.run_parallel(lambda cursor: build.tally(cursor, cuts, pointers, codes, counts, latest), time, runs)
        sizes = counts.sum(0)
        ends, new = sizes.cumsum() - sizes + counts.cumsum(0) - counts, _room(int(sizes.sum()))
        latest.fill(-1)
        threads.run_parallel(
            lambda cursor: build.deal(cursor, cuts, pointers, codes, weights, ends, latest, *new), time, runs
        )
        return cls._finished(vocabulary, sizes, count, *new, lengths)

    @classmethod
    def _finished(cls, vocabulary: Vocabulary, sizes: Any, count: int, rows: Any, values: Any, lengths: Any) -> Self:
        """Without the terms whose lists are empty."""
        if not sizes.all():
            vocabulary, sizes = vocabulary.take(np.flatnonzero(sizes)), sizes[sizes > 0]
        starts, peaks = as_read_only(np.concatenate([[0], sizes.cumsum()])), np.empty((len(sizes), 2), np.float32)
        rows, values, lengths = as_read_only(rows), as_read_only(values), as_read_only(lengths, np.int32)
        build.find_peaks(count, starts, rows, values, lengths, peaks)
        return cls(vocabulary, Lists(count, starts, rows, values, as_read_only(peaks), lengths))


def _room(size: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    memory.require(8 * size)
    return np.empty(size, np.int32), np.empty(size, np.float32)


def _rises(offsets: NDArray[np.int64], last: int, least: int) -> bool:
    return bool(offsets[0] == offsets.min() == 0 and offsets[-1] == last and (np.diff(offsets) >= least).all())
