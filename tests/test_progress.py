import io
import re
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from numba.core import event

from simsearch import progress
from simsearch.kernels import jit, scores


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def shows(self, pattern):
        with self.changed:
            return self.changed.wait_for(lambda: re.search(pattern, self.getvalue()), timeout=60)


@pytest.fixture
def watch(monkeypatch):
    def start(stream):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return start


def test_work_shows_with_its_current_step_and_its_name_stays_text(watch):
    terminal = watch(Terminal())
    with progress.progress("[red]a\x07.csv", 4) as advance, progress.progress("inner", 2) as advance_step:
        assert terminal.shows(r"\[red\]a\?\.csv")  # before any step is done
        advance(1)
        assert terminal.shows(r"25%.*\d:\d\d:\d\d left")
        advance_step(1)
        assert terminal.shows(r"this step.*50%")
    assert sys.stderr is terminal


def test_no_bar_is_started_unwatched_or_hidden(watch):
    def drawing():
        return any(thread.name == "simsearch-progress" for thread in threading.enumerate())

    watch(io.StringIO())
    with progress.progress("piped", 1):
        assert not drawing()
    watch(Terminal())
    with progress.hidden(), progress.progress("hidden", 1):
        assert not drawing()
    with progress.progress("shown", 1):
        assert drawing()


@pytest.mark.parametrize("within_other_work", [False, True])
def test_the_wait_for_the_compiler_is_named_only_the_first_time(watch, monkeypatch, tmp_path, within_other_work):
    class WaitToBeNamed(event.Listener):
        def on_start(self, compiling):
            assert terminal.shows("Compiling for this CPU")

        def on_end(self, compiling):
            pass

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    for is_first in True, False:
        terminal = watch(Terminal())
        monkeypatch.setattr(progress, "QUIET_SECONDS", 0 if within_other_work else 3600)
        other_work = progress.progress("Searching", 1) if within_other_work else nullcontext()
        with other_work, event.install_listener("numba:compile", WaitToBeNamed()):
            jit.kernel(scores.norm.py_func)(np.empty((1, 1)), np.ones((1, 2)))
        assert ("Compiling" in terminal.getvalue()) == is_first
