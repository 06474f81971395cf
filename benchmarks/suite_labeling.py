"""`fit` beside plain cosine, and `mine_negatives` beside sentence-transformers."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas
from benchmarks.labelled import data_folder, matching_splits

NEGATIVES = 3
MARGIN = 0.05


def _fit_case(name: str, folder: Path) -> Case:
    def prepare(measure: str | None) -> Callable[[], Any]:
        import simsearch as ss

        train = matching_splits(folder)["train"]
        if measure is None:
            return ss.Cosine
        ss.fit(train.head(200), "a", "b", measure=measure, holdout=0)  # loads the kernels
        return partial(ss.fit, train, "a", "b", measure=measure)

    def test_figures(measure: Any) -> tuple[float, float]:
        import simsearch as ss

        splits = matching_splits(folder)
        valid, test = (splits[s].with_columns(score=ss.sim("a").score(measure, "b")) for s in ("valid", "test"))
        report = ss.calibrate(valid, holdout=test).report
        return report.f1, report.average_precision

    def compare(default: tuple[float, float], other: tuple[float, float]) -> str:
        return f"test F1 {other[0]:.3f}, average precision {other[1]:.3f}"

    labels = {"projection": "fit (default)", "bilinear": "fit, Bilinear", "trilinear": "fit, Trilinear", None: "cosine"}
    contenders = [
        Contender(label, partial(prepare, measure), test_figures, ours=measure is not None, rival=False, once=True)
        for measure, label in labels.items()
    ]
    return Case(f"fit, {name}", contenders, compare)


def _mining_data(anchor_count: int, corpus_count: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return anchors, a corpus of distinct vectors, and each anchor's positive: one of its five nearest rows."""
    corpus, anchors = datasets.split(datasets.wordnet())

    def distinct_rows() -> np.ndarray:
        import simsearch as ss

        # The peer knows a copy only by its text, so both sides are given data without copies.
        marked = ss.dedupe(pl.DataFrame({"emb": np.concatenate([anchors, corpus])}), on="emb", threshold=0.9999)
        return marked["duplicate_of"].is_null().to_numpy()[len(anchors) :]

    corpus, anchors = (
        corpus[datasets.cached("wordnet-mining-rows", distinct_rows)][:corpus_count],
        anchors[:anchor_count],
    )

    def positives() -> np.ndarray:
        import faiss

        nearest = faiss.knn(anchors, corpus, 5, faiss.METRIC_INNER_PRODUCT)[1]
        return nearest[np.arange(len(anchors)), np.random.default_rng(0).integers(5, size=len(anchors))]

    return anchors, corpus, datasets.cached(f"wordnet-mining-positives-{len(anchors)}-{len(corpus)}", positives)


def _ours(sizes: tuple[int, int | None], margin: float | None) -> Callable[[], pl.DataFrame]:
    import simsearch as ss

    *vectors, rows = _mining_data(*sizes)
    anchors, corpus = (
        pl.DataFrame({"emb": matrix, "text": [f"{prefix}{row}" for row in range(len(matrix))]})
        for prefix, matrix in zip("qd", vectors, strict=True)
    )
    positives = pl.DataFrame({"anchor": range(len(rows)), "positive": rows})
    return partial(ss.mine_negatives, anchors, corpus, positives, on="emb", text="text", n=NEGATIVES, margin=margin)


def _peer(sizes: tuple[int, int | None], margin: float | None, use_faiss: bool) -> Callable[[], Any]:
    os.environ["TQDM_DISABLE"] = "1"
    import torch
    from datasets import Dataset
    from sentence_transformers import util

    anchors, corpus, rows = _mining_data(*sizes)
    # Texts arrive in the order they are given in, so "encoding" only hands back the vectors.
    model = SimpleNamespace(
        device=torch.device("cpu"),
        encode_query=lambda texts, **options: anchors,
        encode_document=lambda texts, **options: corpus,
        similarity=util.dot_score,
        similarity_pairwise=util.pairwise_dot_score,
        get_embedding_dimension=lambda: corpus.shape[1],
    )
    pairs = Dataset.from_dict({"anchor": [f"q{row}" for row in range(len(rows))], "positive": [f"d{r}" for r in rows]})
    options = {"num_negatives": NEGATIVES, "absolute_margin": margin, "use_faiss": use_faiss, "verbose": False}
    if not use_faiss:
        options["faiss_batch_size"] = 1024  # the default holds 2 GB of scores at once, and is slower
    return partial(util.mine_hard_negatives, pairs, model, corpus=[f"d{row}" for row in range(len(corpus))], **options)


def _triplets(table: Any) -> set[tuple[str, str, str]]:
    return set(zip(*(list(table[name]) for name in ("anchor", "positive", "negative")), strict=True))


def _compare_triplets(ours: set[Any], other: set[Any]) -> str:
    shared = len(ours & other) / len(other)
    assert shared > 0.999, f"only {shared:.2%} of the peer's triplets are among ours"
    return f"{len(other):,} triplets, {shared:.2%} among ours"


def _mining_case(work: str, sizes: tuple[int, int | None], margin: float | None = None) -> Case:
    peer, large = partial(_peer, sizes, margin), sizes[1] is None
    contenders = [
        Contender("simsearch", partial(_ours, sizes, margin), _triplets, ours=True),
        Contender("sentence-transformers", partial(peer, False), _triplets, once=large),
        Contender(
            "sentence-transformers, FAISS, best BLAS", partial(peer, True), _triplets, env=best_blas(), once=large
        ),
    ]
    return Case(work, contenders, _compare_triplets)


def cases() -> Iterator[Case]:
    if (folder := data_folder()) is not None:
        yield _fit_case("Abt-Buy", folder / "abt_buy")
        yield _fit_case("DBLP-ACM", folder / "dblp_acm")
    yield _mining_case("mine 3 negatives, 5,000 anchors, WordNet", (5_000, None))
    yield _mining_case(f"mine with a margin of {MARGIN}, 5,000 anchors, WordNet", (5_000, None), MARGIN)
    yield _mining_case("mine small, 500 anchors, 5,000 rows", (500, 5_000))
