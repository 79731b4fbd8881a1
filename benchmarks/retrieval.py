"""Sparse search against cuSPARSE or SciPy, and BM25 against bm25s with its Numba backend.

The sparse rows are made up. The texts are the passages of `benchmarks.real_corpus`, and need its dictionaries.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.command import Command, Run
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Result, Timing
from benchmarks.timing import measure, once_ms
from sluicedb import SparseIndex, TextIndex

TERMS = 30_522  # as in BERT's vocabulary, which SPLADE uses
FLATNESS = 25  # a term's frequency falls as 1 / (rank + this)
ROW_DRAWS, QUERY_DRAWS = 125, 41  # repeats count once, which leaves about 120 and 40 terms
SPARSE_ROWS = {"cpu": 200_000, "cuda": 4_000_000}
QUERIES = 1024
CHUNK = 2**18  # rows made at a time
TOLERANCE = 1e-5  # the peers sum in float32

SPARSE = [(1, 10), (64, 10), (256, 10), (1, 1000), (64, 100), (64, 1000)]  # batch and k
TEXT = [(1, 10), (1024, 10), (1, 1000), (1024, 100)]
STYLES = ("all", "stopped", "short")  # every word; without bm25s's English stopwords; that, with three-word queries
CASES = [f"sparse/{batch}x{k}" for batch, k in SPARSE] + [f"index/{source}" for source in ("strings", "tokens")]
CASES += [f"{style}/{batch}x{k}" for style in STYLES for batch, k in TEXT]


def made_up(machine: Machine, count: int, draws: int, seed: int) -> Array:
    """CSR rows whose weights are half-normal whatever the term, so that common terms cannot be skipped."""
    xp, rng, chunks = machine.xp, np.random.default_rng(seed), []
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        weights = abs(machine.normal(size, draws, seed + start))
        if xp is np:
            levels = np.sort(rng.random((size, draws)))
        else:
            generator = xp.Generator(machine.device).manual_seed(int(rng.integers(2**62)))
            levels = xp.rand(size, draws, device=machine.device, generator=generator).sort().values
        terms = xp.asarray(FLATNESS * (1 + TERMS / FLATNESS) ** levels - FLATNESS, dtype=xp.int32).clip(0, TERMS - 1)
        new = weights > 0
        new[:, 1:] &= terms[:, 1:] != terms[:, :-1]
        chunks.append((new.sum(1), terms[new], weights[new]))
    sizes, terms, weights = (xp.concatenate(column) for column in zip(*chunks, strict=True))
    pointers = xp.asarray(xp.concatenate([sizes[:1] * 0, sizes.cumsum(0)]), dtype=xp.int32)
    if xp is np:
        return scipy.sparse.csr_array((weights, terms, pointers), shape=(count, TERMS))
    return xp.sparse_csr_tensor(pointers, terms, weights, (count, TERMS), check_invariants=False)


def sparse_peers(machine: Machine, rows: Array) -> dict[str, Callable[[Array, int], Array]]:
    """Each takes queries in the form that it does best with, and gives the best scores."""
    if machine.xp is np:
        by_term = rows.T.tocsr()
        return {"SciPy": lambda queries, k: np.sort(np.partition((queries @ by_term).toarray(), -k)[:, -k:])[:, ::-1]}

    def product(columns: Array) -> Array:
        return (rows @ columns[:, 0])[None] if columns.shape[1] == 1 else (rows @ columns).T

    return {
        "cuSPARSE + topk": lambda columns, k: product(columns).topk(k).values,
        "the same, transposed first": lambda columns, k: product(columns).contiguous().topk(k).values,
    }


def compare_sparse(
    machine: Machine, index: Any, rows: Array, batch: int, k: int, result: Result, seconds: float
) -> None:
    batches = [made_up(machine, batch, QUERY_DRAWS, 10**9 + turn) for turn in range(min(32, QUERIES // 4 // batch))]
    theirs = batches if machine.xp is np else [queries.to_dense().T.contiguous() for queries in batches]
    scores = machine.to_numpy(index.search(batches[0], k).scores)
    for name, peer in sparse_peers(machine, rows).items():
        require_close(scores, machine.to_numpy(peer(theirs[0], k)), name)
        result.timings[name] = measure(machine, functools.partial(peer, k=k), theirs, seconds)
    result.timings[OURS] = measure(machine, functools.partial(index.search, k=k), batches, seconds)


def require_close(ours: Array, theirs: Array, peer: str) -> None:
    """Ids may differ where scores tie. A peer fills up with rows that score 0."""
    np.testing.assert_allclose(np.where(np.isinf(ours), 0, ours), theirs, TOLERANCE, err_msg=f"{peer} disagrees")


def bm25s_index(tokens: Any) -> Any:
    import bm25s

    peer = bm25s.BM25(k1=1.2, b=0.75, method="lucene", backend="numba", csc_backend="scipy")
    peer.index(tokens, show_progress=False)
    return peer


class Texts:
    """Both sides get the same tokens. The last passages are held out as queries."""

    def __init__(self, run: Run) -> None:
        from benchmarks.real_corpus import passages

        every, self._device = passages(run.options.share), run.machine.device
        self.strings, self._asked = every[: run.scaled(len(every) - QUERIES)], every[-QUERIES:]
        self._built: dict[bool, tuple[TextIndex, Any]] = {}

    def sides(self, style: str) -> tuple[TextIndex, Any, list[list[str]]]:
        from bm25s.stopwords import STOPWORDS_EN

        if (stopped := style != "all") not in self._built:
            index = TextIndex.build(self.strings, stopwords=STOPWORDS_EN if stopped else (), device=self._device)
            self._built[stopped] = index, bm25s_index([index.tokenizer(text) for text in self.strings])
        index, peer = self._built[stopped]
        return index, peer, [index.tokenizer(text)[: 3 if style == "short" else None] for text in self._asked]

    def compare_search(self, machine: Machine, style: str, batch: int, k: int, result: Result, seconds: float) -> None:
        index, peer, queries = self.sides(style)
        batches = [queries[start : start + batch] for start in range(0, QUERIES, batch)]
        for threads in {1, os.cpu_count() or 1} if batch > 1 else {1}:
            name = "bm25s" if threads == 1 else "bm25s, all cores"
            retrieve = functools.partial(peer.retrieve, k=k, n_threads=threads, show_progress=False)
            require_close(index.search(queries[:200], k).scores, retrieve(queries[:200]).scores, name)
            result.timings[name] = measure(machine, retrieve, batches, seconds)
        result.timings[OURS] = measure(machine, functools.partial(index.search, k=k), batches, seconds)

    def compare_indexing(self, machine: Machine, source: str, result: Result) -> None:
        import bm25s

        def theirs(texts: Any) -> Any:
            return bm25s_index(
                texts if source == "tokens" else bm25s.tokenize(texts, stopwords=[], show_progress=False)
            )

        texts = self.strings if source == "strings" else list(map(TextIndex(device="cpu").tokenizer, self.strings))
        for name, build in {OURS: functools.partial(TextIndex.build, device=self._device), "bm25s": theirs}.items():
            build(texts[:1000])  # compiles
            result.timings[name] = Timing(once_ms(machine, functools.partial(build, texts))[1], 1)


def main() -> int:
    command = Command("retrieval", __doc__, seconds=0.3)
    command.add_argument("--share", type=Path, default=Path("/usr/share"), help="where the dictionaries are installed")
    run = command.start()
    cases, machine, seconds = run.select(CASES), run.machine, run.options.seconds
    texts = functools.cache(lambda: Texts(run))

    if any(case.startswith("sparse") for case in cases):
        rows = made_up(machine, run.scaled(SPARSE_ROWS[machine.device]), ROW_DRAWS, 0)
        with run.report.case("sparse/build", f"{rows.shape[0]:,} rows") as result:
            SparseIndex.build(made_up(machine, 1000, ROW_DRAWS, 0), device=machine.device)  # compiles
            index, ms = once_ms(machine, lambda: SparseIndex.build(rows, device=machine.device))
            result.figures = {"seconds": ms / 1000, "terms in a row": index.memory().postings / 8 / len(index)}
    for case in cases:
        kind, _, size = case.partition("/")
        with run.report.case(case, "indexing" if kind == "index" else "queries x k") as result:
            if kind == "index":
                texts().compare_indexing(machine, size, result)
            elif kind == "sparse":
                compare_sparse(machine, index, rows, *map(int, size.split("x")), result, seconds)
            else:
                texts().compare_search(machine, kind, *map(int, size.split("x")), result, seconds)
    return run.finish(f"{name} {sys.modules[name].__version__}" for name in ("scipy", "bm25s") if name in sys.modules)


if __name__ == "__main__":
    sys.exit(main())
