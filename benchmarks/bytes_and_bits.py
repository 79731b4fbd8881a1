"""Check, then time, searches of embeddings that are quantised to int8, uint8 and bits.

On the CPU the peers are Faiss's flat scalar and binary indexes. On a GPU the peer is a float16 product in torch.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import sluicedb
from benchmarks.command import Command, Run
from benchmarks.dense.peers import TorchScan, import_faiss
from benchmarks.embeddings.cases import HELD_OUT, open_rows
from benchmarks.machines import Array, Host, Machine
from benchmarks.report import OURS, Result, Timing
from benchmarks.timing import median_ms
from benchmarks.truth import exact_search
from sluicedb import reference
from sluicedb.core.sizes import slices

K, CHECKED, MADE_UP_ROWS, MADE_UP_DIM, CHUNK = 10, 8, 500_000, 384, 2**12
KINDS = {"int8": ("dot", "int8"), "uint8": ("l2", "uint8"), "bits": ("hamming", "uint8")}
BATCHES = {"cpu": (1, 16, 256), "cuda": (1, 64, 4096)}


class Contender(NamedTuple):
    prepare: Callable[[NDArray[Any]], Array]  # converts quantised queries to the type it wants, untimed
    search: Callable[[Array], Array]  # gives ids


def quantise(values: NDArray[Any], kind: str) -> NDArray[Any]:
    """Bits are the signs. Bytes have one scale, at which one component in 10,000 is clipped."""
    scale = np.float32(127 / np.quantile(np.abs(values[:HELD_OUT], dtype=np.float32), 0.9999))

    def convert(rows: slice) -> NDArray[Any]:
        part = values[rows].astype(np.float32)
        if kind == "bits":
            return np.packbits(part > 0, axis=1)
        return ((part * scale).round().clip(-127, 127) + 128 * (kind == "uint8")).astype(kind)

    with ThreadPoolExecutor() as pool:
        return np.concatenate(list(pool.map(convert, slices(len(values), CHUNK))))


def faiss_scan(rows: NDArray[Any], kind: str, direct: bool = True) -> Contender:
    """The `direct` types hold the same bytes. SQ8 quantises them again, in each component's own range."""
    faiss = import_faiss()
    if kind == "bits":
        index = faiss.IndexBinaryFlat(8 * rows.shape[1])
        index.add(rows)
        return Contender(np.asarray, lambda queries: index.search(queries, K)[1])
    signed = kind == "int8"
    metric = faiss.METRIC_INNER_PRODUCT if signed else faiss.METRIC_L2
    index = faiss.index_factory(rows.shape[1], "SQ8_direct" + "_signed" * signed if direct else "SQ8", metric)
    index.train(rows[:HELD_OUT].astype(np.float32))
    for part in slices(len(rows), 16 * CHUNK):
        index.add(rows[part].astype(np.float32))
    return Contender(partial(np.asarray, dtype=np.float32), lambda queries: index.search(queries, K)[1])


def torch_scan(machine: Machine, rows: NDArray[Any], kind: str) -> Contender:
    """Bits become 1 and -1. Under l2, rows are ranked by their products alone, which is quicker and nearly right."""
    xp = machine.xp

    def halves(codes: NDArray[Any]) -> Array:
        if kind == "bits":
            return xp.asarray(np.unpackbits(codes, axis=1), device=machine.device).half().mul_(2).sub_(1)
        return xp.asarray(codes, device=machine.device).half().sub_(128 * (kind == "uint8")).div_(128)

    return Contender(halves, partial(TorchScan(halves(rows)).search, k=K))


class Comparison:
    """The rows in one kind of code, with each contender's index of them."""

    def __init__(self, run: Run, values: NDArray[Any], kind: str) -> None:
        machine, (self.metric, dtype), codes = run.machine, KINDS[kind], quantise(values, kind)
        self.machine, self.seconds = machine, run.options.seconds
        self.queries, self.rows = codes[:HELD_OUT], codes[HELD_OUT:]
        place = partial(machine.xp.asarray, device=machine.device)
        self.index = index = sluicedb.Index.build(self.rows, self.metric, dtype, machine.device)
        self.ours = Contender(place, lambda queries: index.search(queries, K).ids)
        peers: dict[str, Callable[[], Contender]] = {"faiss": partial(faiss_scan, self.rows, kind)}
        if machine.device != "cpu":
            peers = {"torch": partial(torch_scan, machine, self.rows, kind)}
        elif kind != "bits":
            peers["faiss SQ8"] = partial(faiss_scan, self.rows, kind, direct=False)
        self.peers = {name: cache(make) for name, make in peers.items()}
        if kind == "bits":
            self.truth = reference.search(self.rows, self.queries[:CHECKED], K, self.metric)
        else:
            self.truth = exact_search(machine, place(self.rows), place(self.queries[:CHECKED]), K, self.metric)

    def agreement(self, contender: Contender, batch: int) -> float:
        """The share of the first queries whose hits have the true scores, so that a tie counts."""
        found = self.machine.to_numpy(contender.search(contender.prepare(self.queries[:batch])))
        return float(np.mean([
            np.array_equal(reference.search(self.rows[ids], query[None], K, self.metric)[0][0], want)
            for ids, query, want in zip(found, self.queries, self.truth[0], strict=False)
        ]))  # fmt: skip

    def time(self, contender: Contender, batch: int) -> Timing:
        batches = [contender.prepare(self.queries[at : at + batch]) for at in range(0, HELD_OUT - batch, batch)[:32]]
        agreement = self.agreement(contender, batch)
        return Timing(median_ms(self.machine, contender.search, batches, self.seconds), agreement)

    def compare(self, batch: int, result: Result) -> None:
        for got, want in zip(self.index.search(self.queries[:batch], K), self.truth, strict=True):
            if not np.array_equal(got[:CHECKED], want[:batch]):
                raise AssertionError("the hits differ from the float64 reference")
        result.timings[OURS] = self.time(self.ours, batch)
        for name, peer in self.peers.items():
            with result.skipping(name):
                result.timings[name] = self.time(peer(), batch)


def main() -> int:
    command = Command("bytes_and_bits", __doc__, seconds=0.3)
    command.add_argument("--real", type=Path, help="a file of unit-length rows, in place of made-up ones")
    run = command.start()
    chosen = run.select(f"{kind}/b{batch}" for kind in KINDS for batch in BATCHES[run.machine.device])
    if run.options.real:
        values = open_rows(run.options.real)
        values = values[: HELD_OUT + run.scaled(len(values) - HELD_OUT)]
    else:
        values = Host().normal(HELD_OUT + run.scaled(MADE_UP_ROWS), MADE_UP_DIM, 0)
    for kind in dict.fromkeys(name.partition("/")[0] for name in chosen):
        comparison = Comparison(run, values, kind)
        rows = f"{len(comparison.rows):,} x {values.shape[1]} {kind}, {comparison.metric}"
        for batch in BATCHES[run.machine.device]:
            if (name := f"{kind}/b{batch}") in chosen:
                with run.report.case(name, f"{rows}; batch {batch:,}, k={K}") as result:
                    comparison.compare(batch, result)
    faiss = sys.modules.get("faiss")
    return run.finish([f"Faiss {faiss.__version__}"] if faiss else [])


if __name__ == "__main__":
    sys.exit(main())
