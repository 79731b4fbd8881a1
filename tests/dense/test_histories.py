"""Seeded random histories of every operation, followed step by step in a model."""

import numpy as np
import pytest
from helpers import DTYPES, WIDTH, Model, assert_answers, compiled, gaussian

from sluicedb import Index


class History:
    def __init__(self, rng, device, metric, dtype, largest_write, path):
        self.rng, self.device, self.dtype, self.largest_write, self.path = rng, device, dtype, largest_write, path
        self.index = Index(WIDTH, metric, dtype, device)
        self.model = Model(gaussian(rng, 0, dtype=dtype), metric)
        self.snapshots = []

    def some(self, most):
        """From 1 to `most`, with each order of magnitude as likely as another."""
        return int((most + 1) ** self.rng.random())

    def vectors(self, count):
        """Rows around a centre of their own, some of them copies of earlier rows so that ties are common."""
        vectors = (gaussian(self.rng, count) + self.rng.choice([0, 0, 3, -30])).astype(DTYPES[self.dtype])
        if len(self.model.vectors):
            vectors[1::3] = self.rng.choice(self.model.vectors[:5], len(vectors[1::3]))
        return vectors

    def live_rows(self):
        live = self.rng.permutation(np.flatnonzero(self.model.live))
        return live[: self.some(len(live))]

    def add(self):
        vectors, start = self.vectors(self.some(self.largest_write)), len(self.model.live)
        assert self.index.add(vectors) == range(start, start + len(vectors))
        self.model = self.model.add(vectors)

    def update(self):
        rows = self.live_rows()
        vectors = self.vectors(len(rows))
        self.index.update(rows, vectors)
        self.model = self.model.update(rows, vectors)

    def remove(self):
        rows = self.live_rows()
        self.index.remove(rows)
        self.model = self.model.remove(rows)

    def refused_add(self):
        vectors = self.vectors(self.some(self.largest_write))
        vectors[-1, -1] = np.nan
        with pytest.raises(ValueError, match=rf"vectors\[{len(vectors) - 1}\]"):
            self.index.add(vectors)

    def refused_update(self):
        rows = np.flatnonzero(self.model.live)[-self.some(self.largest_write) :]
        if len(rows):
            vectors = self.vectors(len(rows))
            vectors[-1, 0] = np.inf
            with pytest.raises(ValueError, match=rf"vectors\[{len(rows) - 1}\]"):
                self.index.update(rows, vectors)

    def snapshot(self):
        self.snapshots.append((self.index.snapshot(), self.model))

    def reload(self):
        self.index.save(self.path)
        self.index = Index.load(self.path, device=self.device)

    def queries(self):
        return self.vectors(2).astype(np.float32)

    def search(self):
        queries, k, count = self.queries(), self.some(200), len(self.model.live)
        allowed = self.rng.random(count) < self.rng.choice([0.02, 0.5, 1, 1])
        filters = {} if allowed.all() else self.rng.choice([{"only": allowed}, {"exclude": np.flatnonzero(~allowed)}])
        assert (len(self.index), self.index.row_count) == (self.model.live.sum(), count)
        assert_answers(self.index, queries, k, self.model.search(queries, k, allowed), **filters)


STEPS = ["add"] * 3 + ["update"] * 3 + ["remove"] * 2 + ["refused_add", "refused_update", "snapshot", "reload"]


@pytest.mark.quick
@pytest.mark.parametrize("seed", [0, compiled(1), compiled(2)])
@pytest.mark.parametrize(
    ("metric", "dtype"), [compiled("cosine", "float32"), compiled("dot", "float16"), ("l2", "bfloat16")]
)
def test_random_histories(device, sized, tmp_path, metric, dtype, seed):
    rng = np.random.default_rng([seed, len(metric)])
    history = History(rng, device, metric, dtype, sized(3000, 1000), tmp_path / "index")
    for _ in range(sized(5, 2)):
        for number, step in enumerate(rng.permutation(STEPS), 1):
            print(step)  # shown when the test fails
            getattr(history, step)()
            if number % sized(1, len(STEPS)) == 0:
                history.search()
    for snapshot, model in [*history.snapshots, (history.index, history.model)]:
        model.assert_describes(snapshot, history.queries())
