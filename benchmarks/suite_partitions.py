"""Clustering, and the jobs that partition their rows. The largest needs 35 GB of disk while it runs."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas
from benchmarks.suite_pairing import frame_of, ours
from benchmarks.suite_scaling import stored

CLUSTERS, DUPLICATE, RECALL, K = 1_000, 0.9, 0.95, 10
MILLION, CHECKED_ROWS = 1_000_000, 2_000


def ours_on_wordnet(verb, **options):
    return ours(verb, frame_of(datasets.wordnet()), **options)


def cluster_case():
    def tightness(centroids):
        unit = centroids / np.linalg.norm(centroids, axis=1, keepdims=True)
        return float((datasets.wordnet() @ unit.T).max(axis=1).mean())

    def superkmeans():
        from superkmeans import SuperKMeans

        vectors = datasets.wordnet()

        def run():
            model = SuperKMeans(CLUSTERS, vectors.shape[1], hierarchical=False, sampling_fraction=1.0, angular=True)
            centroids = model.train(vectors)
            model.assign_training_points(vectors, centroids)
            return centroids

        return run

    def faiss_kmeans():
        import faiss

        vectors = datasets.wordnet()

        def run():
            model = faiss.Kmeans(vectors.shape[1], CLUSTERS, niter=10, spherical=True)
            model.train(vectors)
            model.assign(vectors)
            return model.centroids

        return run

    simsearch = partial(ours_on_wordnet, "cluster", k=CLUSTERS)
    return Case(
        "1,000 clusters, WordNet",
        [
            Contender("simsearch", simsearch, lambda result: result["score"].mean(), ours=True),
            Contender("SuperKMeans", superkmeans, tightness, env=best_blas()),
            Contender("FAISS, best BLAS kernel", faiss_kmeans, tightness, env=best_blas()),
        ],
        lambda _first, mean: f"mean cosine {mean:.4f}",
    )


def million_file():
    path = datasets.CACHE / "million.parquet"
    if not path.exists():
        frame_of(datasets.million()[:MILLION]).write_parquet(path, row_group_size=25_000, compression="uncompressed")
    path.read_bytes()  # every contender finds it in the page cache
    return path


def to_scratch(run):
    """Return a call that writes a file, and the ids that the file marks."""
    folder = tempfile.TemporaryDirectory()
    return lambda: (run(Path(folder.name) / "marked.parquet"), folder)[1]


def marked_ids(folder):
    with folder:
        return set(
            pl.scan_parquet(f"{folder.name}/marked.parquet").drop_nulls("duplicate_of").select("id").collect()["id"]
        )


def dedupe(source, recall=RECALL):
    import simsearch as ss

    path = source()
    ss.dedupe(
        pl.read_parquet(path, n_rows=100_000), threshold=DUPLICATE, recall=RECALL, memory="200MB"
    )  # loads the kernels
    return to_scratch(lambda out: ss.dedupe(path, threshold=DUPLICATE, recall=recall, out=out))


def semdedup(clusters, copies):
    """k-means, then all pairs within each cluster. A row joins its `copies` nearest, which the recall needs."""
    import faiss

    path = million_file()

    def run(out):
        frame = pl.read_parquet(path)
        vectors = frame["emb"].to_numpy()
        model = faiss.Kmeans(vectors.shape[1], clusters, niter=6, spherical=True, max_points_per_centroid=40)
        model.train(vectors)
        cells = model.index.search(vectors, copies)[1].ravel()
        members = np.argsort(cells, kind="stable") // copies
        partners = np.full(len(vectors), -1)
        for rows in np.split(members, np.bincount(cells).cumsum()[:-1]):
            own = vectors[rows]
            later, earlier = np.divmod(np.flatnonzero(own @ own.T >= DUPLICATE), len(own))  # BLAS does half of it
            partners[rows[later[earlier < later]]] = rows[earlier[earlier < later]]
        marks = pl.Series("duplicate_of", partners).replace(-1, None)
        frame.hstack([marks]).write_parquet(out, compression="snappy", row_group_size=5_000)

    return to_scratch(run)


def million_case():
    def exact():
        return datasets.cached("million-duplicates", lambda: np.array(sorted(marked_ids(dedupe(million_file, 1.0)()))))

    def recall(_first, marked):
        true = set(exact().tolist())
        return f"{len(marked & true) / len(true):.3f} of the {len(true):,} exact duplicates"

    peers = [
        Contender(
            f"SemDeDup with FAISS, {clusters} clusters, {copies} per row",
            partial(semdedup, clusters, copies),
            marked_ids,
            env=best_blas(),
            once=True,
            rival=rival,
        )
        for clusters, copies, rival in ((1024, 1, False), (1024, 2, False), (2048, 3, True))
    ]
    simsearch = Contender("simsearch", partial(dedupe, million_file), marked_ids, ours=True, once=True)
    return Case(
        f"dedupe at {DUPLICATE}, recall {RECALL}, a million rows, Parquet to Parquet", [simsearch, *peers], recall
    )


def growth_case(rows):
    simsearch = Contender(
        "simsearch", partial(dedupe, partial(stored, "blends", rows, 2)), marked_ids, ours=True, once=True
    )
    return Case(
        f"dedupe at {DUPLICATE}, recall {RECALL}, {rows:,} blends",
        [simsearch],
        lambda _first, ids: f"{len(ids):,} duplicates",
    )


def neighbours_case():
    def simsearch():
        frame = frame_of(datasets.million()[:MILLION])
        ours("pairs", frame[:100_000], k=K, recall=RECALL, memory="200MB")()
        return ours("pairs", frame, k=K, recall=RECALL)

    def nn_descent(neighbours):
        from pynndescent import NNDescent

        vectors = datasets.million()[:MILLION]
        NNDescent(vectors[:5_000], metric="dot", n_neighbors=neighbours)  # compiles it
        return lambda: NNDescent(vectors, metric="dot", n_neighbors=neighbours, low_memory=False).neighbor_graph[0]

    def listed(graph):
        return pl.DataFrame(
            {"id_a": np.arange(MILLION).repeat(K), "id_b": graph[:, 1 : K + 1].ravel().astype(np.int64)}
        )

    def recall(pairs):
        """Return the share of some rows' true neighbours that the result pairs them with."""
        import simsearch as ss

        vectors = datasets.million()[:MILLION]
        true = ss.join(vectors[:CHECKED_ROWS], vectors, k=K + 1).filter(pl.col("row") != pl.col("row_right"))
        both_ways = pl.concat([pairs.select(row=a, row_right=b) for a, b in (("id_a", "id_b"), ("id_b", "id_a"))])
        return len(true.join(both_ways, on=["row", "row_right"], how="semi")) / len(true)

    return Case(
        f"pairs, k = {K}, recall {RECALL}, a million rows",
        [
            Contender("simsearch", simsearch, recall, ours=True, once=True),
            Contender(
                "PyNNDescent, 30 neighbours", partial(nn_descent, 30), lambda graph: recall(listed(graph)), once=True
            ),
        ],
        lambda _first, share: f"recall {share:.3f}",
    )


def cases():
    return [cluster_case(), million_case(), growth_case(500_000), growth_case(5_000_000), neighbours_case()]
