"""The scikit-learn and LangChain adapters beside their peers, on the CPU."""

import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from numpy.typing import NDArray

from benchmarks import corpora
from benchmarks.command import Command
from benchmarks.machines import Host
from benchmarks.report import OURS, Report, Result, Timing
from benchmarks.timing import measure, once_ms
from benchmarks.truth import exact_search

HOST = Host()
NEIGHBOURS, K, CHECKED, DIM = 15, 4, 32, 384


def agreement(found: Any, want: Any) -> float:
    return float(np.mean([set(got) == set(wanted) for got, wanted in zip(found, want, strict=True)]))


def require_right(result: Result) -> None:
    if result.timings[OURS].agreement < 1:
        raise AssertionError("sluicedb gave a wrong answer")


def blobs(rows: int, dim: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Clusters of at most 16 free dimensions, as real data has, which suits trees and graph methods."""
    from sklearn.datasets import make_blobs

    points, labels = make_blobs(rows, min(dim, 16), centers=20, random_state=0)
    mixing = np.linalg.qr(HOST.normal(dim, points.shape[1], 1))[0].T
    return (points @ mixing + 0.05 * HOST.normal(rows, dim, 2)).astype(np.float32), labels


def graph(report: Report, name: str, rows: int, dim: int, approximate: bool) -> None:
    from sklearn import neighbors

    from sluicedb.integrations.sklearn import KNeighborsTransformer

    contenders = {
        OURS: KNeighborsTransformer(n_neighbors=NEIGHBOURS, device="cpu"),
        "scikit-learn": neighbors.KNeighborsTransformer(n_neighbors=NEIGHBOURS, n_jobs=-1),
    }
    if approximate:
        from pynndescent import PyNNDescentTransformer

        contenders["PyNNDescent"] = PyNNDescentTransformer(n_neighbors=NEIGHBOURS, n_jobs=-1, random_state=0)
    samples = blobs(rows, dim)[0]
    want = exact_search(HOST, samples, samples[:CHECKED], NEIGHBOURS + 1, "l2")[1]
    with report.case(name, f"fit_transform, {rows:,} x {dim}") as result:
        for peer, transformer in contenders.items():
            transformer.fit_transform(samples[:5000])
            found, ms = once_ms(HOST, partial(transformer.fit_transform, samples))
            share = agreement(found[:CHECKED].tolil().rows, want)
            if ms < 300:
                result.timings[peer] = measure(HOST, transformer.fit_transform, [samples], 0.5, share)
            else:  # the better of two, in case a larger input had something more to compile
                ms = min(ms, once_ms(HOST, partial(transformer.fit_transform, samples))[1])
                result.timings[peer] = Timing(ms, share)
        require_right(result)


def feeds_umap(report: Report, name: str) -> None:
    """Not a comparison. UMAP takes too long to compile for the tests, so this is where its use is checked."""
    from sklearn.manifold import trustworthiness
    from umap import UMAP

    from sluicedb.integrations.sklearn import KNeighborsTransformer

    samples = blobs(2000, 100)[0]
    with report.case(name, "2,000 x 100") as result, warnings.catch_warnings(action="ignore"):
        distances, indices = KNeighborsTransformer(device="cpu").fit(samples).kneighbors(samples, NEIGHBOURS)
        fed = UMAP(NEIGHBOURS, precomputed_knn=(indices, distances), random_state=0).fit(samples)
        alone = UMAP(NEIGHBOURS, random_state=0).fit(samples)  # which is exact too, for so few samples
        for label, fitted in (("fed", fed), ("alone", alone)):
            result.figures[f"trustworthiness, {label}"] = trustworthiness(samples, fitted.embedding_)
        result.figures["largest difference of an edge's weight"] = difference = abs(fed.graph_ - alone.graph_).max()
        if difference > 1e-3:
            raise AssertionError("UMAP made a different graph from sluicedb's neighbours")


class Prepared(Embeddings):
    """Gives the vector whose number a text starts with, as a list, so that no model is timed."""

    def __init__(self, corpus: corpora.Corpus) -> None:
        self._corpus = corpus

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(self._corpus.rows[[int(text.partition(" ")[0]) for text in texts]].tolist())

    def embed_query(self, text: str) -> list[float]:
        return list(self._corpus.queries[int(text)].tolist())


def stores(report: Report, name: str, rows: int) -> None:
    from langchain_community.vectorstores import FAISS
    from langchain_core.vectorstores.utils import maximal_marginal_relevance

    from sluicedb.integrations.langchain import SluiceVectorStore

    corpus, ids = corpora.gaussian(HOST, rows, DIM, "float32"), list(map(str, range(rows)))
    texts, metadata = [f"{at} {'some words ' * 20}" for at in ids], [{"shelf": at % 10} for at in range(rows)]
    queries, asked = ids[:CHECKED], corpus.queries[:CHECKED]
    best = exact_search(HOST, corpus.rows, asked, 20, "cosine")[1]
    varied = [some[maximal_marginal_relevance(q, corpus.rows[some], k=K)] for q, some in zip(asked, best, strict=True)]
    searches = {
        "similarity_search": ("similarity_search", {}, best[:, :K]),
        "with a filter that a tenth pass": (
            "similarity_search",
            {"filter": {"shelf": 0}},
            10 * exact_search(HOST, corpus.rows[::10], asked, K, "cosine")[1],
        ),
        "max_marginal_relevance_search": ("max_marginal_relevance_search", {}, varied),
    }
    with tempfile.TemporaryDirectory() as folder:

        def faiss_store(count: int) -> Any:
            store = FAISS.from_texts(texts[:count], Prepared(corpus), metadata[:count], ids=ids[:count])
            store.save_local(f"{folder}/faiss")
            return store

        def sluice_store(count: int) -> Any:
            where = {"collection": tempfile.mkdtemp(dir=folder), "device": "cpu"}
            return SluiceVectorStore.from_texts(
                texts[:count], Prepared(corpus), metadata[:count], ids=ids[:count], **where
            )

        built = {}
        with report.case(name, f"from_texts, and saved, {rows:,} documents") as result:
            for peer, make in ((OURS, sluice_store), ("FAISS", faiss_store)):
                make(min(rows, 5000))
                built[peer], ms = once_ms(HOST, partial(make, rows))
                result.timings[peer] = Timing(ms, 1)
        for work, (method, options, want) in searches.items():
            with report.case(name, work) as result:
                for peer, store in built.items():
                    search = partial(getattr(store, method), k=K, **options)
                    share = agreement([[int(found.id) for found in search(query)] for query in queries], want)
                    result.timings[peer] = measure(HOST, search, queries, 0.4, share)
                require_right(result)


def main() -> int:
    command = Command("integrations", __doc__, devices=["cpu"])
    command.add_argument("--approximate", action="store_true", help="time PyNNDescent too, which compiles for a while")
    run = command.start()
    shapes = [(300, 10), (2000, 100), *((30_000, dim) for dim in (3, 8, 12, 50, 384)), (100_000, 100)]
    graph_of = partial(graph, approximate=run.options.approximate)
    cases: dict[str, Callable[[Report, str], None]] = {
        **{f"sklearn/{n}x{dim}d": partial(graph_of, rows=run.scaled(n), dim=dim) for n, dim in shapes},
        **{f"langchain/{n}-docs": partial(stores, rows=run.scaled(n)) for n in (200, 5000, 50_000)},
        "umap": feeds_umap,
    }
    for name in run.select(cases):
        cases[name](run.report, name)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
