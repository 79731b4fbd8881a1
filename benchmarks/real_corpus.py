"""Embed English dictionary passages, as real data for the benchmarks.

The text is WordNet (Princeton University) and GCIDE (GNU), from Debian's packages wordnet-base and dict-gcide.
"""

import argparse
import gzip
import random
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.progress import Progress

from sluicedb.cli.embedding import Embedder

FEWEST_WORDS = 5
WORD = re.compile(r"[A-Za-z']{2,}")
ANNOTATION = re.compile(r"\[[^]]*]|\\[^\\]*\\")  # GCIDE's [sources] and \pronunciations\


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_corpus", description=__doc__)
    parser.add_argument("output", type=Path, help="the .npy file to write")
    parser.add_argument("--rows", type=int, help="embed only this many passages")
    parser.add_argument("--share", type=Path, default=Path("/usr/share"), help="where the dictionaries are installed")
    parser.add_argument("--threads", type=int, default=0, help="default: one a core")
    options = parser.parse_args()

    texts = passages(options.share)[: options.rows]
    embedder = Embedder(threads=options.threads)
    with Progress() as progress:
        task = progress.add_task(f"Embedding {len(texts):,} passages", total=len(texts))
        np.save(options.output, embedder.embed(texts, lambda count: progress.advance(task, count)))


if __name__ == "__main__":
    main()
