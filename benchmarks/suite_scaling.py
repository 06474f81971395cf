"""A join against a Parquet file that is larger than its memory, on one process and on Dask workers.

The files are made on first use and kept in the cache folder; the large one takes 7.7 GB.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas
from benchmarks.suite_pairing import frame_of, joined_pairs, pair_scores, same_pairs

QUERIES, K, GROUP_ROWS = 10_000, 10, 25_000
SIZES = (500_000, 5_000_000)


def blends(glosses, rows, seed):
    """Return distinct unit vectors that cluster like real ones: each is one WordNet vector plus part of another."""
    rng = np.random.default_rng(seed)
    first, second = rng.integers(len(glosses), size=(2, rows))
    vectors = glosses[second]
    vectors *= rng.uniform(0.3, 0.9, (rows, 1)).astype(np.float32)
    vectors += glosses[first]
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors


def stored(name, rows, seed):
    path = datasets.CACHE / f"{name}-{rows}.parquet"
    if not path.exists():
        glosses, aside = datasets.wordnet(), path.with_suffix(".part")
        schema = frame_of(glosses[:0]).to_arrow().schema
        with pq.ParquetWriter(aside, schema, compression="none", use_dictionary=False, write_statistics=False) as file:
            for start in range(0, rows, GROUP_ROWS):
                vectors = blends(glosses, min(GROUP_ROWS, rows - start), [seed, start])
                column = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
                file.write_table(pa.table([np.arange(start, start + len(vectors)), column], schema=schema))
        aside.replace(path)
    return path


def files(rows):
    queries, corpus = stored("queries", QUERIES, 1), stored("blends", rows, 2)
    with corpus.open("rb", buffering=0) as file:  # every contender finds it in the page cache, if it fits
        buffer = bytearray(1 << 24)
        while file.readinto(buffer):
            pass
    return queries, corpus


def batches(path):
    """Read the vectors with Polars, the fastest reader, four row groups at a time."""
    scan, step = pl.scan_parquet(path).select("emb"), 4 * GROUP_ROWS
    return (scan.slice(start, step).collect() for start in range(0, pq.read_metadata(path).num_rows, step))


def warmed_up(queries):
    import simsearch as ss

    ss.join(queries, queries, k=K, memory="40MB")
    return partial(ss.join, queries, k=K)


def streamed(rows):
    queries, corpus = files(rows)
    return partial(warmed_up(queries), corpus)


def in_memory(rows):
    """The same join with the corpus read already. The large one needs 8 GB."""
    queries, corpus = files(rows)
    frame = pl.concat(batches(corpus), rechunk=False).with_columns(id=pl.int_range(rows))
    return partial(warmed_up(pl.read_parquet(queries)), frame)


def reading(rows):
    corpus = files(rows)[1]

    def read():
        assert sum(batch.height for batch in batches(corpus)) == rows

    return read


def ground_truth(rows):
    import faiss
    from faiss.contrib.exhaustive_search import knn_ground_truth

    queries, corpus = files(rows)
    matrix = pl.read_parquet(queries)["emb"].to_numpy()
    chunks = (chunk.to_numpy() for batch in batches(corpus) for chunk in batch["emb"].get_chunks())
    return partial(knn_ground_truth, matrix, chunks, K, faiss.METRIC_INNER_PRODUCT)


def found_pairs(found):
    scores, rows = found
    return pair_scores(np.arange(QUERIES).repeat(K), rows.reshape(-1), scores.reshape(-1))


def file_case(rows):
    once = {"once": rows > SIZES[0]}
    return Case(
        f"join, k = {K}, 10,000 x {rows:,} in Parquet",
        [
            Contender("simsearch, from the file", partial(streamed, rows), joined_pairs, ours=True, **once),
            Contender("reading the file alone", partial(reading, rows), rival=False, **once),
            Contender("simsearch, in memory", partial(in_memory, rows), joined_pairs, rival=False, **once),
            Contender(
                "FAISS knn_ground_truth, best BLAS kernel",
                partial(ground_truth, rows),
                found_pairs,
                env=best_blas(),
                once=True,
            ),
        ],
        same_pairs,
    )


def on_workers(workers, rows):
    import simsearch as ss
    from tests.jobs.cluster import Cluster

    queries, corpus = files(rows)
    folder = tempfile.TemporaryDirectory()
    cluster = Cluster(Path(folder.name), workers).__enter__()
    executor = cluster.client.get_executor()
    ss.join(pl.read_parquet(queries)[:500], stored("blends", SIZES[0], 2), k=K, executor=executor)  # loads the kernels
    join = partial(ss.join, queries, corpus, k=K, executor=executor)
    return lambda: (join(), cluster, folder)


def cluster_answer(result):
    joined, cluster, folder = result
    cluster.close()
    folder.cleanup()
    return joined_pairs(joined)


def cluster_case(rows):
    once = rows > SIZES[0]
    return Case(
        f"Dask workers, k = {K}, 10,000 x {rows:,} in Parquet",
        [
            Contender("two workers of one thread", partial(on_workers, 2, rows), cluster_answer, ours=True, once=once),
            Contender("one worker of one thread", partial(on_workers, 1, rows), cluster_answer, once=once),
        ],
        same_pairs,
    )


def cases():
    return [*map(file_case, SIZES), *map(cluster_case, SIZES)]
