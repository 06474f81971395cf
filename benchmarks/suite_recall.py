"""Search at a recall target, beside graph and fast-scan indexes.

Each peer gets the cheapest setting that reaches the target on the very queries that are timed; simsearch does not see
them. Peers' indexes are built once and cached, except where building is what is timed.
"""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import polars as pl
import pyarrow as pa

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas

K = 10
HITS = pa.schema({"query": pa.int64(), "id": pa.int64(), "score": pa.float32(), "rank": pa.int64()})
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


PEERS = (Hnsw, FastScan, USearch)


def built(kind, corpus_name):
    peer, path = kind(), datasets.CACHE / f"{kind.__name__}-{corpus_name}.index"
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


def ours(corpus_name, target, work):
    import simsearch as ss

    corpus, queries = load(corpus_name)
    if work == "build":
        ss.Index.build(corpus[:25_000], recall=target).search(queries)  # loads the kernels
        return lambda: [ss.Index.build(corpus, recall=target).search(queries)]
    index = ss.Index.build(corpus, recall=target)
    return one_by_one(index.search, queries) if work == "single" else lambda: [index.search(queries)]


def case(title, corpus_name, target, work, peers=PEERS) -> Case:
    def answer(frames):
        return recall_of(np.concatenate([frame["id"] for frame in frames]), truth(corpus_name))

    def compare(_first, recall):
        assert recall >= target - (0.01 if work != "batch" else 0), f"recall {recall} misses {target}"
        return f"recall {recall:.3f}"

    once = work == "build"
    contenders = [Contender("simsearch", partial(ours, corpus_name, target, work), answer, ours=True, once=once)]
    for kind in peers:
        prepare = partial(theirs, kind, corpus_name, target, work)
        contenders.append(Contender(kind.name, prepare, answer, env=best_blas(), once=once))
    return Case(f"{title} at recall {target}, {corpus_name}", contenders, compare)


def cases() -> Iterator[Case]:
    for corpus_name in CORPORA:
        for target in (0.95, 0.99):
            yield case("5,000 queries", corpus_name, target, "batch")
        yield case("1,000 single queries", corpus_name, 0.95, "single")
        # The graphs take minutes to build at a million rows, and are already the slowest on WordNet.
        builders = PEERS if corpus_name == "WordNet" else (FastScan,)
        yield case("build and 5,000 queries", corpus_name, 0.95, "build", builders)
