"""Check, then time, searches whose vectors or sketches are off the GPU."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

import sluicedb
from benchmarks import corpora
from benchmarks.command import Command
from benchmarks.machines import Accelerator
from benchmarks.report import OURS, Report, Result, Timing
from benchmarks.timing import measure, median_ms
from benchmarks.truth import exact_search

DIM, K, CHECKED = 384, 10, 8
CHUNK = 2**18  # rows that torch copies at a time
MACHINE = Accelerator("cuda")


@contextmanager
def capped(size: float) -> Iterator[None]:
    """Let this process use only so many more bytes of the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def timed(index: sluicedb.Index, batches: list[torch.Tensor], truth: tuple[np.ndarray, ...], seconds: float) -> Timing:
    for got, want in zip(index.search(batches[0], K), truth, strict=True):
        if not np.array_equal(MACHINE.to_numpy(got[:CHECKED]), want[: len(got)]):
            raise AssertionError("an answer differs from the float64 reference")
    return measure(MACHINE, lambda queries: index.search(queries, K), batches, seconds)


def link_speed(seconds: float) -> float:
    """Of one large copy from pinned memory, in GB/s."""
    source = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    return source.nbytes / median_ms(MACHINE, target.copy_, [source], seconds) / 1e6


def places(report: Report, count: int, seconds: float) -> None:
    corpus, work = corpora.gaussian(MACHINE, count, DIM, "float16"), f"{count:,} x {DIM} float16"
    truth = exact_search(MACHINE, corpus.rows, corpus.queries[:CHECKED], K, "cosine")
    resident, link = sluicedb.Index.build(corpus.rows, vectors_on="device"), link_speed(seconds)
    for place in ("host", "disk"):
        index = sluicedb.Index.build(corpus.rows, vectors_on=place)
        for batch in (1, 64, 1024):
            with report.case(f"{place}/b{batch}", work) as result:
                result.timings[OURS] = timed(index, corpus.batches(batch), truth, seconds)
                result.timings["resident"] = timed(resident, corpus.batches(batch), truth, seconds)
    del index, resident
    with capped(count * 100 + 7e8):
        index = sluicedb.Index.build(corpus.rows)
        for batch in (1, 64, 1024):
            with report.case(f"streamed/b{batch}", f"{work}, sketches on the {index.memory().sketches_on}") as result:
                result.timings[OURS] = timing = timed(index, corpus.batches(batch), truth, seconds)
                result.figures = {"link, GB/s": link, "share of the link": count * DIM / timing.ms / 1e6 / link}


def huge(report: Report, count: int, seconds: float) -> None:
    """The GPU may hold less than two thirds of the vectors. Torch streams the index's own pinned copy of them."""

    def chunks() -> Iterator[torch.Tensor]:
        for seed, start in enumerate(range(0, count, CHUNK), 1):
            yield torch.nn.functional.normalize(MACHINE.normal(min(CHUNK, count - start), DIM, seed)).half()

    class Rows:
        """What `exact_search` reads."""

        shape = count, DIM

        def __len__(self) -> int:
            return count

        def __getitem__(self, at: slice | torch.Tensor) -> torch.Tensor:
            return index._version.table.vectors[at if torch.is_tensor(at) else slice(at.start, min(at.stop, count))]

    cap, corpus = count * 480 + 1e9, corpora.gaussian(MACHINE, 1, DIM, "float16")
    with capped(cap):
        start = time.perf_counter()
        index = sluicedb.Index.build(chunks(), reserve=count)
        built, memory = time.perf_counter() - start, index.memory()
        truth = exact_search(MACHINE, Rows(), corpus.queries[:CHECKED], K, "cosine")
        rows = torch.from_numpy(index._version.table.vectors.array[:count])
        work = f"{count:,} x {DIM} float16 on the {memory.vectors_on}, {cap / 1e9:.0f} GB of the GPU"
        for batch in (1, 64):
            with report.case(f"huge/b{batch}", work) as result:
                result.timings[OURS] = timed(index, corpus.batches(batch), truth, seconds)
                _compare_torch(result, rows, corpus.batches(batch)[0].half(), truth[1])
                result.figures = {"build, s": built, "on the GPU, GB": memory.on_device / 1e9}


def _compare_torch(result: Result, rows: torch.Tensor, queries: torch.Tensor, truth: np.ndarray) -> None:
    """Two streams take turns, so that one copies while the other multiplies."""
    streams, found = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    start = time.perf_counter()
    for turn, first in enumerate(range(0, len(rows), CHUNK)):
        with torch.cuda.stream(streams[turn % 2]):
            best = (queries @ rows[first : first + CHUNK].to("cuda", non_blocking=True).T).topk(K)
            found.append((best.values, best.indices + first))
    torch.cuda.synchronize()
    scores, ids = (torch.cat(part, 1) for part in zip(*found, strict=True))
    ids = MACHINE.to_numpy(ids.gather(1, scores.topk(K).indices))
    right = [set(got) == set(want) for got, want in zip(ids, truth, strict=False)]
    result.timings["torch, streamed"] = Timing(1000 * (time.perf_counter() - start), float(np.mean(right)))


def main() -> int:
    run = Command("placement", __doc__, seconds=0.3, devices=["cuda"]).start()
    cases = {"places": (places, 10_000_000), "huge": (huge, 100_000_000)}
    for compare, count in map(cases.__getitem__, run.select(cases)):
        compare(run.report, run.scaled(count), run.options.seconds)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
