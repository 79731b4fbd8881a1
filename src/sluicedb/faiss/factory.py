"""Make and tune an index from Faiss's strings, such as "IVF256,PQ32" and "nprobe=16"."""

import re
from collections.abc import Iterator, Sequence

from sluicedb.core.errors import InputTypeError
from sluicedb.faiss import kinds
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.hnsw import IndexHNSW
from sluicedb.faiss.ivf_base import IndexIVF
from sluicedb.faiss.kinds.kind import Kind, Token

MAX_LENGTH = 200  # of a factory string
KNOWN = (
    "'Flat', 'PQ<M>' and 'SQ8', alone or after 'IVF<nlist>,' or 'HNSW<M>,', with 'IDMap,' and transforms such as "
    "'PCA<d>,' before, and ',RFlat' after"
)
# The attribute that each of `ParameterSpace`'s names sets.
PARAMETERS = {
    "nprobe": "nprobe", "max_codes": "max_codes", "ht": "polysemous_ht", "k_factor_rf": "k_factor",
    "efSearch": "efSearch", "efConstruction": "efConstruction", "verbose": "verbose",
}  # fmt: skip


def index_factory(d: int, description: str, metric: int = METRIC_L2) -> Index:
    """Make an empty index from a factory string.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    description : str
        Such as "Flat", "PQ16x4", "IDMap,HNSW32" or "OPQ16,IVF1k,PQ16,RFlat".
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
    return build_index(kinds.KINDS, d, description, metric, KNOWN)


def build_index(registry: Sequence[Kind], d: int, description: str, metric: int, known: str) -> Index:
    """Give a factory string to the first kind whose pattern matches it. `known` describes the patterns in an error."""
    shown = arguments.require_attribute(description, "encode", "description", "text")[:MAX_LENGTH]

    def build(width: int, text: str) -> Index:
        for kind in registry if shown == description else ():
            if groups := re.fullmatch(kind.pattern, text, re.ASCII):
                index = kind.make(Token(groups, width, metric, build))
                index.own_fields = any(each is not index for each in _tunable(index))
                return index
        for token in filter(unsupported.alternative, text[:MAX_LENGTH].split(",")):
            raise unsupported.error(f"{token!r}, which the factory string {shown!r} asks for", token)
        raise FaissError(f"could not parse the factory string {shown!r}; sluicedb.faiss knows {known}")

    d, metric = arguments.positive(d, "d"), arguments.metric_type(metric)
    try:
        return build(d, description)
    except InputTypeError as error:  # from a wrapper that cannot hold what follows it
        raise FaissError(f"could not parse the factory string {shown!r}: {error}") from None


def _tunable(index: Index) -> Iterator[object]:
    """An index and everything in it that has options."""
    for each in index._walk():
        yield each
        if isinstance(each, IndexHNSW):
            yield each.hnsw
        if isinstance(each, IndexIVF):
            yield from _tunable(each.quantizer)


class ParameterSpace:
    """Sets an index's search options by name, through any wrappers."""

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
        name : {"nprobe", "max_codes", "k_factor_rf", "efSearch", "efConstruction", "ht", "verbose"}
            Those of HNSW may follow "quantizer_".
        value : float
            An infinite `max_codes` means no limit.

        Raises
        ------
        RuntimeError
            If the index has no such option.
        """
        text = arguments.require_attribute(name, "encode", "name", "text")
        field = PARAMETERS.get(text.removeprefix("quantizer_") if text.startswith("quantizer_ef") else text)
        if not (owners := [each for each in _tunable(check_index(index)) if field and hasattr(each, field)]):
            raise FaissError(
                f"could not set {name!r} on an {type(index).__name__}; IVF indexes have 'nprobe' and 'max_codes'"
            )
        number = 0 if name == "max_codes" and value == float("inf") else arguments.truncate(value, name)
        for owner in owners:
            setattr(
                owner, str(field), value if name == "k_factor_rf" else bool(number) if name == "verbose" else number
            )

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
