"""Where a handle searches, and where it keeps the vectors meanwhile."""

from typing import Any

from sluicedb.backends import choose


class Placement:
    def __init__(self, device: Any) -> None:
        self.backend, self.device = choose(device)
