"""`sluicedb demo`: search real text, beside a plain NumPy scan.

The text is the docstrings of Python's standard library, which are read from its source without importing it. That
is only a few thousand rows, so the search is timed again on many more, which are made up from the real ones.
"""

import ast
import itertools
import os
import statistics
import sysconfig
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.table import Column
from typer import Argument, Option

import sluicedb
from sluicedb import reference
from sluicedb.cli.embedding import MODEL, WEIGHTS, Embedder
from sluicedb.cli.options import Device, K
from sluicedb.cli.terminal import console, number_column, print_line, printable, table
from sluicedb.core.errors import DeviceError, PathNotFoundError
from sluicedb.core.files.paths import replacing
from sluicedb.core.memory import free_host_bytes

Floats = NDArray[np.float32]
Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef

QUESTIONS = [
    "How do I delete a folder and everything in it?",
    "Put a deck of cards in random order",
    "What is the middle value of my measurements?",
    "Run another program and get its output",
]
TIMED_SEARCHES = 200
TIMED_SECONDS = 1.0  # a timing stops here, if those searches take longer
MADE_UP_ROWS = 300_000
MEMORY_SHARE = 0.5  # of the available memory, for the made-up rows and their index
COPIES = 3  # NumPy's rows, the index's rows, and one more for the sketch and scratch
CHUNK_ROWS = 8192
SCAN_ERROR = 1e-4  # more than float32 can lose in a dot product of two unit vectors of the model's width
# Tests, and the packages that are applications or generated tables.
SKIPPED_PACKAGES = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings", "pydoc_data"}
FEWEST_WORDS = 4
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Passage(NamedTuple):
    """The first paragraph of one docstring."""

    name: str  # such as shutil.rmtree
    text: str


def demo(
    questions: Annotated[list[str] | None, Argument(help="Your own questions, each in quotes.")] = None,
    k: K = 3,
    limit: Annotated[int | None, Option(min=1, help="Use only this many passages.")] = None,
    rows: Annotated[int, Option(min=0, help="Also time a search of up to this many made-up rows.")] = MADE_UP_ROWS,
    device: Device = "auto",
) -> None:
    """Search the docstrings of Python's standard library by meaning."""
    questions = [printable(question) for question in questions or QUESTIONS]
    embedder = Embedder()
    index = sluicedb.Index(embedder.dim, device=device)
    with console(stderr=True).status("Reading the standard library's docstrings"):
        passages = list(itertools.islice(read_passages(STANDARD_LIBRARY), limit))
    if not passages:
        raise PathNotFoundError("this Python has no source for its standard library, so there is no text to search")
    vectors = _embed_once(embedder, [f"{passage.name}: {passage.text}" for passage in passages])
    queries = embedder.embed(questions)
    k = min(k, len(passages))

    with console(stderr=True).status("Indexing (the first run also compiles the kernels)"):
        index.add(vectors)
        scores, ids = index.search(queries, k)

    for question, answer_scores, answer_ids in zip(questions, scores, ids, strict=True):
        _print_answers(question, answer_scores, [passages[row] for row in answer_ids])
    _compare(index, vectors, queries, k, "passages")

    fitting = int(MEMORY_SHARE * free_host_bytes() / (COPIES * vectors[0].nbytes))
    if (rows := min(rows, fitting, len(vectors) ** 2)) > len(vectors):
        with console(stderr=True).status(f"Making up and indexing {rows:,} rows"):
            made_up = make_up_rows(vectors, rows)
            index = sluicedb.Index.build(made_up, device=device)
        _compare(index, made_up, queries, k, "made-up rows")
        print_line("Each made-up row is a blend of two passages' vectors, and stands for no text.")
    print_line("The answers match NumPy's, and equal a float64 scan's to the last bit.", style="green")


def make_up_rows(vectors: Floats, count: int) -> Floats:
    """Unit rows that each blend two real ones, weighted so as to keep the real rows' mean and covariance."""
    mean = vectors.mean(axis=0)
    halves = (vectors - mean) * np.float32(0.5**0.5) + mean / 2
    random = np.random.default_rng(0)
    rows = np.empty((count, vectors.shape[1]), np.float32)
    for start in range(0, count, CHUNK_ROWS):
        chunk = rows[start : start + CHUNK_ROWS]
        first, second = random.integers(len(vectors), size=(2, len(chunk)))
        np.add(halves[first], halves[second], out=chunk)
        chunk /= np.linalg.norm(chunk, axis=1, keepdims=True)
    return rows


def _compare(index: sluicedb.Index, vectors: Floats, queries: Floats, k: int, label: str) -> None:
    """Check the index's answers, and then print its time for one search beside NumPy's."""
    with console(stderr=True).status("Checking and timing"):
        _verify(vectors, queries, *index.search(queries, k))
        index_ms = _median_ms(partial(index.search, k=k), queries)
        numpy_ms = _median_ms(partial(_numpy_scan, vectors, k=k), queries)
    print_line(f"One search of {len(vectors):,} {label} x {vectors.shape[1]} dimensions:", style="bold")
    times = table("", number_column(""), "", header=False)
    times.add_row("sluicedb", f"{index_ms:.3f} ms", printable(f"on {index.device.hardware}"))
    times.add_row("NumPy scan", f"{numpy_ms:.3f} ms", f"{numpy_ms / index_ms:.1f} times as long")
    console().print(times)


def _embed_once(embedder: Embedder, texts: Sequence[str]) -> Floats:
    """Embed the texts, or load what an earlier run made of the same texts with the same model."""
    from huggingface_hub import cached_assets_path
    from rich.progress import Progress

    key = xxhash.xxh3_64_hexdigest(ascii([MODEL, WEIGHTS, *texts]).encode())
    path = cached_assets_path("sluicedb", subfolder="demo") / f"{key}.npy"
    if not path.exists():
        with Progress(console=console(stderr=True)) as progress:
            task = progress.add_task(f"Embedding {len(texts):,} passages, once", total=len(texts))
            vectors = embedder.embed(texts, partial(progress.advance, task))
        with replacing(path) as file:
            np.save(file, vectors)
    return np.asarray(np.load(path), np.float32)


def _numpy_scan(vectors: Floats, query: Floats, k: int) -> NDArray[np.intp]:
    """The best k rows by a plain matrix product, as a user of NumPy would find them."""
    scores = vectors @ query
    best = scores.argpartition(-k)[-k:]
    return np.take(best, scores[best].argsort()[::-1])


def _median_ms(search: Callable[[Floats], object], queries: Floats) -> float:
    """The median time of one search, in milliseconds, after a warm-up."""
    search(queries[0])
    time.sleep(0.2)  # lets the threads of the search that was timed before stop spinning
    seconds: list[float] = []
    for query in itertools.islice(itertools.cycle(queries), TIMED_SEARCHES):
        start = time.perf_counter()
        search(query)
        seconds.append(time.perf_counter() - start)
        if sum(seconds) > TIMED_SECONDS:
            break
    return 1000 * statistics.median(seconds)


def _verify(vectors: Floats, queries: Floats, scores: Floats, ids: NDArray[np.int64]) -> None:
    """Raise unless the hits equal a float64 scan's exactly, and the NumPy scan's to within its error."""
    k = ids.shape[1]
    for query, its_scores, its_ids in zip(queries, scores, ids, strict=True):
        scanned = vectors @ query
        best = scanned[_numpy_scan(vectors, query, k)]
        # No other row can be among the best k, and leaving them out saves a float64 copy of them all.
        near = np.flatnonzero(scanned >= best[-1] - 2 * SCAN_ERROR)
        (right_scores,), (places,) = reference.search(vectors[near], query[None], k, "cosine")
        if not (np.array_equal(its_ids, near[places]) and np.array_equal(its_scores, right_scores)):
            raise DeviceError("the answers differ from a float64 scan's; run `sluicedb doctor`")
        # NumPy's float32 sums may swap rows that all but tie, so its picks are compared by score.
        if not np.allclose(best, its_scores, rtol=0, atol=SCAN_ERROR):
            raise DeviceError("the answers differ from the NumPy scan's; run `sluicedb doctor`")


def _print_answers(question: str, scores: Floats, passages: Sequence[Passage]) -> None:
    answers = table(number_column(""), Column(style="cyan", overflow="fold"), "", header=False)
    for score, passage in zip(scores, passages, strict=True):
        answers.add_row(f"{score:.3f}", printable(passage.name), textwrap.shorten(printable(passage.text), 160))
    print_line(question, style="bold")
    console().print(answers)
    console().line()


def read_passages(root: Path) -> Iterator[Passage]:
    """The first paragraph of each docstring in the modules under `root`, without repeats, in a fixed order."""
    seen = set()
    for path in _modules(root):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for passage in _passages_of(ast.parse(path.read_bytes(), path), module):
            if len(passage.text.split()) >= FEWEST_WORDS and passage.text not in seen:
                seen.add(passage.text)
                yield passage


def _modules(root: Path) -> Iterator[Path]:
    """The source files under `root`, in sorted order, without tests."""
    for folder, subfolders, files in os.walk(root):
        # No package is called site-packages, so this also leaves out what the user has installed.
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier() and name not in SKIPPED_PACKAGES)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def _passages_of(node: ast.Module | Definition, name: str) -> Iterator[Passage]:
    """Yield the passage of a module, class or function, and then those of its members."""
    summary = (ast.get_docstring(node) or "").partition("\n\n")[0]
    yield Passage(name, " ".join(summary.split()))
    for child in node.body:
        if isinstance(child, Definition):
            yield from _passages_of(child, f"{name}.{child.name}")
