"""Options for searches and for training."""

import re
from dataclasses import dataclass
from typing import Any

from sluicedb.faiss import absent, arguments
from sluicedb.faiss.selectors import IDSelector


@dataclass(slots=True, kw_only=True)
class SearchParameters:
    sel: IDSelector | None = None


@dataclass(slots=True, kw_only=True)
class SearchParametersPQ(SearchParameters):
    pass


@dataclass(slots=True, kw_only=True)
class SearchParametersIVF(SearchParameters):
    """As in Faiss, these take the place of the index's own `nprobe` and `max_codes`, even when left at the defaults."""

    nprobe: int = 1
    max_codes: int = 0


@dataclass(slots=True)
class ClusteringParameters:
    niter: int = 25
    nredo: int = 1
    seed: int = 1234
    spherical: bool = False
    max_points_per_centroid: int = 256
    # These have no effect.
    min_points_per_centroid: int = 39
    verbose: bool = False
    update_index: bool = False
    check_input_data_for_NaNs: bool = True


class ParameterSpace:
    """Sets `nprobe` or `max_codes` by name, through any id map."""

    def initialize(self, index: Any) -> None:
        pass

    def set_index_parameter(self, index: Any, name: str, value: float) -> None:
        inner = getattr(index, "index", index)
        if name in ("efSearch", "efConstruction"):
            raise absent.refusal(f"the parameter {name}", "HNSW")
        if name not in ("nprobe", "max_codes", "verbose") or not hasattr(inner, name):
            raise RuntimeError(
                f"could not set {name!r} on an {type(inner).__name__}; IVF indexes have 'nprobe' and 'max_codes'"
            )
        number = 0 if name == "max_codes" and value == float("inf") else int(value)
        setattr(inner, name, arguments.count(number, name) if name == "nprobe" else number)

    def set_index_parameters(self, index: Any, description: str) -> None:
        """Takes a text such as "nprobe=16,max_codes=10000"."""
        for setting in re.findall("[^, ]+", description):
            name, _, value = setting.partition("=")
            try:
                number = float(value)
            except ValueError:
                raise RuntimeError(f"could not read {setting!r} as name=number") from None
            self.set_index_parameter(index, name, number)
