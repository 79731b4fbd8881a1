"""Stands for the package `faiss.contrib`. Its modules can be imported, and their functions raise when they are called.

In Faiss, importing `torch_utils` makes indexes take tensors. Here they always do.
"""

import sys
import types

from sluicedb.faiss.common.errors import UnknownNameError
from sluicedb.faiss.common.unsupported import placeholder

__path__: list[str] = []  # which makes this a package

MODULES = (
    "big_batch_search", "client_server", "clustering", "datasets", "evaluation", "exhaustive_search", "factory_tools",
    "inspect_tools", "ivf_tools", "ondisk", "rpc", "torch_utils", "vecs_io",
)  # fmt: skip


class _PlaceholderModule(types.ModuleType):
    """A module in which every public name is a placeholder."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("_"):
            raise UnknownNameError(name)
        return placeholder(f"{self.__name__.removeprefix('sluicedb.')}.{name}")


for _name in MODULES:
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _PlaceholderModule(f"{__name__}.{_name}")
