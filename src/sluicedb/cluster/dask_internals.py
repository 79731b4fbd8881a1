"""The one use of Dask's private protocol: calling an actor through a given client.

`distributed.Actor` always goes through the default client, which need not be the index's, and `Client.run` copies
every array into a pickle. So this module builds the message that `Actor` would send. With a release of `distributed`
that it has not been tested against, `calls.WorkerCaller` uses `Client.run` instead.
"""

from typing import Any

TESTED_RELEASES = ("2026.11.",)  # prefixes of distributed.__version__


def is_supported() -> bool:
    """Whether `call_actor` is known to work with the installed release of `distributed`."""
    import distributed

    return bool(distributed.__version__.startswith(TESTED_RELEASES))


async def call_actor(client: Any, address: str, key: str, method: str, argument: object) -> Any:
    """Call a method of the actor with this key. Returns None if its worker has gone, or no longer has the actor."""
    from distributed.protocol import to_serialize

    message = {"actor": key, "function": method, "args": [to_serialize(argument)]}
    try:
        if client.direct_to_workers:
            answer = await client.rpc(address).actor_execute(**message)
        else:
            answer = await client.scheduler.proxy(worker=address, msg={"op": "actor_execute", **message})
    except Exception as error:
        if isinstance(error, OSError) or key in str(error):  # the scheduler passes a worker's KeyError on as text
            return None
        raise
    return answer.get("result")  # a worker that is shutting down sends no result
