"""Copy one index to several devices, as replicas or as shards."""

from typing import TypeVar

import numpy as np

from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.base.wrapper import joined
from sluicedb.faiss.ivf_base import DirectMap, IndexIVF
from sluicedb.faiss.wrappers.shards import IndexGroup, IndexReplicas, IndexShards, even_slices

Group = TypeVar("Group", bound=IndexGroup)


def replicate(index: Index, devices: list[str], dtype: str | None) -> Index:
    view = joined(index._frozen())
    return _filled(IndexReplicas(index.d), [view._copy(device, dtype) for device in devices])


def shard(index: Index, devices: list[str], dtype: str | None) -> Index:
    """Give each device an equal run of the vectors. An `IndexRefine`, which cannot be divided, is replicated."""
    view, shards = joined(index._frozen()), []
    if len(stored_indexes(view)) > 1:
        return replicate(view, devices, dtype)
    for device, share in zip(devices, even_slices(view.ntotal, len(devices)), strict=True):
        part = view._copy("cpu")
        (stored,) = stored_indexes(part)
        if isinstance(stored, IndexIVF) and stored.direct_map.type == DirectMap.Array:
            stored.set_direct_map_type(DirectMap.Hashtable)  # a shard's ids do not count from 0
        if len(others := np.delete(np.arange(view.ntotal), share)):
            stored._publish(stored._version.remove(others, renumber=not stored._stores_ids()))
        shards.append(part._copy(device, dtype))
    return _filled(IndexShards(index.d, threaded=True, successive_ids=not view._stores_ids()), shards)


def _filled(group: Group, parts: list[Index]) -> Group:
    for part in parts:
        group.addIndex(part)
    group._clones = group.own_indices = True
    return group
