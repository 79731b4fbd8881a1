"""Convert LlamaIndex's nodes to a collection's rows and back, and its filters to `where`."""

from collections.abc import Sequence
from typing import Any

from sluicedb.core import extras
from sluicedb.core.errors import InputError
from sluicedb.store.query.filters import Lenient
from sluicedb.store.query.results import Found, Records

with extras.importing("llamaindex"):
    from llama_index.core.schema import BaseNode, MetadataMode, TextNode
    from llama_index.core.vector_stores.types import FilterCondition, FilterOperator, MetadataFilter, MetadataFilters
    from llama_index.core.vector_stores.utils import metadata_dict_to_node, node_to_metadata_dict

SOURCE_FIELD = "_ref_doc_id"  # the id of a node's document; a node's own metadata may use LlamaIndex's names for it
OPERATORS = {
    FilterOperator.EQ: "$eq",
    FilterOperator.NE: "$ne",
    FilterOperator.GT: "$gt",
    FilterOperator.GTE: "$gte",
    FilterOperator.LT: "$lt",
    FilterOperator.LTE: "$lte",
    FilterOperator.IN: "$in",
    FilterOperator.NIN: "$nin",
    FilterOperator.ANY: "$in",
    FilterOperator.CONTAINS: "$contains",
    FilterOperator.TEXT_MATCH: "$contains",
}
EVERY_ROW = {SOURCE_FIELD: {"$nin": list[str]()}}


def to_metadata(node: BaseNode) -> dict[str, Any]:
    """A node's own metadata, and beside it the rest of the node as LlamaIndex serialises it."""
    fields = node_to_metadata_dict(node, remove_text=isinstance(node, TextNode))
    own = node.model_dump(mode="json", include={"metadata"})["metadata"]
    names = {name: own[name] for name in ("doc_id", "document_id", "ref_doc_id") if name in own}
    return fields | names | {SOURCE_FIELD: node.ref_doc_id}


def to_text(node: BaseNode) -> str:
    return node.get_content(MetadataMode.NONE)


def to_nodes(rows: Found | Records) -> list[BaseNode]:
    """Make a node of each row. One that LlamaIndex did not write becomes a TextNode."""
    nodes: list[BaseNode] = []
    for name, text, metadata in zip(rows.ids, rows.text, rows.metadata, strict=True):
        node = metadata_dict_to_node(metadata) if "_node_content" in metadata else TextNode(metadata=metadata)
        if isinstance(node, TextNode):
            node.text = text or ""
        node.id_ = str(name)
        nodes.append(node)
    return nodes


def to_where(filters: MetadataFilters | None, doc_ids: Sequence[str] | None = None) -> Lenient | None:
    """Make one `where` of filters and the ids of documents. A field that no node has yet is missing, not an error."""
    clauses = [_group(filters)] if filters and filters.filters else []
    clauses += [{SOURCE_FIELD: {"$in": doc_ids}}] if doc_ids else []
    return Lenient({"$and": clauses}) if clauses else None


def _group(group: MetadataFilters) -> dict[str, Any]:
    clauses = [_group(each) if isinstance(each, MetadataFilters) else _test(each) for each in group.filters]
    if not clauses:
        return EVERY_ROW
    if group.condition == FilterCondition.NOT:
        return {"$not": {"$or": clauses}}
    return {"$or" if group.condition == FilterCondition.OR else "$and": clauses}


def _test(test: MetadataFilter) -> dict[str, Any]:
    if test.key.startswith("$"):
        raise InputError(f"a filter's key cannot start with $, as {test.key!r:.60} does")
    if test.operator == FilterOperator.ALL:
        values = test.value if isinstance(test.value, list) else [test.value]
        return {"$and": [{test.key: {"$contains": value}} for value in values] or [{test.key: {"$exists": True}}]}
    if test.operator == FilterOperator.IS_EMPTY:
        return {test.key: {"$empty": True}}
    if test.operator not in OPERATORS:
        known = ", ".join(each.name for each in (*OPERATORS, FilterOperator.ALL, FilterOperator.IS_EMPTY))
        raise InputError(f"the store has no filter operator {test.operator.name}; it has {known}")
    return {test.key: {OPERATORS[test.operator]: test.value}}
