"""Exact search across the workers of a dask.distributed cluster.

On the client, `index` checks each call, `scatter_gather` splits it among the shards and merges their answers,
`placement` keeps every shard on a live worker, and `calls` carries the messages. On a worker, `worker` receives them
and `shard` holds the rows. `sources` reads a shard's rows, and `storage` is the saved form.
"""

from sluicedb.cluster.index import ShardedIndex
from sluicedb.cluster.placement import ShardInfo, ShardLost

__all__ = ["ShardInfo", "ShardLost", "ShardedIndex"]
