"""Embed dictionary passages or lines of installed source code, as real data for the benchmarks.

The passages are WordNet (Princeton University) and GCIDE (GNU), from Debian's packages wordnet-base and dict-gcide.
"""

import argparse
import gzip
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.embeddings.cases import SHORT_BATCH, short_file

TOKENS = 40  # of each text; few have more
FEWEST_WORDS = 5
WORD = re.compile(r"[A-Za-z']{2,}")
ANNOTATION = re.compile(r"\[[^]]*]|\\[^\\]*\\")  # GCIDE's [sources] and \pronunciations\
SOURCE_SUFFIXES = {".py", ".pyi", ".h", ".hpp", ".cuh"}
LONGEST_LINE = 200
FEWEST_CODE_WORDS = 4
CODE_WORD = re.compile(r"[A-Za-z][a-z]+|[A-Z]{2,}")  # splits snake_case and CamelCase


def dictionary_lines(share: Path) -> Iterator[str]:
    for part_of_speech in ("adj", "adv", "noun", "verb"):
        with (share / "wordnet" / f"data.{part_of_speech}").open(encoding="latin-1") as synsets:
            yield from (synset.partition("| ")[2] for synset in synsets)
    with gzip.open(share / "dictd" / "gcide.dict.dz", "rt", encoding="latin-1") as entries:
        yield from entries


def passages(share: Path) -> list[str]:
    """Distinct WordNet glosses and GCIDE lines, words only, in a fixed random order."""
    lines = (WORD.findall(ANNOTATION.sub(" ", line)) for line in dictionary_lines(share))
    distinct = sorted({" ".join(words) for words in lines if len(words) >= FEWEST_WORDS})
    random.Random(0).shuffle(distinct)
    return distinct


def code_lines(root: Path) -> list[str]:
    """The words of the distinct lines of Python and of C++ headers under `root`, in a fixed random order."""
    files = (file for file in root.rglob("*") if file.suffix in SOURCE_SUFFIXES and file.is_file())
    lines = (line[:LONGEST_LINE] for file in files for line in file.read_text("utf-8", "ignore").splitlines())
    found = (CODE_WORD.findall(line) for line in lines)
    distinct = sorted({" ".join(words).lower() for words in found if len(words) >= FEWEST_CODE_WORDS})
    random.Random(0).shuffle(distinct)
    return distinct


def short_question(text: str) -> str:
    """A question about the text's two longest words. It lies further from the rows than a held-out row does."""
    return "what is " + " ".join(sorted(text.split(), key=len)[-2:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_corpus", description=__doc__)
    parser.add_argument("output", type=Path, help="NAME.npy; the short questions go beside it, in NAME-short.npy")
    parser.add_argument("--text", choices=["dictionaries", "code"], default="dictionaries")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name, or a folder")
    parser.add_argument("--rows", type=int, help="embed only this many texts")
    parser.add_argument("--share", type=Path, default=Path("/usr/share"), help="where the dictionaries are installed")
    parser.add_argument("--code", type=Path, default=sysconfig.get_path("purelib"), help="default: site-packages")
    options = parser.parse_args()
    from sentence_transformers import SentenceTransformer

    # It takes a GPU if there is one. By default transformers would want to fetch kernels, through another package.
    model = SentenceTransformer(options.model, model_kwargs={"use_kernels": False})
    model.max_seq_length = TOKENS
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        model.half()
    texts = (code_lines(options.code) if options.text == "code" else passages(options.share))[: options.rows]
    questions = [short_question(text) for text in texts[:SHORT_BATCH]]
    for path, lines in (options.output, texts), (short_file(options.output), questions):
        vectors = model.encode(lines, batch_size=4096 if on_gpu else 64, show_progress_bar=True)
        vectors = vectors.astype(np.float32, copy=False)  # scaled in float16, they would be less near to unit length
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        np.save(path, vectors.astype(np.float16))


if __name__ == "__main__":
    main()
