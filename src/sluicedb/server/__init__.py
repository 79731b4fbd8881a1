"""`sluicedb serve`: each subfolder of a folder as a collection over HTTP, on Starlette and Uvicorn.

A request passes `access`, then `limits`, and `service` calls the method that `sluicedb.remote.methods` lists, on a
collection from `tenants`. `app` has the routes, and `running` the socket and the process's start and end.
"""
