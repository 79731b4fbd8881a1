"""What programs find when they import from the module, or probe it."""

import importlib
import pickle

import numpy as np
import pytest
from faiss_kit import installed

import sluicedb.faiss as faiss
from sluicedb.faiss import devices
from sluicedb.faiss.common import unsupported


@pytest.fixture
def gpus(request, monkeypatch):
    monkeypatch.setattr(devices, "get_num_gpus", lambda: request.param)
    return request.param


@pytest.mark.parametrize("gpus", [0, 1], indirect=True)
def test_the_names_for_gpus_exist_only_beside_one(gpus):
    everything = {}
    exec("from sluicedb.faiss import *", everything)
    for name in faiss.GPU_NAMES | faiss.GPU_PLACEHOLDER_NAMES:
        assert hasattr(faiss, name) == (name in dir(faiss)) == (name in everything) == bool(gpus), name
    assert {"IndexFlatL2", "IndexHNSWFlat", "METRIC_L1", "GpuIndex", "get_num_gpus"} <= set(everything)
    assert ("GPU" in faiss.get_compile_options()) == bool(gpus)
    assert not hasattr(faiss, "GpuIndexCagra") and not isinstance(faiss.IndexFlatL2(2), faiss.GpuIndex)


@pytest.mark.parametrize("gpus", [0], indirect=True)
def test_every_usual_guard_catches_the_lack_of_a_gpu(gpus):
    for kind in AttributeError, RuntimeError:
        with pytest.raises(kind, match=r"only where there is a GPU.*get_num_gpus"):
            faiss.StandardGpuResources()
    with pytest.raises(ImportError):
        from sluicedb.faiss import index_cpu_to_gpu  # noqa: F401


@pytest.mark.parametrize("gpus", [0], indirect=True)
def test_the_names_are_those_of_faiss_cpu(gpus):
    theirs = pytest.importorskip("faiss")
    if theirs.__version__ != faiss.__version__ or theirs.get_num_gpus():
        pytest.skip("another Faiss has other names")
    extra = {"GpuIndex", "SearchParametersIVFPQ", "index_cpu_to_gpu_multiple_py", "install"}
    assert set(faiss.__all__) - set(dir(theirs)) <= extra
    kinds = theirs.Index, theirs.IndexBinary, theirs.VectorTransform, theirs.Quantizer
    classes = [name for name, value in vars(theirs).items() if isinstance(value, type) and issubclass(value, kinds)]
    lacking = {name for name in classes if not hasattr(faiss, name)}
    assert lacking <= {"Quantizer", "ThreadedIndexBase", "ThreadedIndexBaseBinary", "obj", "the_class"}
    numbers = {name: value for name in faiss.__all__ if isinstance(value := getattr(faiss, name), int)}
    assert len(numbers) > 25 and numbers == {name: getattr(theirs, name) for name in numbers}
    types = {name: value for name, value in vars(faiss.ScalarQuantizer).items() if name.startswith("QT_")}
    assert len(types) > 5 and types == {name: getattr(theirs.ScalarQuantizer, name) for name in types}


def test_what_is_lacking_imports_and_raises_when_it_is_called():
    with installed():
        from faiss import IndexBinaryHash, knn_hamming

    for call in IndexBinaryHash, knn_hamming:
        with pytest.raises(NotImplementedError, match=f"{call.__name__}. .*Hamming"):
            call(64, "BFlat")
    for name in unsupported.PLACEHOLDER_NAMES:
        assert not isinstance(faiss.IndexFlatL2(2), getattr(faiss, name))
        with pytest.raises(NotImplementedError, match=f"does not have {name}\\. "):
            getattr(faiss, name)()
    with pytest.raises(NotImplementedError, match="QT_8bit"):
        faiss.IndexScalarQuantizer(8, 12)
    with pytest.raises(AttributeError, match=r"fvec_madd\. .*IndexIVFPQ"):
        faiss.fvec_madd  # noqa: B018


def test_faiss_s_modules_import():
    assert importlib.import_module("sluicedb.faiss.contrib.torch_utils") is faiss.contrib.torch_utils
    assert faiss.swigfaiss.IndexFlatL2 is faiss.IndexFlatL2
    with installed():
        from faiss.contrib.ondisk import merge_ondisk
        from faiss.extra_wrappers import Kmeans
        from faiss.loader import IndexFlatIP

    assert (Kmeans, IndexFlatIP) == (faiss.Kmeans, faiss.IndexFlatIP)
    with pytest.raises(NotImplementedError, match=r"faiss\.contrib\.ondisk\.merge_ondisk\. .*disk"):
        merge_ondisk(None, [], "lists")


def test_a_trained_kmeans_can_be_pickled():
    model = faiss.Kmeans(1, 2)
    model.train([[0], [1], [8], [9]], init_centroids=[[0], [9]])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).assign([[2], [7]])[1], [0, 1])
