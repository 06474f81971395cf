"""Mixes searches, updates and lazy queries from many threads, checking answers and printing the resident memory.

python -m benchmarks.strain [SECONDS]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

import simsearch as ss
from benchmarks import datasets
from benchmarks.harness import status_bytes

STABLE_ROWS, CHANGING_ROWS = 25_000, 15_000


def main(seconds):
    corpus, queries = datasets.split(datasets.wordnet())
    frame = pl.DataFrame({"emb": corpus[: STABLE_ROWS + CHANGING_ROWS]}).with_row_index("sku")
    frame = frame.with_columns(stable=pl.col("sku") < STABLE_ROWS)
    index, asked = ss.Index.build(frame, id="sku"), pl.DataFrame({"emb": queries[:200]})
    exact = queries[:200].astype(np.float64) @ corpus[: len(frame)].astype(np.float64).T
    best_stable = -np.sort(-exact[:, :STABLE_ROWS], axis=1)[:, :5]

    def filtered(random):
        count = random.choice([1, 200])
        hits = index.search(asked[:count], k=5, where=pl.col("stable"), engine=random.choice(["auto", "faiss"]))
        np.testing.assert_allclose(hits["score"], best_stable[:count].ravel(), atol=1e-6)

    def unfiltered(random):
        hits = index.search(asked, k=5)
        np.testing.assert_allclose(hits["score"], exact[hits["query"], hits["id"]], atol=1e-6)
        assert (hits["score"].to_numpy() >= best_stable.ravel() - 1e-6).all()
        assert hits.select("query", "id").is_unique().all()

    def lazy(random):
        near = pl.col("emb").sim.nearest(index, k=1, where=pl.col("stable")).list.first().struct.field("score")
        np.testing.assert_allclose(asked.lazy().select(near).collect().to_series(), best_stable[:, 0], atol=1e-6)
        scores = frame.lazy().select(pl.col("emb").sim.cosine(queries[0])).collect().to_series()
        np.testing.assert_allclose(scores, exact[0], atol=1e-6)

    def update(random):
        rows = frame[STABLE_ROWS + random.choice(CHANGING_ROWS, random.choice([1, 50, 2_000]), replace=False)]
        index.upsert(rows) if random.random() < 0.6 else index.remove(rows["sku"])

    def repeat(seed, action):
        random, calls = np.random.default_rng(seed), 0
        while time.monotonic() < deadline:
            action(random)
            calls += 1
        return f"{action.__name__}: {calls:,} calls"

    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(8) as pool:
        threads = [pool.submit(repeat, *work) for work in enumerate([filtered, unfiltered, lazy, update] * 2)]
        for _ in range(10):
            time.sleep(seconds / 10)
            print(f"{status_bytes('VmRSS') / 1e6:,.0f} MB resident, {index}", flush=True)
    print(*(thread.result() for thread in threads), sep="\n")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 180)
