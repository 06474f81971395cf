"""`fit`, `calibrate`, `label` and `mine_negatives`, beside PyTorch, scikit-learn, Polars and sentence-transformers."""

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
from benchmarks.suite_pairing_shapes import vectors

NEGATIVES = 3
MARGIN = 0.05
PENALTY = 0.01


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


def _training_case(rows: int, width: int) -> Case:
    """One run of L-BFGS on the same objective, since no peer chooses the penalty and whitening as `fit` does."""

    def pairs() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        a, noise = (vectors(rows, width, seed) for seed in (1, 2))
        similar = np.random.default_rng(0).random(rows) < 0.3
        return a, noise + 0.3 * a * similar[:, None], similar

    def objective(weight: Any, offset: Any, a: Any, b: Any, similar: Any, start: Any) -> Any:
        import torch

        scores = torch.cosine_similarity(a @ weight, b @ weight)
        logits = 8 / start.std() * (scores - start.quantile(1 - similar.mean())) + offset
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, similar)
        return loss + PENALTY * (weight - torch.eye(width)).square().sum()

    def tensors() -> list[Any]:
        import torch

        a, b, similar = (torch.tensor(each, dtype=torch.float32) for each in pairs())
        return [a, b, similar, torch.cosine_similarity(a, b)]

    def simsearch() -> Callable[[], Any]:
        import simsearch as ss

        train = pl.DataFrame(dict(zip(("a", "b", "label"), pairs(), strict=True)))
        return lambda: ss.fit(train, "a", "b", penalty=PENALTY, holdout=0).weight

    def pytorch() -> Callable[[], Any]:
        import torch

        data = tensors()

        def train() -> np.ndarray:
            weight, offset = torch.eye(width, requires_grad=True), torch.zeros(1, requires_grad=True)
            options = {"max_iter": 60, "history_size": 5, "tolerance_change": 1e-5, "line_search_fn": "strong_wolfe"}
            optimiser = torch.optim.LBFGS([weight, offset], **options)

            def step() -> Any:
                optimiser.zero_grad()
                (loss := objective(weight, offset, *data)).backward()
                return loss.detach()

            optimiser.step(step)
            return weight.detach().numpy()

        return train

    def reached(weight: np.ndarray) -> float:
        import torch
        from scipy.optimize import minimize_scalar

        data, tensor = tensors(), torch.tensor(weight, dtype=torch.float32)
        best = minimize_scalar(lambda offset: float(objective(tensor, offset, *data)), bounds=(-9, 9))
        return float(best.fun)

    def compare(ours: float, other: float) -> str:
        assert abs(ours - other) < 0.02 * ours, f"the objectives are {ours} and {other}"
        return f"objective {other:.4f}"

    contenders = [Contender("simsearch", simsearch, reached, ours=True), Contender("PyTorch L-BFGS", pytorch, reached)]
    return Case(f"train a projection, {rows:,} pairs, width {width}", contenders, compare)


def _scored(rows: int) -> pl.DataFrame:
    random = np.random.default_rng(0)
    similar = random.random(rows) < 0.3
    return pl.DataFrame({"score": (0.1 * random.normal(size=rows) + 0.3 * similar).astype("f4"), "label": similar})


def _calibrate_case(rows: int) -> Case:
    def simsearch() -> Callable[[], float]:
        import simsearch as ss

        scored = _scored(rows)
        return lambda: ss.calibrate(scored, holdout=0).match

    def scikit_learn() -> Callable[[], float]:
        from sklearn.metrics import precision_recall_curve

        def best_f1(scored: pl.DataFrame) -> float:
            precision, recall, thresholds = precision_recall_curve(*(scored[c].to_numpy() for c in ("label", "score")))
            return thresholds[np.argmax(precision * recall / (precision + recall + 1e-30))]

        return partial(best_f1, _scored(rows))

    def compare(ours: float, other: float) -> str:
        counts = {(_scored(rows)["score"] >= threshold).sum() for threshold in (ours, other)}
        assert len(counts) == 1
        return f"the same {counts.pop():,} matches"

    contenders = [Contender("simsearch", simsearch, ours=True), Contender("scikit-learn", scikit_learn)]
    return Case(f"calibrate, {rows:,} pairs", contenders, compare)


def _label_case(rows: int) -> Case:
    def simsearch() -> Callable[[], pl.DataFrame]:
        import simsearch as ss

        scored, labeler = _scored(rows), ss.Labeler.from_thresholds(0.2, 0.1)
        return lambda: scored.select(labeler.label("score"))

    def by_hand() -> Callable[[], pl.DataFrame]:
        scored, score = _scored(rows), pl.col("score")
        return lambda: scored.select(label=pl.when(score >= 0.2).then(True).when(score <= 0.1).then(False))

    def compare(ours: pl.DataFrame, other: pl.DataFrame) -> str:
        assert ours.equals(other)
        return "the same labels"

    contenders = [Contender("simsearch", simsearch, ours=True), Contender("Polars, taking NaN for a match", by_hand)]
    return Case(f"label, {rows:,} pairs", contenders, compare)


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

    *matrices, rows = _mining_data(*sizes)
    anchors, corpus = (
        pl.DataFrame({"emb": matrix, "text": [f"{prefix}{row}" for row in range(len(matrix))]})
        for prefix, matrix in zip("qd", matrices, strict=True)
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
    yield from (_training_case(*shape) for shape in ((1_000, 768), (300, 1_536), (30_000, 100)))
    yield from (make(rows) for make in (_calibrate_case, _label_case) for rows in (1_000, 1_000_000))
    yield _mining_case("mine 3 negatives, 5,000 anchors, WordNet", (5_000, None))
    yield _mining_case(f"mine with a margin of {MARGIN}, 5,000 anchors, WordNet", (5_000, None), MARGIN)
    yield _mining_case("mine small, 500 anchors, 5,000 rows", (500, 5_000))
