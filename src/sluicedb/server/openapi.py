"""The OpenAPI description, made from the table of methods and from their signatures and docstrings."""

import inspect
import typing
from types import NoneType
from typing import Any

import sluicedb
from sluicedb.core.arrays import STORAGE
from sluicedb.core.checks import ALL_METRICS, MAX_DIM
from sluicedb.remote.methods import METHODS, STREAMS, TRANSACTION_HEADER, Method
from sluicedb.remote.values import ARRAY_TYPES, JSON, MESSAGEPACK
from sluicedb.server.endpoint import JSON_LINES, STATUSES
from sluicedb.server.tenants import NAME

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _dict(members: Schema) -> Schema:
    return {"type": "object", "additionalProperties": members}


def _object(*required: str, **members: Schema) -> Schema:
    return {"type": "object", "properties": members, "required": list(required), "additionalProperties": False}


def _any(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _labelled(label: str, value: Schema) -> Schema:
    return _object(label, **{label: value})


TEXT, INTEGER, NUMBER, NULL, OBJECT = ({"type": name} for name in ("string", "integer", "number", "null", "object"))
SCALARS = {str: TEXT, int: INTEGER, float: NUMBER, bool: {"type": "boolean"}, NoneType: NULL}
SETTINGS: dict[str, Schema] = {
    "dim": INTEGER | {"minimum": 1, "maximum": MAX_DIM},
    "metric": {"enum": ALL_METRICS},
    "dtype": {"enum": [*STORAGE]},
}
ARRAY: dict[str, Schema] = {
    "dtype": {"enum": ARRAY_TYPES},
    "shape": _list(INTEGER),
    "data": TEXT | {"contentEncoding": "base64"},
}
SCHEMAS = {
    "Id": _any(INTEGER, TEXT, _labelled("$uuid", TEXT | {"format": "uuid"})),
    "Ids": _any(_ref("Id"), _list(_ref("Id")), _ref("Array")),
    "Array": _labelled("$array", _object(*ARRAY, **ARRAY)) | {"description": "Little-endian values, row after row."},
    "Vectors": _any(_list(NUMBER), _list(_any(_list(NUMBER), _ref("Matrix"), NULL)), _ref("Array")),
    "Matrix": _any(_list(_list(NUMBER)), _ref("Array")) | {"description": "A row's or a query's vectors, with multi."},
    "Sparse": _object("indices", "values", indices=_list(INTEGER), values=_list(NUMBER)),
    "Filter": OBJECT | {"description": 'A filter on the metadata, such as {"year": {"$gte": 2020}}.'},
    "VectorField": _labelled("$vector", _object("dim", **SETTINGS, multi={"type": "boolean"})),
    "Answer": _object("result", result={"description": "What the method returns. Hits and rows are lists of objects."}),
    "Error": _object(
        "error", "message", error=TEXT | {"description": "The name of the class."}, message=TEXT, errno=INTEGER
    ),
}
# The parameters that take more than one scalar. The type of any other comes from its annotation.
BY_NAME = {
    **SETTINGS,
    **dict.fromkeys(["exclude", "only"], _ref("Ids")),
    **dict.fromkeys(["vector", "vectors"], _any(_ref("Vectors"), _dict(_any(_ref("Vectors"), NULL)))),
    **dict.fromkeys(["text", "fields"], _any(TEXT, _list(_any(TEXT, NULL)))),
    "ids": _any(_ref("Ids"), _list(OBJECT)),
    "sparse": _any(_ref("Sparse"), _list(_any(_ref("Sparse"), NULL))),
    "metadata": _any(OBJECT, _list(_any(OBJECT, NULL))),
    "where": _any(_ref("Filter"), _list(_any(_ref("Filter"), NULL))),
    "weights": _any(_dict(NUMBER), _list(NUMBER)),
    "kind": _any(TEXT, _ref("VectorField")),
    "batches": _list({"type": "array"}),
}
PATH_PARAMETERS = [
    {"name": "collection", "in": "path", "required": True, "schema": TEXT | {"pattern": f"^{NAME}$"}},
    {"name": TRANSACTION_HEADER, "in": "header", "schema": TEXT, "description": "The id that `begin` returned."},
]
REPORTS = {
    "/health": "200 while the process answers.",
    "/ready": "200 once the kernels are compiled, and 503 until then.",
    "/metrics": "Prometheus metrics.",
}


def describe() -> Schema:
    """The whole document."""
    paths = {f"/{{collection}}/{name}": {"post": _operation(method)} for name, method in METHODS.items()}
    for path, summary in REPORTS.items():
        responses = {"200": {"description": summary}, "default": {"description": "An error."}}
        paths[path] = {"get": {"operationId": path[1:], "summary": summary, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "sluicedb", "version": sluicedb.__version__},
        "paths": paths,
        "components": {"schemas": SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }


def _operation(method: Method) -> Schema:
    required = [name for name, parameter in method.parameters.items() if parameter.default is parameter.empty]
    members = {name: _parameter(method, parameter) for name, parameter in method.parameters.items()}
    answer = {JSON_LINES: {}} if method.name in STREAMS else {JSON: {"schema": _ref("Answer")}}
    responses = {"200": {"description": "The result.", "content": answer | {MESSAGEPACK: {}}}}
    for status in sorted(set(STATUSES.values())):
        responses[str(status)] = {"description": "An error.", "content": {JSON: {"schema": _ref("Error")}}}
    summary, _, rest = method.doc.partition("\n\n")
    return {
        "operationId": method.name,
        "summary": summary,
        "description": rest,
        "parameters": PATH_PARAMETERS,
        "requestBody": {"required": bool(required), "content": {JSON: {"schema": _object(*required, **members)}}},
        "responses": responses,
    }


def _parameter(method: Method, parameter: inspect.Parameter) -> Schema:
    if (method.name, parameter.name) == ("open", "vectors"):
        return _dict(_ref("VectorField"))
    kinds = typing.get_args(parameter.annotation) or [parameter.annotation]
    if all(kind in SCALARS for kind in kinds):
        schema = _any(*(SCALARS[kind] for kind in kinds)) if len(kinds) > 1 else SCALARS[kinds[0]]
    elif (schema := BY_NAME.get(parameter.name, {})) and parameter.default is None:
        schema = _any(schema, NULL)
    return schema if parameter.default in (None, parameter.empty) else schema | {"default": parameter.default}
