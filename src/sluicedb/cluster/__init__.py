"""Exact search across the workers of a dask.distributed cluster."""

from sluicedb.cluster.index import ShardedIndex
from sluicedb.cluster.placement import ShardInfo, ShardLost

__all__ = ["ShardInfo", "ShardLost", "ShardedIndex"]
