"""A collection as a dict in write order, and the answers that follow from it."""

import math
import operator
from collections import Counter, defaultdict
from contextlib import contextmanager

import numpy as np
import pytest

from sluicedb import reference
from sluicedb.dense import partitioning
from sluicedb.store.indexes import partitions
from sluicedb.store.schema import paths, rows
from sluicedb.store.storage import segments, writer

COMPARE = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def shrink(patch: pytest.MonkeyPatch):
    """Make a few dozen rows fill the log, span chunks and segments, and set off merges."""
    patch.setattr(writer, "LOG_ENTRIES", 5)
    patch.setattr(writer, "ENTRY_BYTES", 400)
    patch.setattr(rows, "CHUNK_WEIGHT", 8_000)
    patch.setattr(segments, "SMALL_WEIGHT", 12_000)
    patch.setattr(segments, "MAX_WEIGHT", 120_000)
    patch.setattr(partitions, "MIN_ROWS", 30)
    patch.setattr(partitioning, "MIN_ROWS", 30)
    patch.setattr(paths, "BLOCK_ROWS", 7)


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
    """id -> (default vector or [], metadata with any text, sparse vector and named vectors, as "$vector/NAME")"""

    def upsert(self, ids, vectors=None, metadata=None, text=None, sparse=None):
        for name, (vector, row) in zip(ids, _rows(len(ids), vectors, metadata, text, sparse), strict=True):
            self.pop(name, None)
            self[name] = vector, row

    def metadata(self, name):
        return {field: value for field, value in self[name][1].items() if not field.startswith("$")}

    def update(self, ids=None, where=None, metadata=None, vectors=None, text=None, sparse=None):
        names = self.matching(where) if ids is None else list(ids)
        changes = {"$text": [text] * len(names) if isinstance(text, str) else text, "$sparse": sparse}
        changes = {key: values for key, values in changes.items() if values is not None}
        for field, values in _by_field(vectors).items():
            changes[f"$vector/{field}"] = _as_lists(values, len(names))
        chosen = [at for at, name in enumerate(names) if passes(self[name][1], where)]
        for at in chosen:
            vector, row = self[names[at]]
            row = row | ((metadata if isinstance(metadata, dict | None) else metadata[at]) or {})
            row |= {key: values[at] for key, values in changes.items()}
            vector = row.pop("$vector/vector", vector)
            self[names[at]] = [] if vector is None else vector, _present(row)
        return len(chosen)

    def update_metadata(self, ids, metadata):
        self.update(ids, metadata=metadata)

    def add_field(self, name, kind):
        """A model has no schema."""

    def rename_field(self, old, new):
        names = {old: new, f"$vector/{old}": new and f"$vector/{new}"}
        for name, (vector, row) in self.items():
            row = {names.get(key, key): value for key, value in row.items()}
            self[name] = vector, {key: value for key, value in row.items() if key is not None}

    def drop_field(self, name):
        self.rename_field(name, None)

    def restore(self, saved):
        self.clear()
        dict.update(self, saved)

    @contextmanager
    def transaction(self):
        before = dict(self)
        try:
            yield
        except BaseException:
            self.restore(before)
            raise

    def of_field(self, field):
        """A model whose default vectors are those of a field, without the rows that lack one."""
        rows = {name: (row.get(f"$vector/{field}", []), row) for name, (_, row) in self.items()}
        return Model({name: row for name, row in (self if field == "vector" else rows).items() if len(row[0])})

    def delete(self, ids):
        return sum(self.pop(name, None) is not None for name in ids)

    def matching(self, where=None, exclude=()):
        return [name for name, (_, row) in self.items() if passes(row, where) and name not in exclude]

    def ranked(self, query, metric, where=None, exclude=(), group_by=None):
        """Every eligible (id, score), best first."""
        if not (names := self.matching(where, exclude)):
            return []
        scores, order = reference.search(np.float32([self[name][0] for name in names]), query[None], len(names), metric)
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

    def fused(self, rankings, weights, k, depth=100, group_by=None, offset=0):
        """Every ranking is used to its end, whatever the page."""
        sums, largest, depth = defaultdict(float), defaultdict(float), max(k, depth)
        for ranking, weight in zip(rankings, weights, strict=True):
            further = self.grouped(ranking, group_by)[len(self.grouped(ranking[:depth], group_by)) :]
            for rank, (name, _) in enumerate(ranking[:depth] + further if weight else [], 1):
                sums[name] += weight / (60 + rank) * (rank <= depth)
                largest[name] = max(largest[name], weight / (60 + rank))
        scores = {name: max(sums[name], largest[name]) for name in sums}
        return self.grouped(self._ordered(scores), group_by)[offset : offset + k]

    def select(self, where=None, order_by=None, descending=False):
        names = self.matching(where)
        if order_by is None:
            return names[::-1] if descending else names
        values = {name: name if order_by == "id" else self[name][1].get(order_by) for name in names}
        present = sorted((name for name in names if values[name] is not None), key=values.get, reverse=descending)
        return present + [name for name in names if values[name] is None]

    def count_by(self, field, where=None):
        values = (self[name][1].get(field) for name in self.matching(where))
        return Counter(each for value in values for each in (set(value) if isinstance(value, list) else [value]))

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
            for right, score in self.within(np.float32(self[left][0]), metric, threshold, where)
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
    by_field = {field: _as_lists(values, count) for field, values in _by_field(vectors).items() if field != "vector"}
    default = _by_field(vectors).get("vector")
    for at, (row, text, sparse) in enumerate(zip(*columns, strict=True)):
        named = {f"$vector/{field}": values[at] for field, values in by_field.items()}
        vector = [] if default is None or default[at] is None else default[at]
        yield vector, _present({"$text": text, "$sparse": sparse, **named, **(row or {})})


def _by_field(vectors):
    return vectors if isinstance(vectors, dict) else {} if vectors is None else {"vector": vectors}


def _as_lists(vectors, count):
    return [None] * count if vectors is None else [None if one is None else np.float32(one).tolist() for one in vectors]


def _present(row):
    return {key: value for key, value in row.items() if value is not None and (key != "$sparse" or value)}


def hits(found):
    return list(zip(found.ids, found.scores, strict=True))


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())
