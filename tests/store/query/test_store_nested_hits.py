"""The hits of a search decode their nested values together, and only when those are read."""

import numpy as np
from helpers import gaussian

from sluicedb.store.schema import nested


def test_nested_values_are_decoded_once_and_on_demand(db, rng, monkeypatch):
    metadata = [{"exif": {"iso": at, "tags": ["a", at]}} for at in range(30)]
    db.upsert(np.arange(30), rows := gaussian(rng, 30), metadata)
    db.search(rows[0])
    calls, decode = [], nested.decode
    monkeypatch.setattr(nested, "decode", lambda nodes: calls.append(nodes) or decode(nodes))
    found = db.search(rows[0], 10)
    assert (len(found.ids), len(calls)) == (10, 0)
    assert found.metadata == [metadata[at] for at in found.ids]
    assert len(calls) == 1
