"""The approximate indexes, and the search for the least effort that reaches a recall."""

import importlib.metadata
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import sluicedb
from benchmarks.dense.peers import import_faiss
from benchmarks.embeddings.cases import K
from benchmarks.embeddings.scans import Cuvs
from benchmarks.machines import Array
from sluicedb.core.cgroups import usable_cores

RECALL = 0.99  # at which they are timed beside an exact search
PRECISION = 1.04  # bisection stops once the efforts that fail and succeed are this close
FEWEST_RESCORED = 100

Search = Callable[[Array], Array]


class Approximate(Protocol):
    """An index with one setting, its effort, that trades time for recall."""

    metric: str
    library: str
    setting: str  # the library's name for the effort
    efforts: tuple[int, int, int]  # the least, the first to try and the most
    recall_varies_with_batch: bool

    def prepare(self, queries: Array) -> Array:
        """Convert float32 queries to the type it wants. Not timed."""

    def searches(self, effort: int, batch: int) -> dict[str, Search]:
        """Each way to use its threads that may be the fastest for such a batch, by name."""


def least_effort(
    recall_at: Callable[[int], float], least: int, first: int, most: int, wanted: float = RECALL
) -> tuple[int, float]:
    """The least effort that reaches a recall, by doubling and then bisection, and its recall. `most` if none does."""
    failing, effort = least - 1, min(first, most)
    while (recall := recall_at(effort)) < wanted:
        if effort == most:
            return effort, recall
        failing, effort = effort, min(2 * effort, most)
    while effort > max(failing + 1, failing * PRECISION):
        middle = (failing + effort) // 2
        if (found := recall_at(middle)) >= wanted:
            effort, recall = middle, found
        else:
            failing = middle
    return effort, recall


class Partitioned:
    """sluicedb's own approximate search. It is tuned as the others are, so that all are timed at equal recall."""

    library, setting, efforts = "", "", (10, 160, 20_000)
    recall_varies_with_batch = False

    def __init__(self, index: sluicedb.Index) -> None:
        self.index, self.metric = index, index.metric
        index.partition()

    @staticmethod
    def asked(effort: int) -> float:
        return effort / (effort + 10)

    def prepare(self, queries: Array) -> Array:
        return queries

    def searches(self, effort: int, batch: int) -> dict[str, Search]:
        recall = self.asked(effort)
        return {f"asked for {recall:.3f}": lambda queries: self.index.search(queries, K, recall=recall).ids}


class Cagra(Cuvs):
    """cuVS's graph index, with its default degrees."""

    metric, setting, efforts = "l2", "itopk_size", (16, 128, 1024)
    recall_varies_with_batch = True  # small batches take another kernel

    def __init__(self, rows: Array) -> None:
        super().__init__(rows)
        from cuvs.neighbors import cagra

        self.module = cagra
        parameters = cagra.IndexParams(metric="sqeuclidean", build_algo="nn_descent")
        self.index = cagra.build(parameters, self.rows, resources=self.resources)
        self.resources.sync()

    def searches(self, effort: int, batch: int) -> dict[str, Search]:
        return {"": partial(self._search, self.module.SearchParams(itopk_size=effort))}

    def _search(self, parameters: Any, queries: Array) -> Array:
        _, ids = self.module.search(parameters, self.index, queries, K, resources=self.resources)
        self.resources.sync()
        return ids


def nn_descent_graph(rows: Array) -> Array:
    """Each row's K nearest others by cuVS's NN-descent, which keeps 32 for each while it works."""
    from cuvs.neighbors import nn_descent

    cuvs = Cuvs(rows)
    parameters = nn_descent.IndexParams(graph_degree=K, intermediate_graph_degree=32, return_distances=False)
    return nn_descent.build(parameters, cuvs.rows, resources=cuvs.resources).graph


class OnHost:
    """What the CPU's indexes share."""

    recall_varies_with_batch = False

    def prepare(self, queries: Array) -> Array:
        return queries


class Scann(OnHost):
    """Lists with each row in two of them (SOAR), 4-bit anisotropic codes, and rescoring."""

    metric, setting = "dot", "leaves_to_search"

    def __init__(self, rows: Array) -> None:
        from scann.scann_ops.py import scann_ops_pybind

        self.library = f"ScaNN {importlib.metadata.version('scann')}"
        leaves, self.cores = _lists(rows, 2000), usable_cores()
        self.efforts = (1, 128, leaves)
        builder = scann_ops_pybind.builder(rows, K, "dot_product").set_n_training_threads(self.cores)
        builder.tree(leaves, min(50, leaves), training_sample_size=250_000, soar_lambda=1.5, overretrieve_factor=2.0)
        self.index = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(FEWEST_RESCORED).build()
        self.index.set_num_threads(self.cores)

    def searches(self, effort: int, batch: int) -> dict[str, Search]:
        options = {"leaves_to_search": effort, "pre_reorder_num_neighbors": _rescored(effort)}
        if batch == 1:
            return {"one thread": lambda queries: self.index.search(queries[0], **options)[0][None]}

        def search(size: int, queries: Array) -> Array:
            return self.index.search_batched_parallel(queries, batch_size=size, **options)[0]

        share = min(256, -(-batch // self.cores))
        return {f"{size} queries a task": partial(search, size) for size in (share, -(-share // 4))}


class Faiss(OnHost):
    """What Faiss's indexes share."""

    metric = "l2"

    def __init__(self, rows: Array, description: str) -> None:
        self.faiss = import_faiss()
        self.library = f"Faiss {self.faiss.__version__}"
        self.index = self.faiss.index_factory(rows.shape[1], description)

    def _search(self, queries: Array) -> Array:
        return self.index.search(queries, K)[1]


class FaissHnsw(Faiss):
    """A graph with 32 links a row, over float32 rows. A query takes one thread."""

    setting, efforts = "efSearch", (K, 128, 4096)

    def __init__(self, rows: Array) -> None:
        super().__init__(rows, "HNSW32")
        self.index.hnsw.efConstruction = 100
        self.index.add(rows)

    def searches(self, effort: int, batch: int) -> dict[str, Search]:
        self.index.hnsw.efSearch = effort
        return {"": self._search}


class FaissFastScan(Faiss):
    """Inverted lists of 4-bit codes, one for every two components, and rescoring in float32."""

    setting = "nprobe"
    BY_QUERY, BY_LIST = 0, 15  # values of `implem`: the default, and the one that shares a query among the threads

    def __init__(self, rows: Array) -> None:
        lists = _lists(rows, 1024)
        super().__init__(rows, f"IVF{lists},PQ{rows.shape[1] // 2}x4fs,RFlat")
        self.efforts = (1, 256, lists)
        self.index.train(rows[: 100 * lists])
        self.index.add(rows)
        self.lists = self.faiss.downcast_index(self.index.base_index)

    def searches(self, effort: int, batch: int) -> dict[str, Search]:
        self.lists.nprobe, self.index.k_factor = effort, _rescored(effort) / K

        def search(implementation: int, queries: Array) -> Array:
            self.lists.implem = implementation
            return self._search(queries)

        ways = {"threads share the queries": self.BY_QUERY, "threads share the lists": self.BY_LIST}
        return {name: partial(search, way) for name, way in ways.items() if batch <= 64 or way == self.BY_QUERY}


def _rescored(probes: int) -> int:
    """Rows to rescore. More than a hundred cost time and seldom raise the recall, unless very many lists are probed."""
    return max(FEWEST_RESCORED, probes // 4)


def _lists(rows: Array, usual: int) -> int:
    return min(len(rows) // 64, usual if len(rows) <= 1_000_000 else 4096)


APPROXIMATE: dict[str, dict[str, Callable[[Array], Approximate]]] = {
    "cuda": {"cagra": Cagra},
    "cpu": {"fastscan": FaissFastScan, "scann": Scann, "hnsw": FaissHnsw},  # the quickest to build first
}
