"""The right to write in place to buffers that versions share."""


class Permit:
    """Only the first write after a version gets it. Another, as after a write that failed, has to make copies."""

    def __init__(self) -> None:
        self._left = iter((True,))

    def take(self) -> bool:
        return next(self._left, False)
