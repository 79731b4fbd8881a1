"""Options for searches and for training."""

import re
from dataclasses import dataclass
from typing import Any

from sluicedb.faiss.common import unsupported
from sluicedb.faiss.selectors import IDSelector


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParameters:
    sel: IDSelector | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParametersPQ(SearchParameters):
    pass


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParametersIVF(SearchParameters):
    """As in Faiss, these take the place of the index's own `nprobe` and `max_codes`, even when left at the defaults."""

    nprobe: int = 1
    max_codes: int = 0
    quantizer_params: SearchParameters | None = None  # a flat quantizer has nothing to tune


@dataclass(slots=True, kw_only=True, eq=False)
class IVFPQSearchParameters(SearchParametersIVF):
    """The two further fields have no effect, since every code of a probed list is scored."""

    polysemous_ht: int = 0
    scan_table_threshold: int = 0


ClusteringInitMethod_RANDOM, ClusteringInitMethod_KMEANS_PLUS_PLUS, ClusteringInitMethod_AFK_MC2 = range(3)


@dataclass(eq=False)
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
    decode_block_size: int = 32768
    use_faster_subsampling: bool = False
    use_super_kmeans: bool = False
    init_method: int = ClusteringInitMethod_RANDOM
    afkmc2_chain_length: int = 50
    early_stop_threshold: float = 0.0
    # Training raises NotImplementedError if one of these is set.
    int_centroids: bool = False
    frozen_centroids: bool = False


class ParameterSpace:
    """Sets `nprobe`, `max_codes`, `ht` or `verbose` by name, through any id map."""

    verbose = 1

    def initialize(self, index: Any) -> None:
        pass

    def set_index_parameter(self, index: Any, name: str, value: float) -> None:
        inner, field = getattr(index, "index", index), "polysemous_ht" if name == "ht" else name
        if name in ("efSearch", "efConstruction"):
            raise unsupported.refusal(f"the parameter {name}", "HNSW")
        if name not in ("nprobe", "max_codes", "ht", "verbose") or not hasattr(inner, field):
            raise RuntimeError(
                f"could not set {name!r} on an {type(inner).__name__}; IVF indexes have 'nprobe' and 'max_codes'"
            )
        if name == "verbose":
            index.verbose = inner.verbose = bool(int(value))
        else:
            setattr(inner, field, 0 if name == "max_codes" and value == float("inf") else int(value))

    def set_index_parameters(self, index: Any, description: str) -> None:
        """Takes a text such as "nprobe=16,max_codes=10000"."""
        for setting in re.findall("[^, ]+", description):
            name, _, value = setting.partition("=")
            try:
                number = float(value)
            except ValueError:
                raise RuntimeError(f"could not read {setting!r} as name=number") from None
            self.set_index_parameter(index, name, number)
