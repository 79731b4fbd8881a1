"""A progress bar that appears only on a terminal, and only once work has proved long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

DELAY_SECONDS = 1.0


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Track work of size `total`. The body gets a function to call with each amount that it finishes."""
    start, done = time.monotonic(), 0.0
    bar: Any = None
    waiting = sys.stderr is not None

    def advance(amount: float) -> None:
        nonlocal bar, done, waiting
        done += amount
        if waiting and done < total and time.monotonic() - start >= DELAY_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            console, waiting = Console(stderr=True), False
            if console.is_terminal or console.is_jupyter:
                bar = stack.enter_context(Progress(console=console, transient=True, redirect_stdout=False))
                bar.add_task(description, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance
