"""Tracks Polars' threads that are inside our functions, and keeps the interpreter alive while they are.

A streaming query that fails returns before its other batches end. Were Python to exit meanwhile, those threads would
abort the process, in place of the usual traceback and exit status.
"""

import atexit
import threading
import time

_QUIET_SECONDS, _MOST_SECONDS = 0.1, 30.0


class _Batches:
    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._may_have_strays = False
        self._last_end = 0.0

    def __enter__(self) -> None:
        self._threads.add(threading.get_ident())

    def __exit__(self, failure: object, *_details: object) -> None:
        self._may_have_strays |= failure is not None
        self._last_end = time.monotonic()
        self._threads.discard(threading.get_ident())

    def has_company(self) -> bool:
        """Say whether another thread is in a batch too."""
        return len(self._threads) > 1

    def wait(self) -> None:
        """Return once no batch has run for a moment, since one that ends may be followed by another."""
        deadline = time.monotonic() + _MOST_SECONDS
        if self._threads or self._may_have_strays:
            while (self._threads or time.monotonic() < self._last_end + _QUIET_SECONDS) and time.monotonic() < deadline:
                time.sleep(_QUIET_SECONDS / 10)


running_batch = _Batches()
atexit.register(running_batch.wait)
