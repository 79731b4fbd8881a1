"""Index a folder of photos, then list near-duplicates or the photos most like one. Run it again as the folder changes.

pip install pillow torch transformers
python examples/photo_album.py COLLECTION FOLDER [PHOTO [YEAR]]
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps

import sluicedb as sdb

MODEL = "facebook/dinov2-small"
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
Embed = Callable[[Image.Image], ArrayLike]


def load_model() -> Embed:
    from transformers import pipeline

    model = pipeline("image-feature-extraction", MODEL, pool=True)
    return lambda image: model(image)[0]


def read(path: Path) -> tuple[Image.Image, int]:
    """The photo upright, and the year that it was taken or, failing that, last changed."""
    with Image.open(path) as image:
        taken = str(image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal))[:4]
        year = int(taken) if taken.isdecimal() and int(taken) else time.localtime(path.stat().st_mtime).tm_year
        return ImageOps.exif_transpose(image).convert("RGB"), year


def sync(db: sdb.Collection, folder: Path, embed: Embed) -> None:
    """Make the collection match the folder. Each write is durable, so an interrupted run goes on where it stopped."""
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES and path.is_file()]
    stamps = {p.relative_to(folder).as_posix(): f"{p.stat().st_mtime_ns} {p.stat().st_size}" for p in paths}
    if not stamps:  # a mistyped folder must not empty the collection
        sys.exit(f"no photos in {folder}")
    stored = {name: row["stamp"] for rows in db.batches() for name, row in zip(rows.ids, rows.metadata, strict=True)}
    db.delete([name for name, stamp in stored.items() if stamps.get(name) != stamp])
    for name in (name for name, stamp in stamps.items() if stored.get(name) != stamp):
        try:
            image, year = read(folder / name)
        except OSError as error:
            print(f"skipped {name!r}: {error}", file=sys.stderr)
            continue
        db.add(name, embed(image), {"album": Path(name).parent.as_posix(), "year": year, "stamp": stamps[name]})


def main(collection: str, folder: str, photo: str = "", since: str = "0", *, embed: Embed | None = None) -> None:
    embed = embed or load_model()
    with sdb.open(collection, model=MODEL) as db:  # refuses a collection that another model made
        sync(db, Path(folder), embed)
        if not photo:
            print(f"Near-duplicates among {len(db)} photos:")
            for left, right, score in zip(*db.pairs(0.95), strict=True):
                print(f"  {score:.2f} {left!r} {right!r}")
            return
        query, where = embed(read(Path(photo))[0]), {"year": {"$gte": int(since)}}
        for title, group_by in (("Most alike:", None), ("Best of each album:", "album")):
            found = db.search(query, k=5, where=where, group_by=group_by)
            print(title)
            for name, score, row in zip(found.ids, found.scores, found.metadata, strict=True):
                print(f"  {score:.2f} {name!r} {row['year']}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if 3 <= len(sys.argv) <= 5 else sys.exit(__doc__)
