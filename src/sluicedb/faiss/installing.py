"""Make `import faiss` find this module."""

import sys
import types
import warnings

# Libraries import from Faiss's compiled modules, and its pickles name them.
BUILDS = ("swigfaiss", "swigfaiss_avx2", "swigfaiss_avx512", "swigfaiss_avx512_spr", "swigfaiss_sve")


def install() -> None:
    """From now on, in this process, `import faiss` gives `sluicedb.faiss`. Nothing on disk changes."""
    ours = sys.modules["sluicedb.faiss"]
    if sys.modules.get("faiss") is ours:
        return
    if sys.modules.get("faiss") is not None:
        warnings.warn(
            "Faiss itself was imported before sluicedb.faiss.install(). Code that imported it keeps it, "
            "and indexes of one do not work with functions of the other.",
            RuntimeWarning,
            stacklevel=2,
        )
    # In Faiss, importing contrib.torch_utils makes indexes take tensors. Here they always do.
    contrib, torch_utils = types.ModuleType("faiss.contrib"), types.ModuleType("faiss.contrib.torch_utils")
    vars(contrib).update(__path__=[], torch_utils=torch_utils)
    inner = {**dict.fromkeys(BUILDS, ours), "contrib": contrib}
    vars(ours).update(inner)
    sys.modules.update({f"faiss.{name}": module for name, module in inner.items()})
    sys.modules.update({"faiss": ours, "faiss.contrib.torch_utils": torch_utils})
