"""join, pairs and dedupe on the WordNet vectors."""

from functools import partial

import numpy as np
import polars as pl

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas

DUPLICATE, RELATED, K = 0.9, 0.6, 10
ROUNDING = 1e-5  # of a peer's float32 scores


def frame_of(vectors):
    return pl.DataFrame({"id": np.arange(len(vectors)), "emb": vectors})


def ours(verb, *tables, **options):
    import simsearch as ss

    return partial(getattr(ss, verb), *tables, on="emb", **options)


def pair_scores(a, b, scores):
    return pl.DataFrame(
        {"a": np.asarray(a, np.int64), "b": np.asarray(b, np.int64), "score": np.asarray(scores, float)}
    )


def joined_pairs(result):
    return pair_scores(*result.select("id", "id_right", "score"))


def same_pairs(ours, theirs, *, threshold=None, least_recall=1.0):
    """Check that two sets of scored pairs differ only by rounding: at the threshold, or at some row's last place."""
    both = ours.join(theirs, on=["a", "b"])
    assert (both["score"] - both["score_right"]).abs().max() < ROUNDING
    if len(both) == len(ours) == len(theirs):
        return f"the same {len(ours):,} pairs"
    if least_recall < 1:
        assert len(both) >= least_recall * len(ours)
        return f"recall {len(both) / len(ours):.3f}"
    for one, other in ((ours, theirs), (theirs, ours)):
        odd = one.join(other, on=["a", "b"], how="anti")
        if threshold is not None:
            assert (odd["score"] < threshold + ROUNDING).all()
            continue
        # Each row's own hits, or its copy's, leave a rival of the same score.
        ends, rivals = (
            pairs.with_row_index("pair").unpivot(["a", "b"], index=["pair", "score"]) for pairs in (odd, other)
        )
        tied = ends.join(rivals, on="value").filter((pl.col("score") - pl.col("score_right")).abs() < ROUNDING)
        assert tied["pair"].n_unique() == len(odd)
    return f"{len(both):,} of {len(ours):,} pairs; the rest are ties"


def dedupe_case():
    def semhash():
        from semhash import SemHash

        vectors = datasets.wordnet()

        class Stored:
            def encode(self, inputs, **options):
                return vectors[np.array(inputs, int)]

        records = list(map(str, range(len(vectors))))
        return lambda: SemHash.from_embeddings(vectors, records, model=Stored()).self_deduplicate(DUPLICATE)

    def compare(exact, other):
        shared = len(exact & other)
        assert shared > 0.9 * len(exact)
        assert len(other) < 1.1 * len(exact)
        return f"{len(other):,} duplicates; {shared / len(exact):.1%} of the exact ones"

    def simsearch(name, **options):
        return Contender(
            name,
            lambda: ours("dedupe", frame_of(datasets.wordnet()), threshold=DUPLICATE, id="id", **options),
            lambda result: set(result.drop_nulls("duplicate_of")["id"]),
            ours=True,
        )

    peer = Contender("SemHash (approximate)", semhash, lambda r: {int(each.record) for each in r.filtered}, once=True)
    return Case(
        f"dedupe at {DUPLICATE}, 117,659 rows",
        [simsearch("simsearch"), simsearch("simsearch, recall=0.95", recall=0.95), peer],
        compare,
    )


def pairs_case():
    def paraphrase_mining():
        import torch
        from sentence_transformers.util import paraphrase_mining_embeddings

        vectors = torch.from_numpy(datasets.wordnet())
        options = {"top_k": K, "max_pairs": K * len(vectors), "query_chunk_size": 2000, "corpus_chunk_size": 2000}
        return partial(paraphrase_mining_embeddings, vectors, **options)

    def mined_pairs(mined):
        scores, a, b = np.array(mined).T
        return pair_scores(np.minimum(a, b), np.maximum(a, b), scores)

    return Case(
        f"pairs, k = {K}, 117,659 rows",
        [
            Contender(
                "simsearch",
                lambda: ours("pairs", frame_of(datasets.wordnet()), k=K, id="id"),
                lambda result: pair_scores(*result),
                ours=True,
            ),
            Contender("sentence-transformers", paraphrase_mining, mined_pairs, once=True),
        ],
        same_pairs,
    )


def threshold_case():
    def simsearch():
        corpus, queries = datasets.split(datasets.wordnet())
        return ours("join", frame_of(queries), frame_of(corpus), threshold=RELATED)

    def indexed():
        import simsearch as ss

        corpus, queries = datasets.split(datasets.wordnet())
        return ours("join", frame_of(queries), ss.Index.build(frame_of(corpus), id="id"), threshold=RELATED)

    def range_search():
        import faiss

        corpus, queries = datasets.split(datasets.wordnet())
        index = faiss.IndexFlatIP(corpus.shape[1])
        index.add(corpus)
        return partial(index.range_search, queries, RELATED)

    def ranges(found):
        limits, scores, rows = found
        return pair_scores(np.repeat(np.arange(len(limits) - 1), np.diff(limits).astype(int)), rows, scores)

    return Case(
        f"join at {RELATED}, 5,000 x 112,659",
        [
            Contender("simsearch", simsearch, joined_pairs, ours=True),
            Contender("simsearch, index built", indexed, joined_pairs, ours=True),
            Contender("FAISS range_search, index built, best BLAS kernel", range_search, ranges, env=best_blas()),
        ],
        partial(same_pairs, threshold=RELATED),
    )


def bilinear_case():
    weight = (np.eye(384) + np.random.default_rng(0).normal(size=(384, 384)) / 20).astype(np.float32)

    def simsearch():
        import simsearch as ss

        corpus, queries = datasets.split(datasets.wordnet())
        return ours("join", frame_of(queries), frame_of(corpus), k=K, measure=ss.Bilinear(weight))

    def numpy():
        corpus, queries = datasets.split(datasets.wordnet())

        def best(block):
            scores = (block @ weight) @ corpus.T
            rows = np.argpartition(scores, -K, axis=1)[:, -K:].copy()
            return rows, np.take_along_axis(scores, rows, axis=1)

        return lambda: [best(block) for block in np.array_split(queries, 20)]

    def as_pairs(found):
        rows, scores = map(np.concatenate, zip(*found, strict=True))
        return pair_scores(np.arange(len(rows)).repeat(K), rows.ravel(), scores.ravel())

    return Case(
        f"join by Bilinear, k = {K}, 5,000 x 112,659",
        [Contender("simsearch", simsearch, joined_pairs, ours=True), Contender("NumPy", numpy, as_pairs)],
        same_pairs,
    )


def keyed_case(work, left_rows, right_rows, groups):
    def tables():
        rng, vectors = np.random.default_rng(0), datasets.wordnet()
        chosen = (rng.choice(len(vectors), rows, replace=False) for rows in (left_rows, right_rows))
        return [frame_of(vectors[rows]).with_columns(key=rng.integers(groups, size=len(rows))) for rows in chosen]

    def key_join():
        left, right = (table.lazy() for table in tables())
        # The lengths are worked out once a row, not once a pair.
        left, right = (side.with_columns(length=pl.col("emb").arr.dot("emb").sqrt()) for side in (left, right))
        cosine = pl.col("emb").arr.dot("emb_right") / (pl.col("length") * pl.col("length_right"))
        scored = left.join(right, on="key").select("id", "id_right", score=cosine)
        best = scored.filter(pl.col("score").rank("ordinal", descending=True).over("id") <= K)
        return best.collect

    return Case(
        work,
        [
            Contender("simsearch", lambda: ours("join", *tables(), k=K, by="key"), joined_pairs, ours=True),
            Contender("Polars join, arr.dot and top-k", key_join, joined_pairs),
        ],
        same_pairs,
    )


def cases():
    return [
        dedupe_case(),
        pairs_case(),
        threshold_case(),
        bilinear_case(),
        keyed_case("join by 10 groups, 2,000 x 20,000", 2_000, 20_000, 10),
        keyed_case("join by 50,000 groups, 117,659 x 117,659", 117_659, 117_659, 50_000),
        keyed_case("join by 10 groups, 100 x 1,000", 100, 1_000, 10),
    ]
