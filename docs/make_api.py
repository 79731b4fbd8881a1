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

Every public name, with `import sluicedb as sdb`. A class with no prefix is one that calls return, and that you need not
import. [`sluicedb.faiss`](faiss.md) has Faiss's names, and [the integrations](integrations.md) have their libraries'.
`python docs/make_api.py` writes this page from the docstrings."""

# Each name is `module:name`, or is in `sluicedb` itself.
SECTIONS = {
    "Dense search": "Index Snapshot Hits Pairs Memory RowSet Searcher Segment core.device:Device FormatError",
    "Collections": "open Collection store.results:Found store.results:Records store.results:Info",
    "Sparse search and text": "SparseIndex TextIndex sparse.tokens:Tokenizer sparse.search:BM25 "
    "sparse.base:SparseMemory",
    "Approximate search": "IVFPQ ivfpq.tuning:Tuning ivfpq.quantiser:Quantiser ivfpq.index:Memory",
    "Primitives": "ops:topk ops:argmax ops:argmin ops:column_dot ops:csc_matvec SparseMatrix reference:search",
    "Many machines": "cluster:ShardedIndex cluster:ShardInfo cluster:ShardLost",
}
PREFIXES = {"ops": "sdb.ops.", "cluster": "sluicedb.cluster.", "reference": "sluicedb.reference."}
CONSTRUCTED = {"Index", "SparseIndex", "TextIndex", "SparseMatrix"}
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


def paragraphs(thing: Any) -> list[str]:
    """Of a docstring, without its examples. One that Python made up from the fields counts as none."""
    text = re.split(r"\n\s*>>>", thing.__doc__ or "")[0]
    made_up = inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")
    return [] if made_up else [" ".join(part.split()) for part in text.split("\n\n")]


def attributes(kind: type) -> Iterator[str]:
    """Its fields, and what its constructor sets."""
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def members(kind: type, others: list[Any]) -> Iterator[str]:
    """Paragraphs on its own members, and on those of any base class that has no entry."""
    bases = [base for base in kind.__mro__ if base not in others and base.__module__.startswith("sluicedb")]
    found: dict[str, Any] = {}
    for base in bases:
        for name, member in [*((name, None) for name in attributes(base)), *vars(base).items()]:
            found.setdefault(name, member)
    plain, rows = [], []
    for name, member in found.items():
        if name.startswith("_"):
            continue
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            owner = f"{kind.__name__}." if isinstance(member, classmethod) else ""
            returned = inspect.get_annotations(function).get("return")
            gives = f" → `{returned.__name__}`" if returned in others else ""
            rows.append((f"`{owner}{name}{signature(function)}`{gives}", paragraphs(function)))
        elif isinstance(member, property | cached_property) and member.__doc__:
            rows.append((f"`{name}`", paragraphs(member)))
        else:
            plain.append(f"`{name}`")
    facts = [f"It has all of `sdb.{base.__name__}`." for base in kind.__bases__ if base in others]
    if plain:
        facts.append(f"Attributes: {', '.join(plain)}.")
    if supported := [words for name, words in PROTOCOLS.items() if name in found]:
        facts.append(f"Supports {', '.join(supported)}.")
    yield " ".join(facts)
    yield "\n".join(f"- {head}: {' '.join(text)}" if any(text) else f"- {head}" for head, text in rows)


def resolve(entry: str) -> tuple[str, Any]:
    """How a user spells it, and the thing."""
    module, _, name = entry.rpartition(":")
    thing = resolve_name(f"sluicedb.{module}:{name}") if module else getattr(sluicedb, name)
    prefix = "sdb." if getattr(sluicedb, name, None) is thing else PREFIXES.get(module, "")
    return prefix + name + (signature(thing) if inspect.isfunction(thing) or name in CONSTRUCTED else ""), thing


def page() -> str:
    sections = {title: [resolve(entry) for entry in entries.split()] for title, entries in SECTIONS.items()}
    things = [thing for section in sections.values() for _, thing in section]
    parts = [INTRODUCTION, " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in sections)]
    for title, section in sections.items():
        parts.append(f"## {title}")
        for label, thing in section:
            parts += [f"### `{label}`", *paragraphs(thing)]
            if inspect.isclass(thing):
                parts += members(thing, [other for other in things if other is not thing])
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
