"""A collection in version 2 of the format keeps opening. `write` made its folder, and must never be called again."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
from store_model import Model, contents, hits

import sluicedb

pytestmark = pytest.mark.oldest

FORMAT_2 = Path(__file__).parents[1] / "format-2"
IDS = [UUID(int=n * 2**100 + 1) for n in range(300)]
EVERY_KIND = {
    "list": [None, True, 1, 1.0, "é", b"\xff", UUID(int=5), Decimal("1.10"), 2**70, [], {}],
    "times": {"day": date(2024, 1, 2), "local": datetime(2024, 1, 2, 3), "instant": datetime(2024, 1, 2, tzinfo=UTC)},
}


def history(target):
    """A segment with rare and nested fields, layers over it, a renamed and a dropped column, and then a log."""
    metadata = [{"n": n, "old": n % 3, "gone": "x"} for n in range(300)]
    metadata[5] |= {"nested": EVERY_KIND, "bytes": b"\0", "uuid": UUID(int=9), "price": Decimal("2.50")}
    metadata[6] |= {"nested": "text"}
    extra = [[n % 5, 1, -1] if n % 10 == 0 else None for n in range(300)]
    text = [f"Café C++ nest{n % 7}" if n % 20 == 0 else None for n in range(300)]
    target.add_field("extra", sluicedb.Vector(3, "l2", "float16"))
    target.add_field("n", "integer")
    target.upsert(IDS, {"vector": [[n % 17, n % 13 + 1] for n in range(300)], "extra": extra}, metadata, text)
    getattr(target, "compact", list)()
    target.update(IDS[:2], None, {"n": -1}, {"extra": [None, [7, 7, 7]]}, "cafe owl", [{3: 0.5}, {2**40: 1.0}])
    target.delete(IDS[2:4])
    target.rename_field("old", "new")
    target.drop_field("gone")
    with target.transaction():
        target.upsert(IDS[7:9], {"vector": [[1, 1], [2, 1]], "extra": [None, [1, 2, 3]]}, [{"nested": {"a": [1]}}, {}])
        target.update(IDS[10:12], None, {"new": None}, {"extra": [None, [0, 0, 1]]}, "C")
        target.delete(IDS[12:13])


def write():
    with sluicedb.open(FORMAT_2, 2, "dot", device="cpu") as db:
        history(db)


@pytest.mark.parametrize("read_only", [True, False])
def test_the_second_format_opens_whole_and_takes_writes(folder, read_only):
    history(model := Model())
    with sluicedb.open(shutil.copytree(FORMAT_2, folder), device="cpu", read_only=read_only) as db:
        if not read_only:
            for target in db, model:
                target.update(IDS[:1], metadata={"nested": [{}]})
            db.compact()
        db.verify()
        info, query = db.info(), np.float32([1, 2, 3])
        assert (info.format, info.tokenizer, info.declared, info.ids) == (2, 2, ["n"], "uuid")
        assert contents(db) == model.contents()
        assert repr(db.get(IDS[5]).metadata[0]["nested"]["list"]) == repr(EVERY_KIND["list"])
        assert hits(db.search(query[:2], 20)) == model.ranked(query[:2], "dot")[:20]
        assert hits(db.search({"extra": query}, 50)) == model.of_field("extra").ranked(query, "l2")
        assert db.search(text="cafe", k=50).ids == IDS[:2] + IDS[20::20]
        assert db.search(text="C").ids == IDS[10:12] and db.search(sparse={3: 2}).scores == [1]
        assert db.select({"$or": [{"nested.a": 1}, {"nested.list": 2**70}]}).ids == [IDS[5], IDS[7]]
