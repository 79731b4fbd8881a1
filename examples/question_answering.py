"""Answer a question with passages from a folder of .txt, .md and .rst files, found by meaning and by words at once.

pip install sentence-transformers PyStemmer
python examples/question_answering.py COLLECTION FOLDER "QUESTION"
"""

import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from numpy.typing import ArrayLike

import sluicedb as sdb

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH = 600  # characters in a passage, few enough for the model to read them all
Embed = Callable[[list[str]], ArrayLike]


def load_model() -> Embed:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL).encode


def passages(text: str) -> Iterator[tuple[int, str]]:
    """The paragraphs, with long ones cut between words, and the line on which each paragraph starts."""
    line = 1
    for paragraph in re.split(r"(?<=\n\n)(?=[^\n])", text):
        for passage in textwrap.wrap(" ".join(paragraph.split()), WIDTH):
            yield line, passage
        line += paragraph.count("\n")


def sync(db: sdb.Collection, folder: Path, embed: Embed) -> None:
    """Make the collection match the folder, and embed only the passages that are new or have changed or moved."""
    wanted = {}
    for path in sorted(path for path in folder.rglob("*") if path.suffix in (".txt", ".md", ".rst") and path.is_file()):
        source = path.relative_to(folder).as_posix()
        for number, (line, text) in enumerate(passages(path.read_text(encoding="utf-8", errors="replace"))):
            wanted[f"{source}#{number}"] = ({"source": source, "line": line}, text)
    if not wanted:  # a mistyped folder must not empty the collection
        sys.exit(f"no text in {folder}")
    stored = {}
    for rows in db.batches():
        stored.update(zip(rows.ids, zip(rows.metadata, rows.text, strict=True), strict=True))
    db.delete([name for name in stored if name not in wanted])
    changed = [name for name in wanted if stored.get(name) != wanted[name]]
    for start in range(0, len(changed), 256):
        ids = changed[start : start + 256]
        texts = [wanted[name][1] for name in ids]
        db.upsert(ids, embed(texts), [wanted[name][0] for name in ids], text=texts)


def main(collection: str, folder: str, question: str, *, embed: Embed | None = None) -> None:
    embed = embed or load_model()
    with sdb.open(collection, stemmer="english", model=MODEL) as db:
        sync(db, Path(folder), embed)
        found = db.search(embed([question])[0], k=3, text=question)  # a vector and text, so both rankings are fused
    for row, text in zip(found.metadata, found.text, strict=True):  # to have prose, give these to a language model
        print(f"{row['source']!r}, line {row['line']}: {text!r}\n")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
