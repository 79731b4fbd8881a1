"""Sparse and BM25 search in plain Python, whose floats are float64, and made-up rows with a few common terms."""

import math
from collections import Counter

import numpy as np


class Model:
    """Rows are dicts {term: weight} or, with `text`, lists of tokens. A removed row is None."""

    def __init__(self, rows, text=False, k1=1.2, b=0.75):
        self.rows, self.text, self.k1, self.b = list(rows), text, k1, b
        self.lists = {}
        for number, row in enumerate(self.rows):
            for term, value in self._bag(row or ()).items():
                self.lists.setdefault(term, []).append((number, value))
        self.live = sum(row is not None for row in self.rows)
        self.tokens = sum(len(row or ()) for row in self.rows)

    def _bag(self, row):
        return Counter(row) if self.text else {term: float(np.float32(w)) for term, w in dict(row).items() if w}

    def scores(self, query):
        sums = {}
        for term, weight in sorted(self._bag(query).items()):
            holders = self.lists.get(term, [])
            if self.text and holders:
                weight *= math.log1p((self.live - len(holders) + 0.5) / (len(holders) + 0.5))
                base, slope = self.k1 * (1 - self.b), self.k1 * self.b / (self.tokens / self.live)
                holders = [(row, tf / (tf + (base + slope * len(self.rows[row])))) for row, tf in holders]
            for row, value in holders:
                sums[row] = sums.get(row, 0.0) + weight * value
        return sums

    def search(self, queries, k, eligible=None):
        width = min(k, self.live)
        scores, ids = np.full((len(queries), width), -np.inf, np.float32), np.full((len(queries), width), -1)
        for at, query in enumerate(queries):
            sums = self.scores(query)
            rows = np.array([row for row in sums if eligible is None or eligible[row]], np.int64)
            rounded = np.array([sums[row] for row in rows], np.float64).astype(np.float32) + np.float32(0)
            best = np.lexsort((rows, -rounded))[:width]
            scores[at, : len(best)], ids[at, : len(best)] = rounded[best], rows[best]
        return scores, ids


def token_rows(rng, count, longest, terms):
    """Lists of up to `longest` tokens, whose frequencies follow Zipf's law."""
    odds = 1 / np.arange(1, terms + 1)
    sizes = rng.integers(0, longest + 1, count)
    drawn = rng.permutation(terms)[rng.choice(terms, sizes.sum(), p=odds / odds.sum())]
    return [[f"w{term}" for term in row] for row in np.split(drawn, sizes.cumsum()[:-1])]


def vector_rows(rng, count, longest, terms, signed=True):
    """Dicts in no order. As with learned weights, common terms weigh less."""
    odds = 1 / np.arange(1, terms + 1)
    sizes = rng.integers(0, longest + 1, count)
    ranks = rng.choice(terms, sizes.sum(), p=odds / odds.sum())
    weights = (rng.uniform(-0.5 if signed else 0.01, 1, len(ranks)) * np.log(2 + ranks)).astype(np.float32)
    rows = zip(*(np.split(array, sizes.cumsum()[:-1]) for array in (ranks * 7919 % terms, weights)), strict=True)
    return [dict(zip(row.tolist(), values.tolist(), strict=True)) for row, values in rows]
