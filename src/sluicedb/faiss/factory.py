"""Make an index from one of Faiss's factory strings."""

import re
from typing import Any

from sluicedb.faiss.common import unsupported
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.ivf import IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.pq import IndexPQ

GRAMMAR = re.compile(
    r"(?:(?P<before>IDMap2?),)?"
    r"(?:IVF(?P<nlist>\d{1,12})(?P<unit>[kM]?)(?:\(Flat\))?,)?"
    r"(?:Flat|PQ(?P<M>\d{1,12})(?:x(?P<nbits>\d{1,12}))?(?P<plain>np)?)"
    r"(?(before)|(?:,(?P<after>IDMap2?))?)",
    re.ASCII,
)
UNITS = {"": 1, "k": 2**10, "M": 2**20}


def index_factory(d: int, description: str, metric: int = METRIC_L2) -> Any:
    """An empty index, such as "Flat", "PQ16x4", "IVF1k,Flat" or "IDMap,IVF256,PQ32"."""
    parts = GRAMMAR.fullmatch(description)
    if parts is None:
        raise _not_understood(description)
    codes = (int(parts["M"]), int(parts["nbits"] or 8)) if parts["M"] else None
    index: IndexFlat | IndexPQ | IndexIVFFlat | IndexIVFPQ
    if parts["nlist"]:
        lists = IndexFlat(d, metric), d, int(parts["nlist"]) * UNITS[parts["unit"]]
        index = IndexIVFPQ(*lists, *codes, metric) if codes else IndexIVFFlat(*lists, metric)
    else:
        index = IndexPQ(d, *codes, metric) if codes else IndexFlat(d, metric)
    if isinstance(index, IndexPQ | IndexIVFPQ):
        index.do_polysemous_training = not parts["plain"]
    index.own_fields = bool(parts["nlist"])
    if not (wrapper := parts["before"] or parts["after"]):
        return index
    mapped = {"IDMap": IndexIDMap, "IDMap2": IndexIDMap2}[wrapper](index)
    mapped.own_fields = True
    return mapped


def _not_understood(description: str) -> RuntimeError:
    for part in description[:200].split(","):
        if unsupported.nearest(part):
            return unsupported.refusal(f"{part!r}, which the factory string {description[:200]!r} asks for", part)
    return RuntimeError(
        f"could not parse the factory string {description[:200]!r}; sluicedb.faiss knows 'Flat', 'PQ<M>[x<nbits>]', "
        "either of those after 'IVF<nlist>,', and any of them with 'IDMap' or 'IDMap2' before or after"
    )
