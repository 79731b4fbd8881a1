"""The factory strings and files of `IndexPreTransform` and the transforms.

After the index's header come the number of transforms, each transform, and the inner index. A transform is a tag, the
fields below, and `SHAPE`:

    matrix       have_bias, vectors of A and of b
    PCA          `PCA_FIELDS`, vectors of the mean, the eigenvalues and the axes, and then as a matrix
    remapping    a vector of the map
    normalising  the norm
    centring     a vector of the mean
"""

import re
from collections.abc import Callable

import numpy as np

from sluicedb.faiss.common import arguments
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.kinds.kind import NUMBER, Kind, Token
from sluicedb.faiss.transforms.basic import (
    CenteringTransform,
    Floats,
    NormalizationTransform,
    RemapDimensionsTransform,
    VectorTransform,
    shaped,
)  # fmt: skip
from sluicedb.faiss.transforms.linear import LinearTransform, OPQMatrix, PCAMatrix, RandomRotationMatrix
from sluicedb.faiss.wrappers.pre_transform import MAX_TRANSFORMS, IndexPreTransform

SHAPE = "iiB"  # d_in, d_out, is_trained
PCA_FIELDS = "ffBi"  # eigen_power, epsilon, random_rotation, balanced_bins
OLD_PCA_FIELDS = "fBi"  # under the tag "PcAm", without epsilon

# Each factory token, with a function from `d` and the token's groups to the transform.
TOKENS: dict[str, Callable[..., VectorTransform]] = {
    f"PCA(W?)(R?)({NUMBER})": lambda d, white, rotate, out: PCAMatrix(d, int(out), -0.5 if white else 0.0, rotate),
    f"OPQ({NUMBER})(?:_({NUMBER}))?": lambda d, parts, out: OPQMatrix(d, int(parts), int(out or d)),
    f"RR({NUMBER})?": lambda d, out: RandomRotationMatrix(d, int(out or d)),
    "L2[nN]orm": NormalizationTransform,
    f"Pad({NUMBER})": lambda d, out: RemapDimensionsTransform(d, max(d, int(out)), uniform=False),
}


def _make(token: Token) -> IndexPreTransform:
    name = token.groups["first"]
    transform = next(make(token.d, *m.groups()) for each, make in TOKENS.items() if (m := re.fullmatch(each, name)))
    inner = token.build(transform.d_out, token.groups["inner"])
    index = inner if isinstance(inner, IndexPreTransform) else IndexPreTransform(inner)
    index.prepend_transform(transform)
    return index


def _floats(file: IndexParser, what: str) -> Floats:
    return arguments.finite(file.any_vector("<f4", what), what)


def _read_matrix(file: IndexParser, make: Callable[[int, int], LinearTransform]) -> LinearTransform:
    have_bias, matrix, bias = file.unpack("B")[0], _floats(file, "A"), _floats(file, "b")
    d_in, d_out, trained = file.unpack(SHAPE)
    transform = make(d_in, d_out)
    transform._matrix, transform._bias = matrix, bias
    transform.have_bias, transform.is_trained = bool(have_bias), bool(trained)
    if trained:
        shaped(matrix, (d_out, d_in), "A")
        transform._offset()
    return transform


def _read_pca(file: IndexParser, fields: str) -> LinearTransform:
    power, *epsilon, rotate, bins = file.unpack(fields)
    learned = [_floats(file, what) for what in ("the mean", "the eigenvalues", "the axes")]

    def make(d_in: int, d_out: int) -> PCAMatrix:
        pca = PCAMatrix(d_in, d_out, power, rotate)
        pca._mean, pca._eigenvalues, pca._axes = learned
        pca.epsilon, pca.balanced_bins = sum(epsilon), bins
        return pca

    return _read_matrix(file, make)


def read_transform(file: IndexParser) -> VectorTransform:
    tag = file.tag()
    if tag in (b"Pcam", b"PcAm"):
        return _read_pca(file, PCA_FIELDS if tag == b"Pcam" else OLD_PCA_FIELDS)
    if tag in (b"LTra", b"rrot"):
        return _read_matrix(file, LinearTransform if tag == b"LTra" else RandomRotationMatrix)
    transform: VectorTransform
    if tag == b"RmDT":
        sources, (d_in, d_out, _) = file.any_vector("<i4", "the map"), file.unpack(SHAPE)
        transform = RemapDimensionsTransform(d_in, d_out, sources)
    elif tag == b"VNrm":
        norm, d_in, d_out, _ = file.unpack(f"f{SHAPE}")
        transform = NormalizationTransform(d_in, norm)
    elif tag == b"VCnt":
        mean, (d_in, d_out, trained) = _floats(file, "the mean"), file.unpack(SHAPE)
        transform = CenteringTransform(d_in)
        if trained:
            transform._mean, transform.is_trained = shaped(mean, (d_in,), "mean"), True
    else:
        raise file.tag_error(tag, "a transform")
    file.expect("a transform's d_out", d_out, transform.d_out)
    return transform


def write_transform(out: IndexSerializer, transform: VectorTransform) -> None:
    vectors: list[Floats] = []
    if isinstance(transform, PCAMatrix):
        options = transform.eigen_power, transform.epsilon, transform.random_rotation, transform.balanced_bins
        out.pack(f"4s{PCA_FIELDS}", b"Pcam", *options)
        vectors = [transform._mean, transform._eigenvalues, transform._axes]
    elif isinstance(transform, LinearTransform):
        out.write(b"rrot" if isinstance(transform, RandomRotationMatrix) else b"LTra")
    elif isinstance(transform, RemapDimensionsTransform):
        out.write(b"RmDT")
        out.vector(np.asarray(transform.map), "<i4")
    elif isinstance(transform, CenteringTransform):
        out.write(b"VCnt")
        vectors = [transform._mean]
    else:
        assert isinstance(transform, NormalizationTransform)
        out.pack("4sf", b"VNrm", transform.norm)
    for vector in vectors:
        out.vector(vector, "<f4")
    if isinstance(transform, LinearTransform):
        out.pack("B", transform.have_bias)
        out.vector(transform._matrix, "<f4")
        out.vector(transform._bias, "<f4")
    out.pack(SHAPE, transform.d_in, transform.d_out, transform.is_trained)


def _read(file: IndexParser, header: IndexHeader) -> IndexPreTransform:
    if not 0 <= (count := file.unpack("i")[0]) <= MAX_TRANSFORMS:
        raise file.error(f"it has {count:,} transforms in a chain, and the limit is {MAX_TRANSFORMS}")
    chain = [read_transform(file) for _ in range(count)]
    index = IndexPreTransform(file.index("the index behind a transform"))
    for transform in reversed(chain):
        index.prepend_transform(transform)
    file.expect("(d, ntotal) of the transformed index", (index.d, index.ntotal), (header.d, header.ntotal))
    index.own_fields = True
    return index


def _write(out: IndexSerializer, index: IndexPreTransform) -> None:
    out.header(b"IxPT", index)
    out.pack("i", len(index._chain))
    for transform in index._chain:
        write_transform(out, transform)
    out.index(index.index)


PRE_TRANSFORM = Kind(
    IndexPreTransform, f"(?P<first>{'|'.join(TOKENS)}),(?P<inner>.+)", _make, (b"IxPT",), _read, _write
)
