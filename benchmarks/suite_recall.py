"""Search at a recall target, beside graph and fast-scan indexes.

Each peer gets the cheapest setting that reaches the target on the very queries that are timed; simsearch does not see
them. Peers' indexes are built once and cached, except where building is what is timed.
"""

import os
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import polars as pl
import pyarrow as pa

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas

K = 10
THREADS = len(os.sched_getaffinity(0))
HITS = pa.schema({"query": pa.int64(), "id": pa.int64(), "score": pa.float32(), "rank": pa.int64()})
TARGETS = (0.95, 0.99)
CORPORA = {"WordNet": datasets.wordnet, "a million": datasets.million}


def load(corpus_name):
    return datasets.split(CORPORA[corpus_name]())


def truth(corpus_name):
    def make():
        import faiss

        corpus, queries = load(corpus_name)
        return faiss.knn(queries, corpus, K, faiss.METRIC_INNER_PRODUCT)[1]

    return datasets.cached(f"truth-{corpus_name}", make)


def recall_of(labels, true):
    return float((labels.reshape(-1, K, 1) == true[: labels.size // K, None, :]).any(axis=1).mean())


def list_count(corpus):
    return 1_024 if len(corpus) < 500_000 else 4_096


class Hnsw:
    name = "FAISS HNSW32"

    def build(self, corpus):
        import faiss

        self.index = faiss.IndexHNSWFlat(corpus.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
        self.index.hnsw.efConstruction = 64
        self.index.add(corpus)

    def save(self, path):
        import faiss

        faiss.write_index(self.index, str(path))

    def load(self, path):
        import faiss

        self.index = faiss.read_index(str(path))

    def search(self, queries, effort):
        self.index.hnsw.efSearch = effort
        return self.index.search(queries, K)


class FastScan(Hnsw):
    name = "FAISS IVF,PQ192x4fs,RFlat"

    def build(self, corpus):
        import faiss

        lists = 512 if len(corpus) < 500_000 else 2_048
        self.index = faiss.index_factory(corpus.shape[1], f"IVF{lists},PQ192x4fs,RFlat", faiss.METRIC_INNER_PRODUCT)
        self.index.train(corpus[:: max(1, len(corpus) // (64 * lists))])
        self.index.add(corpus)

    def search(self, queries, effort):
        import faiss

        if effort != getattr(self, "effort", None):
            faiss.extract_index_ivf(self.index).nprobe = self.effort = effort
            self.index.k_factor = 3 if effort < 32 else 6  # the fastest of 2 to 10 at either target
        return self.index.search(queries, K)


class USearch:
    name = "USearch"

    def build(self, corpus):
        from usearch.index import Index

        self.index = Index(ndim=corpus.shape[1], metric="ip", dtype="bf16")
        self.index.add(np.arange(len(corpus)), corpus)

    def save(self, path):
        self.index.save(str(path))

    def load(self, path):
        from usearch.index import Index

        self.index = Index.restore(str(path))

    def search(self, queries, effort):
        self.index.expansion_search = effort
        matches = self.index.search(queries, K)
        return 1 - matches.distances, matches.keys.view(np.int64)


class SymphonyQG:
    name = "SymphonyQG"

    def build(self, corpus):
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex(corpus.shape[1], max_degree=32, metric="ip")
        self.index.build(corpus, ef_construction=200, num_threads=THREADS)

    def save(self, path):
        self.index.save(str(path))

    def load(self, path):
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex.load(str(path))

    def search(self, queries, effort):
        labels, distances = self.index.search(queries, K, max(effort, K), min(THREADS, len(queries)))
        return 1 - distances, labels.astype(np.int64, copy=False)


class RabitqLists(SymphonyQG):
    """Its scores are estimates from 8-bit codes, and it keeps no vectors."""

    name = "rabitqlib IvfIndex"

    def build(self, corpus):
        from rabitqlib import IvfIndex, RaBitQKMeans

        width, lists = corpus.shape[1], list_count(corpus)
        clusters = RaBitQKMeans(width, lists, num_threads=THREADS, niter=10)
        clusters.train(corpus)
        self.index = IvfIndex(width, len(corpus), lists, nbits=8, metric="ip")
        self.index.build(corpus, clusters.centroids, clusters.assignments, THREADS, fast_quantization=True)

    def load(self, path):
        from rabitqlib import IvfIndex

        self.index = IvfIndex.load(str(path))

    def search(self, queries, effort):
        labels, distances = self.index.search(queries, K, effort, None, min(THREADS, len(queries)))
        return 1 - distances, labels.astype(np.int64, copy=False)


class Scann:
    name = "ScaNN"

    def build(self, corpus):
        import scann

        builder, lists = scann.scann_ops_pybind.builder(corpus, K, "dot_product"), list_count(corpus)
        builder.tree(lists, 32, training_sample_size=64 * lists, spherical=True, quantize_centroids=True)
        builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(40).set_n_training_threads(THREADS)
        self.index = builder.build()

    def save(self, path):
        path.mkdir(exist_ok=True)
        self.index.serialize(str(path), relative_path=True)

    def load(self, path):
        import scann

        self.index = scann.scann_ops_pybind.load_searcher(str(path))
        self.index.set_num_threads(THREADS)

    def search(self, queries, effort):
        options = {"leaves_to_search": effort, "pre_reorder_num_neighbors": 25 if effort < 48 else 40}
        if len(queries) == 1:
            labels, scores = self.index.search(queries[0], **options)
        else:
            labels, scores = self.index.search_batched_parallel(queries, **options)
        return scores, labels.astype(np.int64)


PEERS = (SymphonyQG, RabitqLists, Scann, Hnsw, FastScan, USearch)


def index_path(kind, corpus_name):
    return datasets.CACHE / f"{kind.__name__}-{corpus_name}.index"


def bytes_per_row(kind, corpus_name):
    """Each peer holds all that it saves."""
    path = index_path(kind, corpus_name)
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    return f"{size / len(load(corpus_name)[0]):,.0f} bytes a row"


def built(kind, corpus_name):
    peer, path = kind(), index_path(kind, corpus_name)
    if not path.exists():
        peer.build(load(corpus_name)[0])
        peer.save(path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    peer.load(path)
    return peer


def least_effort(kind, corpus_name, target):
    def make():
        peer, queries, true = built(kind, corpus_name), load(corpus_name)[1], truth(corpus_name)
        effort = 8
        while recall_of(peer.search(queries, effort)[1], true) < target:
            effort = int(effort * 1.5)
        lower = [round(effort / 1.5**share) for share in (0.75, 0.5, 0.25)]
        return np.array(next((e for e in lower if recall_of(peer.search(queries, e)[1], true) >= target), effort))

    return int(datasets.cached(f"effort-{kind.__name__}-{corpus_name}-{target}", make))


def as_frame(scores, labels):
    """Make simsearch's frame, the way it does."""
    query, rank = _numbering(labels.size)
    return pl.DataFrame(pa.RecordBatch.from_arrays([query, labels.ravel(), scores.ravel(), rank], schema=HITS))


@cache
def _numbering(count):
    return np.arange(count) // K, np.arange(count) % K + 1


def one_by_one(search, queries):
    return lambda: [search(queries[row : row + 1]) for row in range(1_000)]


def theirs(kind, corpus_name, target, work):
    effort, (corpus, queries) = least_effort(kind, corpus_name, target), load(corpus_name)
    peer = kind() if work == "build" else built(kind, corpus_name)
    if work == "single":
        return one_by_one(lambda query: as_frame(*peer.search(query, effort)), queries)

    def call():
        if work == "build":
            peer.build(corpus)
        return [as_frame(*peer.search(queries, effort))]

    return call


def our_bytes_per_row(corpus_name, target):
    import simsearch as ss

    corpus = load(corpus_name)[0]
    held = ss.Index.build(corpus, recall=target).nbytes / len(corpus)
    return f"{held:,.0f} bytes a row, or {held - corpus[0].nbytes:,.0f} with the vectors left in their file"


def ours(corpus_name, target, work):
    import simsearch as ss

    corpus, queries = load(corpus_name)
    if work == "build":
        ss.Index.build(corpus[:25_000], recall=target).search(queries)  # loads the kernels
        return lambda: [ss.Index.build(corpus, recall=target).search(queries)]
    index = ss.Index.build(corpus, recall=target)
    return one_by_one(index.search, queries) if work == "single" else lambda: [index.search(queries)]


def case(title, corpus_name, target, work, peers=PEERS) -> Case:
    def answer(size, frames):
        recall = recall_of(np.concatenate([frame["id"] for frame in frames]), truth(corpus_name))
        return recall, f"; {size()}" if work == "batch" and target == TARGETS[0] else ""

    def compare(_first, answer):
        recall, size = answer
        assert recall >= target - (0.01 if work != "batch" else 0), f"recall {recall} misses {target}"
        return f"recall {recall:.3f}{size}"

    once, own = work == "build", partial(answer, partial(our_bytes_per_row, corpus_name, target))
    contenders = [Contender("simsearch", partial(ours, corpus_name, target, work), own, ours=True, once=once)]
    for kind in peers:
        prepare, size = partial(theirs, kind, corpus_name, target, work), partial(bytes_per_row, kind, corpus_name)
        contenders.append(Contender(kind.name, prepare, partial(answer, size), env=best_blas(), once=once))
    return Case(f"{title} at recall {target}, {corpus_name}", contenders, compare)


def cases() -> Iterator[Case]:
    for corpus_name in CORPORA:
        # The other peers take many minutes to build at a million rows, and are already slower on WordNet.
        peers = PEERS if corpus_name == "WordNet" else (SymphonyQG, RabitqLists, FastScan)
        for target in TARGETS:
            yield case("5,000 queries", corpus_name, target, "batch", peers)
            yield case("1,000 single queries", corpus_name, target, "single", peers)
        builders = PEERS if corpus_name == "WordNet" else (FastScan,)
        yield case("build and 5,000 queries", corpus_name, 0.95, "build", builders)
