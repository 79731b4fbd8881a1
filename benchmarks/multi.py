"""Check, then time, multi-vector search of a real encoder's token vectors, beside torch's products and maxima."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features

import sluicedb
from benchmarks.command import Command, Run
from benchmarks.machines import Array
from benchmarks.report import OURS, Result, Timing
from benchmarks.timing import measure, median_ms, once_ms
from benchmarks.token_vectors import TokenVectors
from sluicedb import reference

CHECKED_QUERIES, BATCHES = 8, 16
MARGIN = 32  # documents beyond k that the reference scores
BLOCK_VECTORS = {"cuda": 2**20, "cpu": 2**18}
SCORES = {"cuda": 2**30, "cpu": 2**23}  # in one product. On a CPU, few enough to stay in the caches


class Case(NamedTuple):
    batch: int
    k: int = 10
    candidates: int = 0  # that each query reranks, if it does not search every document

    def __str__(self) -> str:
        return f"{'rerank' if self.candidates else 'search'}/b{self.batch}{'' if self.k == 10 else f'-k{self.k}'}"


CASES = (Case(1), Case(8), Case(64), Case(1, 100), Case(1, candidates=1000), Case(64, candidates=1000))


class TorchScan:
    """MaxSim as a product, a maximum and a sum.

    Documents are padded with their own last row, so no mask is needed, and a search reads them in blocks of nearly
    equal lengths, so it reads next to no padding.
    """

    def __init__(self, vectors: torch.Tensor, lengths: torch.Tensor) -> None:
        starts, longest, self._device = lengths.cumsum(0) - lengths, int(lengths.max()), vectors.device.type
        slots = starts[:, None] + torch.arange(longest, device=vectors.device).minimum(lengths[:, None] - 1)
        self._padded, order = vectors.index_select(0, slots.flatten()).view(*slots.shape, -1), lengths.argsort()
        groups, self._places = order.split(BLOCK_VECTORS[self._device] * len(lengths) // len(vectors)), order.argsort()
        self._blocks = [self._padded[:, : int(lengths[some[-1]])].index_select(0, some) for some in groups]

    def scores(self, queries: torch.Tensor, queries_first: bool) -> torch.Tensor:
        """[queries, documents], from products in the queries' type."""
        rows, scores = queries.flatten(0, 1), []
        for block in self._blocks:
            for some in block.split(max(1, SCORES[self._device] // (len(rows) * block.shape[1]))):
                if queries_first:
                    best = (rows @ some.flatten(0, 1).T.to(rows.dtype)).view(len(rows), len(some), -1).amax(2).T
                else:
                    best = (some.to(rows.dtype) @ rows.T).amax(1)
                scores.append(best.unflatten(1, queries.shape[:2]).sum(2, dtype=torch.float32))
        return torch.cat(scores).T[:, self._places]

    def rerank(self, queries: torch.Tensor, k: int, candidates: torch.Tensor, queries_first: bool) -> torch.Tensor:
        step, scores = max(1, SCORES[self._device] // (candidates.shape[1] * self._padded[0].numel())), []
        for asked, listed in zip(queries.split(step), candidates.split(step), strict=True):
            vectors = self._padded.index_select(0, listed.flatten()).view(len(asked), -1, asked.shape[2])
            if queries_first:
                best = (asked @ vectors.mT).unflatten(2, (listed.shape[1], -1)).amax(3).mT
            else:
                best = (vectors @ asked.mT).unflatten(1, (listed.shape[1], -1)).amax(2)
            scores.append(best.sum(2, dtype=torch.float32))
        return candidates.gather(1, torch.cat(scores).topk(k).indices)


def peer_dtype(device: str) -> torch.dtype:
    """The type that torch multiplies fastest."""
    has_bfloat16 = any(present and "bf16" in feature for feature, present in get_host_cpu_features().items())
    return torch.float16 if device == "cuda" else torch.bfloat16 if has_bfloat16 else torch.float32


class Contest:
    """The documents, as each contender holds them, and the queries."""

    def __init__(self, run: Run, data: TokenVectors) -> None:
        self._run, device = run, run.machine.device
        vectors, self._lengths, self._queries = (torch.from_numpy(array).to(device) for array in data)
        self._documents = np.split(data.vectors, data.lengths.cumsum()[:-1])
        given = vectors.split(data.lengths.tolist()) if device == "cuda" else self._documents
        self.index, self.build_ms = once_ms(run.machine, partial(sluicedb.MultiVectorIndex.build, given, device=device))
        self._scan = TorchScan(vectors.to(peer_dtype(device)), self._lengths)
        self._rough_scores = self._scan.scores(self._queries[:CHECKED_QUERIES].float(), queries_first=False)

    def _truth(self, query: int, k: int, candidates: torch.Tensor | None) -> tuple[Array, Array]:
        """The reference's best of a shortlist, which comes from float32 products."""
        listed = torch.arange(len(self.index), device=self._lengths.device) if candidates is None else candidates
        short = listed[self._rough_scores[query, listed].topk(k + MARGIN).indices].sort().values.cpu().numpy()
        documents, asked = [self._documents[at] for at in short], [self._queries[query].cpu().numpy()]
        scores, at = reference.best(reference.maxsim_scores(documents, asked, "dot"), k, "dot")
        return scores[0], short[at[0]]

    def compare(self, case: Case, result: Result) -> None:
        machine, seconds, rng = self._run.machine, self._run.options.seconds, np.random.default_rng(0)
        queries, lists = self._queries[: case.batch * BATCHES], None
        if case.candidates:
            drawn = np.stack([rng.choice(len(self.index), case.candidates, replace=False) for _ in queries])
            lists = torch.from_numpy(drawn).to(machine.device)
        batches = [slice(start, start + case.batch) for start in range(0, len(queries), case.batch)]
        truth = [self._truth(at, case.k, None if lists is None else lists[at]) for at in range(CHECKED_QUERIES)]

        def answers(call: Callable[[slice], Array]) -> list[Array]:
            return [row for batch in batches[: -(-CHECKED_QUERIES // case.batch)] for row in call(batch).cpu().numpy()]

        def ours(batch: slice) -> sluicedb.Hits:
            return self.index.search(queries[batch], case.k, only=None if lists is None else lists[batch])

        for at, found in enumerate((answers(lambda batch: ours(batch).scores), answers(lambda batch: ours(batch).ids))):
            if not all(np.array_equal(got, want[at]) for got, want in zip(found, truth, strict=False)):
                raise AssertionError("the hits differ from the float64 reference")
        result.timings[OURS] = measure(machine, ours, batches, seconds)
        narrow = queries.to(peer_dtype(machine.device))

        def theirs(batch: slice, queries_first: bool) -> torch.Tensor:
            if lists is None:
                return self._scan.scores(narrow[batch], queries_first).topk(case.k).indices
            return self._scan.rerank(narrow[batch], case.k, lists[batch], queries_first)

        for name, queries_first in ("torch, documents first", False), ("torch, queries first", True):
            call = partial(theirs, queries_first=queries_first)
            right = np.mean([np.isin(got, ids).mean() for got, (_, ids) in zip(answers(call), truth, strict=False)])
            ms = median_ms(machine, call, batches, seconds)
            peak = machine.peak_bytes(partial(call, batches[0])) / 1e6 if machine.device == "cuda" else None
            result.timings[name] = Timing(ms, float(right), peak, str(narrow.dtype).removeprefix("torch."))
        result.figures["peak MB"] = result.timings[OURS].peak_mb or 0


def main() -> int:
    command = Command("multi", __doc__, seconds=0.3)
    command.add_argument("--tokens", type=Path, default=Path("tokens"), help="the folder from benchmarks.token_vectors")
    run = command.start()
    cases, data = run.select(CASES), TokenVectors.load(run.options.tokens)
    contest = Contest(run, data.first(run.scaled(len(data.lengths))))
    about = f"{len(contest.index):,} documents, {contest.index.vector_count:,} x {contest.index.dim} float16"
    with run.report.case("build", about) as result:
        result.figures["ms"] = contest.build_ms
    for case in cases:
        work = f"{f'{case.candidates:,} of ' * bool(case.candidates)}{about}; batch {case.batch}, k={case.k}"
        with run.report.case(str(case), work) as result:
            contest.compare(case, result)
    return run.finish([f"torch {torch.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
