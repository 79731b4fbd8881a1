"""The factory strings and files of the id maps and of `IndexRefine`. After the header come:

id map    the inner index, a vector of the ids
refine    the base index, the finer index, k_factor
"""

from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.kinds.kind import Kind, Token
from sluicedb.faiss.wrappers.refine import IndexRefine, IndexRefineFlat

ID_MAP_TAGS = {b"IxMp": IndexIDMap, b"IxM2": IndexIDMap2}


def _numbered_index(file: IndexParser, header: IndexHeader, what: str) -> Index:
    """Read an inner index whose ids must be positions."""
    index = file.inner_index(header, what, only=file.tags - set(ID_MAP_TAGS))
    if not all(each._version.own_ids.ids_are_positions for each in stored_indexes(index)):
        raise file.error(f"the ids of {what} are not 0 to ntotal - 1")
    return index


def _make_id_map(token: Token) -> IndexIDMap:
    groups = token.groups
    kind = IndexIDMap2 if (groups["before"] or groups["after"]) == "IDMap2" else IndexIDMap
    return kind(token.build(token.d, groups["inner"]))


def _read_id_map(file: IndexParser, header: IndexHeader) -> IndexIDMap:
    inner = _numbered_index(file, header, "the index inside an id map")
    index = object.__new__(ID_MAP_TAGS[header.tag])._wrap(inner, file.vector((header.ntotal,), "<i8", "id_map"))
    index.own_fields = True
    return index


def _write_id_map(out: IndexSerializer, index: IndexIDMap) -> None:
    out.header(b"IxM2" if isinstance(index, IndexIDMap2) else b"IxMp", index)
    out.index(index.index)
    out.vector(index._mapped_ids(), "<i8")


def _refined(base: Index, finer: Index) -> IndexRefine:
    index = object.__new__(IndexRefineFlat if isinstance(finer, IndexFlat) else IndexRefine)
    IndexRefine.__init__(index, base, finer)
    return index


def _make_refine(token: Token) -> IndexRefine:
    return _refined(token.build(token.d, token.groups["base"]), token.build(token.d, token.groups["finer"] or "Flat"))


def _read_refine(file: IndexParser, header: IndexHeader) -> IndexRefine:
    index = _refined(*(_numbered_index(file, header, what) for what in ("base_index", "refine_index")))
    index.k_factor, index.own_fields = file.unpack("f")[0], True
    return index


def _write_refine(out: IndexSerializer, index: IndexRefine) -> None:
    index._check_in_step()
    out.header(b"IxRF", index)
    out.index(index.base_index)
    out.index(index.refine_index)
    out.pack("f", index.k_factor)


ID_MAP = Kind(
    IndexIDMap, r"(?:(?P<before>IDMap2?),)?(?P<inner>.+)(?(before)|,(?P<after>IDMap2?))", _make_id_map,
    tuple(ID_MAP_TAGS), _read_id_map, _write_id_map,
)  # fmt: skip
REFINE = Kind(
    IndexRefine,
    r"(?P<base>.+),(?:RFlat|Refine\((?P<finer>.+)\))",
    _make_refine,
    (b"IxRF",),
    _read_refine,
    _write_refine,
)
