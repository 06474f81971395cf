"""A search is a good guest: it stops on Ctrl-C, survives a fork, and leaves thread settings alone."""

import subprocess
import sys

import faiss
import pytest

import simsearch as ss
from tests.search.reference import clustered, each_engine

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")

SET_UP = """
import os, signal, sys, threading
import numpy as np
from simsearch.search.corpus import Corpus
from simsearch.search.run import search
from tests.search.reference import as_tuples, clustered, rows_of
rows, engine = rows_of(clustered(300_000, 128)), sys.argv[1]
corpus, few = Corpus(rows), rows.take(slice(200))
expected = as_tuples(search(corpus, few, k=3, engine=engine))
"""
INTERRUPT = """
from simsearch.search import schedule
plan, planned = schedule._plan, []
def plan_then_interrupt(*arguments):
    planned.append(None)
    if len(planned) == 3:
        os.kill(os.getpid(), signal.SIGINT)
    return plan(*arguments)
schedule._plan = plan_then_interrupt
try:
    search(corpus, rows, k=3, engine=engine)  # 391 tasks
except KeyboardInterrupt:
    assert len(planned) < 4 + 2 * os.cpu_count()
    schedule._plan = plan
    print(as_tuples(search(corpus, few, k=3, engine=engine)) == expected)
"""
FORK = """
if not os.fork():
    print(as_tuples(search(corpus, few, k=3, engine=engine)) == expected, flush=True)
    os._exit(0)
os.wait()
"""


@each_engine
@pytest.mark.parametrize("script", [INTERRUPT, FORK], ids=["interrupt", "fork"])
def test_searches_still_work_after(script, engine):
    assert subprocess.check_output([sys.executable, "-c", SET_UP + script, engine], text=True, timeout=300) == "True\n"


INTERRUPT_NEAREST = """
import os, signal, time
import polars as pl, simsearch as ss
from simsearch.search import schedule
from tests.search.reference import clustered
frame = pl.DataFrame({"emb": clustered(200_000, 64)})
near, plan, planned = pl.col("emb").sim.nearest(ss.Index.build(frame), k=3), schedule._plan, []
def plan_then_interrupt(*arguments):
    planned.append(None)
    if len(planned) == 1:
        os.kill(os.getpid(), signal.SIGINT)
    return plan(*arguments)
schedule._plan = plan_then_interrupt
try:
    try:
        frame.lazy().select(near).collect()  # hundreds of tasks
    finally:
        time.sleep(0)  # Polars raises the interrupt, and then so does Python
except KeyboardInterrupt:
    schedule._plan = plan
    print(len(planned) < 4 + 4 * os.cpu_count(), len(frame.head(5).select(near)))
"""


def test_a_lazy_nearest_stops_on_ctrl_c_and_can_run_again():
    assert subprocess.check_output([sys.executable, "-c", INTERRUPT_NEAREST], text=True, timeout=300) == "True 5\n"


def test_calls_that_need_no_faiss_do_not_import_it():
    script = """import sys, numpy as np, polars as pl, simsearch as ss
from simsearch.kernels.cpu import instruction_set
for name in dir(ss):
    getattr(ss, name)
if instruction_set():
    frame = pl.DataFrame({"emb": np.random.default_rng(0).normal(size=(300, 8))})
    ss.join(frame, frame, k=1)
print("faiss" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_faiss_keeps_its_thread_setting():
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(3)
    try:
        ss.Index.build(clustered(2_000)).search(clustered(5), engine="faiss")
        assert faiss.omp_get_max_threads() == 3
    finally:
        faiss.omp_set_num_threads(before)
