"""Options for searches and for training."""

from dataclasses import dataclass

from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.selectors import IDSelector, IDSelectorAnd, check_selector

ClusteringInitMethod_RANDOM, ClusteringInitMethod_KMEANS_PLUS_PLUS, ClusteringInitMethod_AFK_MC2 = range(3)


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParameters:
    """The options of one search of a flat index.

    Attributes
    ----------
    sel : IDSelector, optional
        Only vectors whose ids it selects can be hits.
    """

    sel: IDSelector | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParametersPQ(SearchParameters):
    """The options of one search of an `IndexPQ`.

    Attributes
    ----------
    sel : IDSelector, optional
        Only vectors whose ids it selects can be hits.
    """


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParametersIVF(SearchParameters):
    """The options of one search of an IVF index.

    Attributes
    ----------
    sel : IDSelector, optional
        Only vectors whose ids it selects can be hits.
    nprobe, max_codes : int
        As in Faiss, these take the place of the index's own, even when they are left at their defaults.
    quantizer_params : SearchParameters, optional
        Has no effect, since lists are ranked exactly. A search refuses one that has a selector.
    """

    nprobe: int = 1
    max_codes: int = 0
    quantizer_params: SearchParameters | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class IVFPQSearchParameters(SearchParametersIVF):
    """The options of one search of an `IndexIVFPQ`.

    Attributes
    ----------
    sel, nprobe, max_codes, quantizer_params
        As in `SearchParametersIVF`.
    polysemous_ht, scan_table_threshold : int
        Have no effect, since every code of a probed list is scored.
    """

    polysemous_ht: int = 0
    scan_table_threshold: int = 0


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParametersHNSW(SearchParameters):
    """The options of one search of an HNSW index.

    Attributes
    ----------
    sel : IDSelector, optional
        Only vectors whose ids it selects can be hits.
    efSearch, check_relative_distance, bounded_queue
        Have no effect, since the search is exact.
    """

    efSearch: int = 16
    check_relative_distance: bool = True
    bounded_queue: bool = True


@dataclass(slots=True, kw_only=True, eq=False)
class SearchParametersPreTransform(SearchParameters):
    """The options of one search of an `IndexPreTransform`, which also takes those of the index inside it.

    Attributes
    ----------
    sel : IDSelector, optional
        Only vectors whose ids it selects can be hits.
    index_params : SearchParameters, optional
        For the index inside.
    """

    index_params: SearchParameters | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class IndexRefineSearchParameters(SearchParameters):
    """The options of one search of an `IndexRefine`.

    Attributes
    ----------
    sel : IDSelector, optional
        Only vectors whose ids it selects can be hits.
    k_factor : float
        Takes the place of the index's own, even when it is left at its default.
    base_index_params : SearchParameters, optional
        For the base index.
    """

    k_factor: float = 1.0
    base_index_params: SearchParameters | None = None


def selector_of(params: SearchParameters | None) -> IDSelector | None:
    """Check a search's `params`, and join the selectors in them and in the options that they hold."""
    if params is None:
        return None
    if not isinstance(params, SearchParameters):
        raise InputTypeError(f"params must be SearchParameters or SearchParametersIVF, not {type(params).__name__}")
    own = None if params.sel is None else check_selector(params.sel, "params.sel")
    inner = selector_of(getattr(params, "index_params", None) or getattr(params, "base_index_params", None))
    return IDSelectorAnd(own, inner) if own and inner else own or inner


@dataclass(eq=False)
class ClusteringParameters:
    """The options of k-means, which are the `cp` of an IVF index, a `ProductQuantizer` and a `Kmeans`.

    Attributes
    ----------
    niter : int
        Iterations of each run.
    nredo : int
        Runs, of which the one with the best objective is kept.
    seed : int
        Seeds the sample and the first centroids. A negative one gives a different result each time.
    spherical : bool
        Whether centroids are scaled to length 1 and compared by inner product.
    max_points_per_centroid : int
        Training uses a sample of at most this many rows for each centroid.
    min_points_per_centroid, decode_block_size, init_method, afkmc2_chain_length : int
        Have no effect.
    verbose, update_index, check_input_data_for_NaNs, use_faster_subsampling, use_super_kmeans : bool
        Have no effect.
    early_stop_threshold : float
        Has no effect.
    int_centroids, frozen_centroids : bool
        Training raises NotImplementedError if one of these is set.
    """

    niter: int = 25
    nredo: int = 1
    seed: int = 1234
    spherical: bool = False
    max_points_per_centroid: int = 256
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
    int_centroids: bool = False
    frozen_centroids: bool = False
