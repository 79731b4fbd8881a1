"""A collection as a dict in write order, and the answers that follow from it."""

import math
import operator
from collections import Counter, defaultdict

import numpy as np
import pytest

from sluicedb import reference
from sluicedb.store.indexes import ivfpq
from sluicedb.store.schema import rows
from sluicedb.store.storage import segments, writer

COMPARE = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def shrink(patch: pytest.MonkeyPatch):
    """Make a few dozen rows fill the log, span chunks and segments, and set off merges."""
    patch.setattr(writer, "LOG_ENTRIES", 5)
    patch.setattr(writer, "ENTRY_BYTES", 400)
    patch.setattr(rows, "CHUNK_WEIGHT", 8_000)
    patch.setattr(segments, "SMALL_WEIGHT", 12_000)
    patch.setattr(segments, "MAX_WEIGHT", 120_000)
    patch.setattr(ivfpq, "MIN_ROWS", 30)


def passes(row, where):
    def test(value, name, operand):
        if name in COMPARE:
            return value is not None and COMPARE[name](value, operand)
        if name == "$contains":
            return value is not None and operand in value
        return (value in (operand if name in ("$in", "$nin") else [operand])) == (name in ("$eq", "$in"))

    def clause(key, value):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(passes(row, part) for part in value)
        if key == "$not":
            return not passes(row, value)
        return all(test(row.get(key), *item) for item in (value if isinstance(value, dict) else {"$eq": value}).items())

    return all(clause(*item) for item in (where or {}).items())


class Model(dict):
    """id -> (vector, metadata with any text and sparse vector)"""

    def upsert(self, ids, vectors=None, metadata=None, text=None, sparse=None):
        for name, (vector, row) in zip(ids, _rows(len(ids), vectors, metadata, text, sparse), strict=True):
            self.pop(name, None)
            self[name] = vector, row

    def metadata(self, name):
        return {field: value for field, value in self[name][1].items() if not field.startswith("$")}

    def update_metadata(self, ids, metadata):
        merged = [self[name][1] | row for name, row in zip(ids, metadata, strict=True)]
        self.upsert(ids, [self[name][0] for name in ids], merged)

    def delete(self, ids):
        return sum(self.pop(name, None) is not None for name in ids)

    def matching(self, where=None, exclude=()):
        return [name for name, (_, row) in self.items() if passes(row, where) and name not in exclude]

    def ranked(self, query, metric, where=None, exclude=(), group_by=None):
        """Every eligible (id, score), best first."""
        if not (names := self.matching(where, exclude)):
            return []
        scores, order = reference.search(np.array([self[name][0] for name in names]), query[None], len(names), metric)
        return self.grouped(zip([names[row] for row in order[0]], scores[0].tolist(), strict=True), group_by)

    def grouped(self, ranking, field):
        best = {}
        for name, score in ranking:
            group = self[name][1].get(field)
            best.setdefault(("alone", name) if group is None else group, (name, score))
        return list(best.values())

    def by_text(self, query, where=None, exclude=()):
        """Lucene's BM25, for text that is words in lower case. Every row with text counts in the statistics."""
        texts = {name: row["$text"].split() for name, (_, row) in self.items() if "$text" in row}
        scores, mean = defaultdict(float), sum(map(len, texts.values())) / max(1, len(texts))
        for word, times in sorted(Counter(query.split()).items()):
            having = [name for name, words in texts.items() if word in words]
            rarity = math.log1p((len(texts) - len(having) + 0.5) / (len(having) + 0.5))
            for name in having:
                count = texts[name].count(word)
                scores[name] += times * rarity * count / (count + 1.2 * (0.25 + 0.75 * len(texts[name]) / mean))
        return self._ordered(scores, where, exclude)

    def by_sparse(self, query, where=None, exclude=()):
        rows = {name: row.get("$sparse", {}) for name, (_, row) in self.items()}
        products = {name: [row[at] * query[at] for at in sorted(query) if at in row] for name, row in rows.items()}
        return self._ordered({name: sum(each) for name, each in products.items() if each}, where, exclude)

    def fused(self, rankings, weights, k, depth=100, group_by=None):
        scores, depth = defaultdict(float), max(k, depth)
        for ranking, weight in zip(rankings, weights, strict=True):
            further = self.grouped(ranking, group_by)[len(self.grouped(ranking[:depth], group_by)) : k]
            for rank, (name, _) in enumerate(ranking[:depth] + further if weight else [], 1):
                scores[name] += weight / (60 + rank)
        return self.grouped(self._ordered(scores), group_by)[:k]

    def _ordered(self, scores, where=None, exclude=()):
        rounded = [(name, float(np.float32(scores[name]))) for name in self.matching(where, exclude) if name in scores]
        return sorted(rounded, key=lambda hit: -hit[1])

    def within(self, query, metric, threshold, where=None):
        good = operator.le if metric == "l2" else operator.ge
        return [hit for hit in self.ranked(query, metric, where) if good(hit[1], np.float32(threshold))]

    def pairs(self, metric, threshold, where=None):
        place = {name: at for at, name in enumerate(self)}
        found = [
            (left, right, score)
            for left in self.matching(where)
            for right, score in self.within(self[left][0], metric, threshold, where)
            if place[left] < place[right]
        ]
        return sorted(found, key=lambda p: (p[2] if metric == "l2" else -p[2], place[p[0]], place[p[1]]))

    def contents(self):
        return [(name, np.asarray(vector, float).tolist(), row) for name, (vector, row) in self.items()]


def contents(db, size=4096):
    return [
        (name, np.asarray(vector, float).tolist(), row)
        for batch in db.batches(size=size)
        for name, (vector, row) in zip(
            batch.ids, _rows(len(batch), batch.vectors, batch.metadata, batch.text, batch.sparse), strict=True
        )
    ]


def _rows(count, vectors, *others):
    columns = (column or [None] * count for column in others)
    for vector, row, text, sparse in zip([[]] * count if vectors is None else vectors, *columns, strict=True):
        row = {"$text": text, "$sparse": sparse or None, **(row or {})}
        yield vector, {field: value for field, value in row.items() if value is not None}


def hits(found):
    return list(zip(found.ids, found.scores, strict=True))


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())
