"""Write docs/api.md from the public classes' signatures and docstrings: python docs/make_api.py"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, with `import sluicedb as sdb`. `python docs/make_api.py` writes this page from the docstrings.
[`sluicedb.faiss`](faiss.md) has Faiss's names, and [the integrations](integrations.md) have their libraries'.
"""
SECTIONS = {
    "Dense search": ["Index", "Snapshot", "Hits", "Pairs", "Memory", "RowSet", "Searcher", "Segment", "FormatError"],
    "Collections": ["open", "store.collection:Collection", "store.results:Found", "store.results:Records"],
    "Sparse search and text": ["SparseIndex", "TextIndex", "sparse.tokens:Tokenizer"],
    "Approximate search": ["IVFPQ"],
    "Primitives": ["ops.topk", "ops.argmax", "ops.argmin", "ops.column_dot", "ops.csc_matvec", "SparseMatrix"],
    "Many machines": ["cluster:ShardedIndex"],
}


def signature(function: Any) -> str:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def prose(thing: Any) -> str:
    """A docstring on one line, without its examples."""
    return " ".join(re.split(r"\n\s*>>>", thing.__doc__ or "")[0].split())


def members(kind: type, shown: list[type]) -> Iterator[str]:
    """Its own, and those of any base class that has no entry."""
    seen = set()
    for base in kind.__mro__:
        if base in shown or not base.__module__.startswith("sluicedb"):
            continue
        for name, member in vars(base).items():
            if name.startswith("_") or name in seen:
                continue
            seen.add(name)
            if isinstance(member, property | cached_property):
                yield f"- `{name}` {prose(member)}".rstrip()
            elif inspect.isfunction(function := getattr(member, "__func__", member)):
                owner = f"{kind.__name__}." if isinstance(member, classmethod) else ""
                yield f"- `{owner}{name}{signature(function)}` {prose(function)}".rstrip()


def page() -> str:
    parts, things = [INTRODUCTION.rstrip()], {}
    for name in (name for names in SECTIONS.values() for name in names):
        things[name] = resolve_name(f"sluicedb.{name}" if ":" in name else f"sluicedb:{name}")
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            thing, label = things[name], name.partition(":")[2] or f"sdb.{name}"
            made = inspect.isfunction(thing) or name in ("Index", "SparseIndex", "TextIndex", "SparseMatrix")
            parts.append(f"### `{label}{signature(thing) if made or 'Tokenizer' in name else ''}`")
            parts.append(prose(thing))
            if inspect.isclass(thing):
                others = [other for other in things.values() if other is not thing]
                fields = getattr(thing, "_fields", None) or getattr(thing, "__dataclass_fields__", ())
                parts += [f"It has all of `sdb.{base.__name__}`." for base in thing.__bases__ if base in others]
                parts.append(", ".join(f"`{field}`" for field in fields))
                parts.append("\n".join(members(thing, others)))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
