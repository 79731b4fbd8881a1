"""Make `import faiss` find this module."""

import sys
import warnings

from sluicedb.faiss.namespace import INNER_MODULES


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
    contrib = ours.contrib
    sys.modules.update({"faiss": ours, "faiss.contrib": contrib})
    sys.modules.update({f"faiss.{name}": ours for name in INNER_MODULES})
    sys.modules.update({f"faiss.contrib.{name}": getattr(contrib, name) for name in contrib.MODULES})
