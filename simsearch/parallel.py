"""The one thread pool."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

import polars as pl

Item = TypeVar("Item")
Result = TypeVar("Result")


class _ThreadState(threading.local):
    limit: int | None = None
    abandoned: Callable[[], bool] = bool


_state = _ThreadState()
_blas_limit = threading.RLock()


@cache
def _pool_size() -> int:
    """Follow Polars, which honours POLARS_MAX_THREADS, CPU affinity and container quotas."""
    return pl.thread_pool_size()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_pool_size(), thread_name_prefix="simsearch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count() -> int:
    """Return how many threads a call from this thread may use."""
    return min(_state.limit or _pool_size(), _pool_size())


@contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Limit the threads of calls made from this thread."""
    before, _state.limit = _state.limit, threads
    try:
        yield
    finally:
        _state.limit = before


@contextmanager
def abandoned_when(test: Callable[[], bool]) -> Iterator[None]:
    """Have each `checkpoint` of work that this thread starts ask `test` whether to stop."""
    before, _state.abandoned = _state.abandoned, test
    try:
        yield
    finally:
        _state.abandoned = before


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread: NumPy and SciPy each bundle one, whose idle threads spin on the cores the other needs.

    The limit is process-wide, and only the thread that set it can lift it, so callers take turns.
    """
    from threadpoolctl import threadpool_limits

    with _blas_limit, threadpool_limits(1, "blas"):
        yield


def checkpoint() -> None:
    """End a long task early if its caller was interrupted, or an earlier task failed."""
    if _state.abandoned():
        raise CancelledError


def _unless_abandoned(work: Callable[[Item], Result], task: Item) -> Result:
    checkpoint()
    return work(task)


def run(work: Callable[[Item], Result], tasks: Sequence[Item]) -> list[Result]:
    """Return `[work(task) for task in tasks]`, shared between the calling thread and the pool.

    The caller takes tasks too, so it sees Ctrl-C, and never waits on a busy pool. If several tasks fail, the first
    one's error is raised, as it would be on one thread.
    """
    helper_count = min(thread_count(), len(tasks)) - 1
    if helper_count < 1:
        return [_unless_abandoned(work, task) for task in tasks]

    results: dict[int, Result] = {}
    failures: dict[int, BaseException] = {}
    numbered = enumerate(tasks)
    number_of_interrupt = -1
    caller_abandoned = _state.abandoned

    def take_tasks() -> None:
        limit, abandoned = _state.limit, _state.abandoned
        _state.limit = 1  # the threads are all in use already
        _state.abandoned = lambda: min(failures, default=number) < number or caller_abandoned()
        try:
            for number, task in numbered:
                try:
                    results[number] = _unless_abandoned(work, task)
                except Exception as error:
                    failures[number] = error
                    return
        finally:
            _state.limit, _state.abandoned = limit, abandoned

    # The pool keeps what it is given until a thread gets round to it, even if cancelled. The data should go sooner.
    helpers, lent = [], weakref.proxy(take_tasks)
    try:
        with suppress(RuntimeError):  # at interpreter exit the pool takes no work; the caller does it all
            for _ in range(helper_count):
                helpers.append(_pool().submit(lent))
        take_tasks()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException as interrupt:
        failures[number_of_interrupt] = interrupt
        wait([helper for helper in helpers if not helper.cancel()])
        raise
    if failures:
        raise failures[min(failures)]
    return [results[number] for number in range(len(tasks))]


def spans(count: int, most: int) -> list[tuple[int, int]]:
    """Cut `range(count)` into even spans of at most `most`; if several, a multiple of the thread count."""
    parts = -(-count // most)
    if parts > 1:
        parts = min(count, parts + -parts % thread_count())
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
