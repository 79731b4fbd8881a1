"""`sluicedb serve`: each subfolder of a folder as a collection over HTTP, on Starlette and Uvicorn.

A request passes `access`, then `limits`, and `service` calls the method that `sluicedb.remote.methods` lists, on a
collection from `tenants`. `app` has the routes, and `running` the socket and the process's start and end.
"""

from importlib import import_module

from sluicedb.core import extras

with extras.importing("server"):
    for _package in "starlette", "uvicorn", "prometheus_client", "msgpack", "urllib3":
        import_module(_package)
