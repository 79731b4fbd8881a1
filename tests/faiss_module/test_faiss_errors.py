"""Every error is a SluiceError, and also of the type that Faiss raises. Public callables are typed and described."""

import inspect
import re
from typing import Any

import numpy as np
import pytest

import sluicedb.faiss as faiss
from sluicedb import SluiceError

ROW = np.zeros((1, 4), np.float32)
MISTAKES = {
    AssertionError: [lambda flat: flat.add(ROW[:, :3]), lambda flat: flat.search(ROW, 0)],
    AttributeError: [
        lambda flat: faiss.fvec_madd,
        lambda flat: faiss.contrib.ondisk._private,
        lambda flat: faiss.Kmeans(4, 2, n_iter=3),
        lambda flat: flat.search(ROW, 1, D=[[0.0]]),
        lambda flat: faiss.BufferedIOReader(None),
    ],
    FileNotFoundError: [lambda flat: faiss.read_index("missing.faiss")],
    NotImplementedError: [
        lambda flat: faiss.IndexNSGFlat(4, 32),
        lambda flat: faiss.deserialize_index(b"INSf"),
        lambda flat: faiss.IDSelector().is_member(0),
        lambda flat: faiss.IOReader().read_bytes(1),
    ],
    OverflowError: [lambda flat: flat.reconstruct(2**70)],
    RuntimeError: [
        lambda flat: flat.reconstruct(5),
        lambda flat: flat.add_with_ids(ROW, [7]),
        lambda flat: flat.merge_from(flat),
        lambda flat: faiss.IndexPQ(4, 2, 4).add(ROW),
        lambda flat: faiss.index_factory(4, "nonsense"),
        lambda flat: faiss.deserialize_index(b"????"),
        lambda flat: faiss.read_index("missing.faiss"),
    ],
    TypeError: [
        lambda flat: faiss.Index(),
        lambda flat: faiss.IndexFlat(4, "l2"),
        lambda flat: faiss.index_factory(4, None),
        lambda flat: flat.reconstruct(0.5),
        lambda flat: flat.remove_ids([0.5]),
        lambda flat: faiss.deserialize_index("text"),
        lambda flat: faiss.PyCallbackIDSelector({1, 2}),
        lambda flat: faiss.Kmeans(4, 1, niter=2.5).train(np.eye(4)),
        lambda flat: faiss.normalize_L2(np.zeros((1, 4))),
    ],
    ValueError: [
        lambda flat: faiss.normalize_L2(np.broadcast_to(ROW, (2, 4))),
        lambda flat: faiss.IDSelectorBatch(-1, []),
    ],
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_raises_a_sluice_error_of_faiss_s_type(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mistake in MISTAKES[kind]:
        with pytest.raises(kind) as raised:
            mistake(faiss.IndexFlatL2(4))
        assert isinstance(raised.value, SluiceError), inspect.getsource(mistake)


def public_callables():
    """Each function and method with itself, and each constructor with its class, which holds its docstring."""
    for thing in map(faiss.__dict__.get, faiss._DEFINED):
        if inspect.isfunction(thing):
            yield thing, thing
        elif inspect.isclass(thing):
            for name, member in inspect.getmembers(thing, inspect.isfunction):
                if name == "__init__" or not name.startswith("_"):
                    yield member, thing if name == "__init__" else getattr(thing, name)


def test_public_callables_have_types_and_name_their_parameters():
    callables = list(public_callables())
    assert len(callables) > 100
    for function, documented in callables:
        sections = inspect.getdoc(documented).partition("---")[2]
        for name in set(inspect.signature(function).parameters) - {"self"}:
            assert re.search(rf"^[\w*, ]*\b{name}\b", sections, re.MULTILINE), (documented, name)
            assert function.__annotations__[name] is not Any, (documented, name)
