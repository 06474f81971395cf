import threading
import time
import weakref

import pytest

from simsearch import parallel

several = pytest.mark.skipif(parallel.thread_count() < 2, reason="needs two threads")


def test_results_keep_their_order_even_when_nested():
    found = parallel.run(lambda n: parallel.run(lambda m: n * m, range(5)), range(50))
    assert found == [[n * m for m in range(5)] for n in range(50)]
    assert parallel.run(abs, []) == []


@several
def test_tasks_run_at_once():
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(parallel.run(lambda _task: barrier.wait(), range(2))) == [0, 1]


def test_the_pool_keeps_nothing_alive_after_a_call():
    for _ in range(200):
        work = lambda task: task  # noqa: E731
        watched = weakref.ref(work)
        parallel.run(work, range(4))
        del work
        assert watched() is None


def test_a_limit_of_one_keeps_the_work_on_the_calling_thread():
    before = parallel.thread_count()
    with parallel.thread_limit(1):
        assert set(parallel.run(lambda _task: threading.get_ident(), range(99))) == {threading.get_ident()}
    assert parallel.thread_count() == before


@several
def test_the_first_tasks_error_is_raised_though_a_later_one_failed_sooner():
    later_failed, started = threading.Event(), []

    def work(task):
        started.append(task)
        if task == 0:
            later_failed.wait(60)
        later_failed.set()
        raise ValueError(task)

    with pytest.raises(ValueError, match=r"^0$"):
        parallel.run(work, range(10_000))
    assert len(started) <= parallel.thread_count()


@several
def test_an_interrupt_stops_the_other_threads_before_it_is_raised():
    caller, running, stopped = threading.get_ident(), threading.Event(), []

    def work(_task):
        if threading.get_ident() == caller:
            running.wait(60)
            raise KeyboardInterrupt
        running.set()
        try:
            for _ in range(60_000):
                parallel.checkpoint()
                time.sleep(0.001)
        except Exception:
            stopped.append(True)
            raise

    with pytest.raises(KeyboardInterrupt):
        parallel.run(work, range(2))
    assert stopped == [True]
    parallel.checkpoint()  # the next call is not affected


@pytest.mark.parametrize("count", [0, 1, 7, 1000])
@pytest.mark.parametrize("most", [1, 3, 1000])
def test_spans_cover_everything_once(count, most):
    spans = parallel.spans(count, most)
    assert [n for start, stop in spans for n in range(start, stop)] == list(range(count))
    assert all(0 < stop - start <= most for start, stop in spans)
