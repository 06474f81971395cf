"""Progress bars for long work, on standard error, when a person is watching."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1

_display = threading.Lock()
_bar = ExitStack()  # of the work that holds the display


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@dataclass(eq=False)
class _Work:
    description: str
    total: float | None
    at_once: bool = False
    done: float = 0.0
    started: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)
    _counting: threading.Lock = field(default_factory=threading.Lock)
    _finish: float = math.inf

    def advance(self, amount: float) -> None:
        with self._counting:
            self.done += amount
            if self.total and self.done:
                self._finish = self.started + (time.monotonic() - self.started) * self.total / self.done

    def time_left(self) -> str:
        if self._finish == math.inf:
            return ""
        minutes, seconds = divmod(max(0, math.ceil(self._finish - time.monotonic())), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"


_steps: list[_Work] = []  # work that began within the work on display


def _step_to_show() -> _Work | None:
    lasting = [step for step in _steps[:1] if time.monotonic() - step.started >= QUIET_SECONDS]
    return next(iter([step for step in _steps if step.at_once] + lasting), None)


def _show(work: _Work) -> None:
    """Draw the bar on a thread of its own, so that it appears even during a long first step."""
    if not work.at_once and work.ended.wait(QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

    # A notebook's stream understands a terminal's codes, and that way needs no widgets.
    console = Console(stderr=True, force_terminal=True, force_jupyter=False)
    name, left = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[left]}")
    columns = SpinnerColumn("line"), name, BarColumn(), TaskProgressColumn(), left
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        description = "".join(character if character.isprintable() else "?" for character in work.description)
        task = bar.add_task(description, total=work.total, left="")
        step_task = bar.add_task("", total=None, visible=False, left="")
        while not work.ended.is_set():
            step = _step_to_show() or work
            title = f"  {step.description if step.at_once else 'this step'}"
            bar.update(step_task, description=title, visible=step is not work)
            bar.update(step_task, total=step.total, completed=step.done, left=step.time_left())
            bar.update(task, completed=work.done, left=work.time_left(), refresh=True)
            work.ended.wait(_REFRESH_SECONDS)


def clear() -> None:
    """Take the bar down now. After an error, a suspended generator may still be holding one."""
    _bar.close()


@contextmanager
def hidden() -> Iterator[None]:
    """Show no bars meanwhile."""
    with ExitStack() as stack:
        if _display.acquire(blocking=False):
            stack.callback(_display.release)
        yield


@contextmanager
def progress(description: str, total: float | None, *, at_once: bool = False) -> Iterator[Callable[[float], None]]:
    """Yield a thread-safe `advance(amount)`. Work within other work is a second line.

    Work shows once it has run a while, unless `at_once` says that it is known to be slow.
    """
    if not (_display.locked() or _watched()):  # a bar on display takes the place of standard error
        yield lambda amount: None
        return

    work = _Work(description, total, at_once)
    if not _display.acquire(blocking=False):
        _steps.append(work)
        try:
            yield work.advance
        finally:
            _steps.remove(work)
        return

    drawing = threading.Thread(target=_show, args=[work], name="simsearch-progress", daemon=True)
    with ExitStack() as stack:
        stack.callback(_display.release)
        drawing.start()
        stack.callback(clear)
        _bar.callback(drawing.join)
        _bar.callback(work.ended.set)
        yield work.advance
