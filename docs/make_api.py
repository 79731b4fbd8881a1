"""Write docs/api.md from the public classes' signatures and docstrings: python docs/make_api.py"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import sluicedb

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, with `import sluicedb as sdb`.
[`sluicedb.faiss`](faiss.md) has Faiss's names, and [the integrations](integrations.md) have their libraries'.
`python docs/make_api.py` writes this page from the docstrings."""

# Each name is `module:name`, or is in `sluicedb` itself.
SECTIONS = {
    "Dense search": "Index Snapshot Hits RangeHits Pairs Duplicates Memory RowSet SameLabel Searcher Segment Device",
    "Collections": "open connect Collection Vector Found Hit Records Record Graph Info",
    "Several vectors for each document": "MultiVectorIndex",
    "Sparse search and text": "SparseIndex TextIndex Tokenizer BM25 SparseMemory",
    "Approximate search": "IVFPQ Tuning Quantiser IVFPQMemory",
    "Clustering": "kmeans Clusters",
    "Primitives": "ops:topk ops:argmax ops:argmin ops:column_dot ops:csc_matvec SparseMatrix reference:search",
    "Many machines": "cluster:ShardedIndex cluster:ShardInfo cluster:ShardLost",
}
PREFIXES = {"ops": "sdb.ops.", "cluster": "sluicedb.cluster.", "reference": "sluicedb.reference."}
CONSTRUCTED = {"Index", "MultiVectorIndex", "SparseIndex", "TextIndex", "SparseMatrix"}
PROTOCOLS = {
    "__call__": "calls",
    "__len__": "`len`",
    "__contains__": "`in`",
    "__iter__": "`for`",
    "__enter__": "`with`",
}


def signature(function: Any) -> str:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def parse(thing: Any) -> tuple[list[str], dict[str, list[tuple[str, str]]]]:
    """A NumPy-style docstring's paragraphs, and the entries of each section: a heading line and the text under it."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if inspect.isclass(thing) and text.startswith(f"{thing.__name__}("):  # Python made it up from the fields
        text = ""
    summary, *rest = re.split(r"^(\w[\w ]*)\n---+\n", text, flags=re.MULTILINE)
    sections = {
        title: [
            (head, " ".join(more.split())) for head, more in re.findall(r"^(\S.*)((?:\n +.*)*)", body, re.MULTILINE)
        ]
        for title, body in zip(rest[::2], rest[1::2], strict=True)
        if title != "Examples"
    }
    return [" ".join(part.split()) for part in summary.split("\n\n")], sections


def describe(thing: Any) -> Iterator[str]:
    """A docstring as Markdown: its paragraphs, then a list of its parameters, attributes, result and errors."""
    paragraphs, sections = parse(thing)
    yield from paragraphs
    lines = []
    for title, entries in sections.items():
        for head, text in entries:
            names, _, kind = head.partition(" : ")
            if kind or title in ("Parameters", "Attributes", "Raises"):
                head = ", ".join(f"`{name}`" for name in names.split(", ")) + (f" ({kind})" if kind else "")
            verb = "" if title in ("Parameters", "Attributes") else f"{title} "
            lines.append(f"- {verb}{head}{'.' if not text else ':'} {text}".rstrip())
    yield "\n".join(lines)


def attributes(kind: type) -> Iterator[str]:
    """Its fields, and what its constructor sets."""
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def members(kind: type, others: list[Any]) -> dict[str, Any]:
    """Its own members, and those of any base class that has no entry. A plain attribute maps to None."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if base.__module__.startswith("sluicedb") and not any(
            base in other.__mro__ for other in listed_bases(kind, others)
        ):
            for name, member in [*((name, None) for name in attributes(base)), *vars(base).items()]:
                found.setdefault(name, member)
    return {name: member for name, member in found.items() if name.startswith("_") or not wraps_built_in(member)}


def wraps_built_in(member: object) -> bool:
    """Whether a method is one of a built-in base class, such as `list.append`, behind a wrapper."""
    return isinstance(getattr(member, "__wrapped__", None), type(list.append))


def listed_bases(kind: type, others: list[Any]) -> list[type]:
    return [base for base in kind.__bases__ if base in others]


def describe_members(kind: type, others: list[Any]) -> Iterator[str]:
    """A class's properties as a list, and then a heading for each method."""
    found, properties, methods = members(kind, others), [], []
    documented = {name for head, _ in parse(kind)[1].get("Attributes", []) for name in head.split(" : ")[0].split(", ")}
    for name, member in found.items():
        if name.startswith("_") or name in documented:
            continue
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            methods += [f"#### `{kind.__name__}.{name}{signature(function)}`", *describe(function)]
        elif isinstance(member, property | cached_property) and member.__doc__:
            properties.append(f"- `{name}`: {' '.join(parse(member)[0])}")
        else:
            properties.append(f"- `{name}`")
    facts = [f"It has all of `sdb.{base.__name__}`." for base in listed_bases(kind, others)]
    if supported := [words for name, words in PROTOCOLS.items() if name in found]:
        facts.append(f"Supports {', '.join(supported)}.")
    yield from ("\n".join(properties), " ".join(facts), *methods)


def errors() -> str:
    """A table of the error classes."""
    rows = ["| Class | Is also | Raised when |", "|---|---|---|"]
    for name in sluicedb.__all__:
        if inspect.isclass(kind := getattr(sluicedb, name)) and issubclass(kind, Exception):
            bases = ", ".join(f"`{base.__name__}`" for base in kind.__bases__)
            rows.append(f"| `sdb.{name}` | {bases} | {parse(kind)[0][0]} |")
    return "\n".join(rows)


def resolve(entry: str) -> tuple[str, Any]:
    """How a user spells it, and the thing."""
    module, _, name = entry.rpartition(":")
    thing = resolve_name(f"sluicedb.{module}:{name}") if module else getattr(sluicedb, name)
    prefix = "sdb." if getattr(sluicedb, name, None) is thing else PREFIXES.get(module, "")
    return prefix + name + (signature(thing) if inspect.isfunction(thing) or name in CONSTRUCTED else ""), thing


def page() -> str:
    sections = {title: [resolve(entry) for entry in entries.split()] for title, entries in SECTIONS.items()}
    things = [thing for section in sections.values() for _, thing in section]
    parts = [
        INTRODUCTION,
        " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in [*sections, "Errors"]),
    ]
    for title, section in sections.items():
        parts.append(f"## {title}")
        for label, thing in section:
            parts += [f"### `{label}`", *describe(thing)]
            if inspect.isclass(thing):
                parts += describe_members(thing, [other for other in things if other is not thing])
    return "\n\n".join(filter(None, [*parts, "## Errors", errors()])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
