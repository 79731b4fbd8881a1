"""The main job, for `.ci/installed` to run against an installed copy. With an argument, the extras are there too."""

import importlib.util
import sys

import numpy as np

import sluicedb as sdb
from sluicedb import reference

assert "site-packages" in sdb.__file__, sdb.__file__
assert importlib.util.find_spec("torch") is None
vectors = np.random.default_rng(0).standard_normal((2000, 48), dtype=np.float32)
want = reference.search(vectors, vectors[:3], 5, "cosine")[1]

assert np.array_equal(sdb.Index.build(vectors).search(vectors[:3], 5).ids, want)
with sdb.open("photos") as db:
    db.add(range(len(vectors)), vectors)
with sdb.open("photos") as db:
    assert db.search(vectors[:3], 5).ids == want.tolist()

if sys.argv[1:]:
    from sluicedb.cluster import ShardedIndex  # noqa: F401
    from sluicedb.integrations.langchain import SluiceVectorStore  # noqa: F401
    from sluicedb.integrations.sklearn import KNeighborsTransformer

    graph = KNeighborsTransformer(n_neighbors=4, metric="cosine").fit_transform(vectors)
    assert np.array_equal(graph[:3].indices.reshape(3, 5), want)
