"""The matcher's speed. `python -m benchmarks.matching` measures its accuracy.

The peer is dedupe 3.0.3, which needs BTrees 6.0. It is left out if it is not installed.
"""

import os
import resource
import signal
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Case, Contender
from tests.labeling.records import Task, answer, products, two_tables

LARGE_ROWS = 100_000
PEER_BYTES, PEER_SECONDS = 6 << 30, 30


def walmart_amazon() -> Task:
    folder = Path(os.environ["SIMSEARCH_BENCHMARK_DATA"]) / "records" / "walmart_amazon"
    return Task(*(pl.read_parquet(folder / f"{part}.parquet") for part in ("left", "right", "gold")), "1:1")


def matcher_of(task, **options):
    import simsearch as ss

    return ss.Matcher(task.left, task.right, task.fields, id="id", relation=task.relation, **options)


def our_first_question():
    task = walmart_amazon()
    return lambda: len(matcher_of(task).ask(1))


def peer_first_question():
    resource.setrlimit(resource.RLIMIT_DATA, (PEER_BYTES, PEER_BYTES))
    task = walmart_amazon()
    texts = task.left.select(pl.col(pl.String)).columns
    cleaned = pl.col(pl.String).str.to_lowercase(), pl.when(pl.col(pl.Float64) > 0).then(pl.col(pl.Float64))
    left, right = (table.with_columns(*cleaned).rows_by_key("id", named=True, unique=True) for table in task[:2])

    def first_question():
        import dedupe

        kinds = {name: dedupe.variables.String if name in texts else dedupe.variables.Price for name in task.fields}
        linker = dedupe.RecordLink([kind(name, has_missing=True) for name, kind in kinds.items()])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(PEER_SECONDS)
        try:
            linker.prepare_training(left, right)
            return len(linker.uncertain_pairs())
        except KeyboardInterrupt:
            return "stopped before its first question, so the ratio is a lower bound"
        finally:
            signal.alarm(0)

    return first_question


def round_of_answers():
    task = walmart_amazon()
    matcher = matcher_of(task)
    for _ in range(8):
        matcher.learn(answers := answer(matcher.ask(25), task.gold))
    return lambda: len(matcher.learn(answers).ask(25))


def large(width):
    """Return the call that matches made-up products. Their vectors, if any, are those of a pair plus noise."""
    import simsearch as ss

    task = two_tables(products, LARGE_ROWS)
    if width:
        random = np.random.default_rng(0)
        left, right = random.standard_normal((2, LARGE_ROWS, width), np.float32)
        right[task.gold["id_b"] - task.right["id"][0]] += left[task.gold["id_a"]] / 3
        task = task._replace(left=task.left.with_columns(emb=left), right=task.right.with_columns(emb=right))
    return lambda: f"F1 {ss.evaluate(matcher_of(task).matches(), task.gold).f1:.3f} with no answers"


def cases():
    def case(work, *contenders):
        return Case(work, list(contenders), lambda _, result: result if isinstance(result, str) else "")

    if "SIMSEARCH_BENCHMARK_DATA" in os.environ:
        peers = [Contender("dedupe", peer_first_question, once=True)] if find_spec("dedupe") else []
        ours = Contender("simsearch", our_first_question, ours=True, once=True)
        yield case("Walmart-Amazon: imports and the first question", ours, *peers)
        yield case("Walmart-Amazon: a round of learn and ask", Contender("simsearch", round_of_answers, ours=True))
    for width, work in ((0, "text and price"), (384, "text, price and a vector of 384")):
        ours = Contender("simsearch", lambda width=width: large(width), ours=True, once=True)
        yield case(f"Match 100,000 x 100,000 products by {work}", ours)
