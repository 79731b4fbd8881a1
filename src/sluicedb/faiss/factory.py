"""Make and tune an index from Faiss's strings, such as "IVF256,PQ32" and "nprobe=16"."""

import re

from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.ivf import IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.pq import IndexPQ

GRAMMAR = re.compile(
    r"(?:(?P<map_before>IDMap2?),)?"
    r"(?:IVF(?P<nlist>\d{1,12})(?P<unit>[kM]?)(?:\(Flat\))?,)?"
    r"(?:Flat|PQ(?P<M>\d{1,12})(?:x(?P<nbits>\d{1,12}))?(?P<not_polysemous>np)?)"
    r"(?(map_before)|(?:,(?P<map_after>IDMap2?))?)",
    re.ASCII,
)
UNITS = {"": 1, "k": 2**10, "M": 2**20}


def index_factory(d: int, description: str, metric: int = METRIC_L2) -> Index:
    """Make an empty index from a factory string.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    description : str
        Such as "Flat", "PQ16x4", "IVF1k,Flat" or "IDMap,IVF256,PQ32".
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}

    Returns
    -------
    Index

    Raises
    ------
    NotImplementedError
        If the string asks for a kind that only Faiss has.
    RuntimeError
        If it cannot be parsed.
    """
    parts = GRAMMAR.fullmatch(arguments.require_attribute(description, "encode", "description", "text"))
    if parts is None:
        shown = description[:200]
        for token in filter(unsupported.alternative, shown.split(",")):
            raise unsupported.error(f"{token!r}, which the factory string {shown!r} asks for", token)
        raise FaissError(
            f"could not parse the factory string {shown!r}; sluicedb.faiss knows 'Flat', 'PQ<M>[x<nbits>]', "
            "either of those after 'IVF<nlist>,', and any of them with 'IDMap' or 'IDMap2' before or after"
        )
    pq = (int(parts["M"]), int(parts["nbits"] or 8)) if parts["M"] else None
    index: Index
    if parts["nlist"]:
        ivf = IndexFlat(d, metric), d, int(parts["nlist"]) * UNITS[parts["unit"]]
        index = IndexIVFPQ(*ivf, *pq, metric) if pq else IndexIVFFlat(*ivf, metric)
        index.own_fields = True
    else:
        index = IndexPQ(d, *pq, metric) if pq else IndexFlat(d, metric)
    if isinstance(index, IndexPQ | IndexIVFPQ):
        index.do_polysemous_training = not parts["not_polysemous"]
    if id_map := parts["map_before"] or parts["map_after"]:
        index = IndexIDMap2(index) if id_map == "IDMap2" else IndexIDMap(index)
        index.own_fields = True
    return index


class ParameterSpace:
    """Sets an index's search options by name, through any id map."""

    verbose = 1

    def initialize(self, index: Index) -> None:
        """Has no effect.

        Parameters
        ----------
        index : Index
        """

    def set_index_parameter(self, index: Index, name: str, value: float) -> None:
        """Set one option.

        Parameters
        ----------
        index : Index
        name : {"nprobe", "max_codes", "ht", "verbose"}
        value : float
            An infinite `max_codes` means no limit.

        Raises
        ------
        RuntimeError
            If the index has no such option.
        """
        inner, field = check_index(index)._inner, "polysemous_ht" if name == "ht" else name
        if name in ("efSearch", "efConstruction"):
            raise unsupported.error(f"the parameter {name}", "HNSW")
        if name not in ("nprobe", "max_codes", "ht", "verbose") or not hasattr(inner, field):
            raise FaissError(
                f"could not set {name!r} on an {type(inner).__name__}; IVF indexes have 'nprobe' and 'max_codes'"
            )
        number = 0 if name == "max_codes" and value == float("inf") else arguments.truncate(value, name)
        if name == "verbose":
            index.verbose = inner.verbose = bool(number)
        else:
            setattr(inner, field, number)

    def set_index_parameters(self, index: Index, description: str) -> None:
        """Set several options.

        Parameters
        ----------
        index : Index
        description : str
            Such as "nprobe=16,max_codes=10000".

        Raises
        ------
        RuntimeError
            If the text cannot be parsed, or the index has no such option.
        """
        for setting in re.findall("[^, ]+", arguments.require_attribute(description, "encode", "description", "text")):
            name, _, value = setting.partition("=")
            try:
                number = float(value)
            except ValueError:
                raise FaissError(f"could not read {setting!r} as name=number") from None
            self.set_index_parameter(index, name, number)
