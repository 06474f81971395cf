"""Progress bars for long work, on standard error, when a person is watching."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

QUIET_SECONDS = 1.0

_display = threading.Lock()


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _open_bar(stack: ExitStack, description: str, total: float | None, done: float) -> Callable[[float], None]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # A notebook's stream understands a terminal's codes, and that way needs no widgets.
    console = Console(stderr=True, force_terminal=True, force_jupyter=False)
    bar = stack.enter_context(Progress(console=console, transient=True, redirect_stdout=False))
    task = bar.add_task(escape(description), total=total, completed=int(done))
    return lambda completed: bar.update(task, completed=completed)


@contextmanager
def hidden() -> Iterator[None]:
    """Show no bars meanwhile."""
    with ExitStack() as stack:
        if _display.acquire(blocking=False):
            stack.callback(_display.release)
        yield


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a thread-safe `advance(amount)`. Only the outermost work shows a bar, and only once it has run a while."""
    if not _watched() or not _display.acquire(blocking=False):
        yield lambda amount: None
        return

    started, done, lock = time.monotonic(), 0.0, threading.Lock()
    show: Callable[[float], None] | None = None

    def advance(amount: float) -> None:
        nonlocal done, show
        with lock:
            done += amount
            if show is not None:
                show(done)
            elif time.monotonic() - started > QUIET_SECONDS:
                show = _open_bar(stack, description, total, done)

    with ExitStack() as stack:
        stack.callback(_display.release)
        yield advance
