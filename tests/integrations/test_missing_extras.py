"""Without its extra, a feature says what to install."""

import importlib
import sys

import pytest

from sluicedb.cluster import ShardedIndex


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("sklearn", "sklearn"),
        ("langchain", "langchain_core.documents"),
        ("llamaindex", "llama_index.core.bridge.pydantic"),
    ],
)
def test_an_adapter_names_its_extra(monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith(f"sluicedb.integrations.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'sluicedb\[{extra}\]'"):
        importlib.import_module(f"sluicedb.integrations.{extra}")


def test_a_sharded_index_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ModuleNotFoundError, match=r"sluicedb\[cluster\]"):
        ShardedIndex.build([[1.0]], client=None)


@pytest.mark.parametrize(("extra", "module"), [("client", "sluicedb.remote.values"), ("server", "sluicedb.server")])
def test_the_client_and_the_server_name_their_extras(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'sluicedb\[{extra}\]'"):
        importlib.import_module(module)
