"""Every table function is exact under every measure, on corpora too large for a shortlist to hide a mistake."""

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.pairing import brute

WEIGHT, BIAS, THIRDS = (np.random.default_rng(5).normal(size=size) for size in ((5, 5), 5, (3, 5)))


class Lopsided(ss.Measure):
    """A user's own: no inner product, and not symmetric."""

    def fill(self, out, a, b):
        out[:] = np.maximum(a.astype(float), 2 * b).sum(axis=1)


class NotACosine(ss.Cosine):
    def fill(self, out, a, b):
        out[:] = -np.abs(a.astype(float) - b).max(axis=1)


class Mahalanobis(ss.Measure):
    higher_is_closer = False

    def whitened(self, matrix):
        return (matrix[:, :, None] * WEIGHT).sum(axis=1)

    def fill(self, out, a, b):
        out[:] = np.square(self.whitened(a) - self.whitened(b)).sum(axis=1)

    def inner_product(self, width):
        return ss.InnerProduct(self.whitened, self.whitened, "euclidean", finish=np.square)


def trilinear(a, b):
    return (a @ THIRDS[0])[:, None] + b @ THIRDS[1] + (a * THIRDS[2]) @ b.T


MEASURES = {
    "dot": (ss.Dot(), lambda a, b: a @ b.T),
    "scaled dot": (ss.Dot(scale=True), lambda a, b: a @ b.T / 5**0.5),
    "negative dot": (ss.Dot(scale=-3), lambda a, b: -3 * a @ b.T),
    "projection": (ss.Projection(WEIGHT, BIAS), lambda a, b: brute.cosines(a @ WEIGHT + BIAS, b @ WEIGHT + BIAS)),
    "bilinear": (ss.Bilinear(WEIGHT), lambda a, b: a @ WEIGHT @ b.T),
    "tanh": (ss.Bilinear(WEIGHT / 40, 0.2, "tanh"), lambda a, b: np.tanh(a @ WEIGHT @ b.T / 40 + 0.2)),
    "callable": (ss.Bilinear(WEIGHT, 0, lambda x: -abs(x - 3)), lambda a, b: -abs(a @ WEIGHT @ b.T - 3)),
    "trilinear": (ss.Trilinear(THIRDS.ravel(), 1.0), lambda a, b: trilinear(a, b) + 1),
    "euclidean": (ss.Euclidean(), lambda a, b: np.linalg.norm(a[:, None] - b, axis=2)),
    "manhattan": (ss.Manhattan(), lambda a, b: np.abs(a[:, None] - b).sum(axis=2)),
    "own": (Lopsided(), lambda a, b: np.maximum(a[:, None], 2 * b).sum(axis=2)),
    "subclass": (NotACosine(), lambda a, b: -np.abs(a[:, None] - b).max(axis=2)),
    "own distance": (Mahalanobis(), lambda a, b: np.square((a[:, None] - b) @ WEIGHT).sum(axis=2)),
}
every_measure = pytest.mark.parametrize(("measure", "formula"), MEASURES.values(), ids=MEASURES)


def table(seed, rows):
    matrix = np.random.default_rng(seed).normal(size=(rows, 5))
    matrix[7::50, 2] = np.nan
    return pl.DataFrame({"id": range(rows), "key": np.arange(rows) % 2, "emb": matrix})


def closeness(measure, formula, left, right, by=None, share=0.01):
    """Return scores that are highest for the closest, their sign, and a threshold that lies clear of every score."""
    sign = 1 if measure.higher_is_closer else -1
    scores = sign * brute.scores_of(left, right, by, formula)
    ordered = np.sort(scores[np.isfinite(scores)])[::-1]
    around = ordered[int(share * len(ordered)) :][:30]
    gap = np.diff(around).argmin()
    return scores, sign, float(around[gap : gap + 2].mean())


@every_measure
@pytest.mark.parametrize("way", ["frame", "blocks", "index"])
def test_join(measure, formula, way):
    left, right = table(1, 40), table(2, 900)
    other = ss.Index.build(right, id="id", metric="dot") if way == "index" else right
    memory = "60kB" if way == "blocks" else "1GB"
    for k, has_threshold, mutual, by in [(3, False, False, None), (None, True, False, "key"), (4, True, True, None)]:
        scores, sign, least = closeness(measure, formula, left, right, by)
        options = {"k": k, "threshold": sign * least if has_threshold else None, "mutual": mutual, "by": by}
        result = ss.join(left, other, measure=measure, memory=memory, **options)
        expected = (brute.mutual_best if mutual else brute.best)(scores, k, least if has_threshold else None)
        assert expected
        assert sorted(result.select("id", "id_right").rows()) == sorted(expected)
        wanted = sign * scores[result["id"], result["id_right"]]
        np.testing.assert_allclose(result["score"], wanted, atol=1e-5, rtol=1e-6)
        assert result.select((sign * pl.col("score").diff().over("id") <= 0).all()).item()


@every_measure
@pytest.mark.parametrize("memory", ["1GB", "60kB"])
def test_pairs_and_dedupe_take_the_earlier_row_first(measure, formula, memory):
    rows = table(3, 260)
    scores, sign, least = closeness(measure, formula, rows, rows, share=0.02)
    scores = np.where(np.arange(260)[:, None] < np.arange(260), scores, scores.T)
    options = {"measure": measure, "memory": memory}
    assert sorted(ss.pairs(rows, k=2, **options)[:, :2].rows()) == sorted(brute.pairs(scores, 2))
    options["threshold"] = sign * least
    assert sorted(ss.pairs(rows, **options)[:, :2].rows()) == sorted(brute.pairs(scores, None, least))
    assert ss.dedupe(rows, **options)["duplicate_of"].to_list() == brute.greedy(scores, least, list(range(260)))
    grouped = ss.dedupe(rows, components=True, **options)
    assert grouped["duplicate_of"].to_list() == brute.components(scores, least, list(range(260)))


@every_measure
def test_a_reported_score_is_a_threshold_that_includes_its_pair(measure, formula):
    left, right = table(1, 5), table(2, 300)
    ranked = ss.join(left[:1], right, k=20, measure=measure)
    for count in (1, 7, 20):
        assert ss.join(left[:1], right, threshold=ranked["score"][count - 1], measure=measure).equals(ranked[:count])


def test_a_bilinear_measure_joins_two_widths():
    rng = np.random.default_rng(0)
    left, right, weight = rng.normal(size=(30, 7)), rng.normal(size=(2_000, 19)), rng.normal(size=(7, 19))
    result = ss.join(left, right, k=1, measure=ss.Bilinear(weight))
    assert result["row_right"].to_list() == (left @ weight @ right.T).argmax(axis=1).tolist()
    with pytest.raises(ss.SchemaError, match="width"):
        ss.pairs(left, k=1, measure=ss.Bilinear(weight))


def test_an_activation_that_ties_scores_gives_one_result_for_any_memory():
    left, right, saturated = table(1, 20), table(2, 500), ss.Bilinear(100 * WEIGHT, activation="sigmoid")
    whole = ss.join(left, right, k=3, measure=saturated)
    assert whole["score"].to_list() == [1] * len(whole)
    assert whole.equals(ss.join(left, right, k=3, measure=saturated, memory="20kB"))


def test_only_candidates_rerank():
    left, right = table(1, 40), table(2, 900)
    scores, shortlist = (
        brute.scores_of(left, right, formula=each) for each in (MEASURES["bilinear"][1], brute.cosines)
    )
    shortlisted = np.full_like(scores, np.nan)
    for pair in brute.best(shortlist, 25):
        shortlisted[pair] = scores[pair]
    result = ss.join(left, right, k=2, measure=ss.Bilinear(WEIGHT), candidates=25, memory="60kB")
    assert result.select("id", "id_right").rows() == brute.best(shortlisted, 2) != brute.best(scores, 2)


class Angle(ss.Measure):
    """Its `finish` is undefined beyond the range of a cosine."""

    higher_is_closer = False

    def fill(self, out, a, b):
        out[:] = np.arccos(ss.Cosine()(a, b))

    def inner_product(self, width):
        return ss.InnerProduct(metric="cosine", finish=np.arccos)


@pytest.mark.parametrize("threshold", [-1, 0.5, 2.8, 4])
def test_a_finish_need_only_be_defined_for_cosines(threshold):
    left, right = table(1, 20), table(2, 100)
    angles = np.arccos(brute.scores_of(left, right))
    result = ss.join(left, right, threshold=threshold, measure=Angle())
    assert sorted(result.select("id", "id_right").rows()) == sorted(brute.best(-angles, None, -threshold))


@pytest.mark.parametrize(
    ("higher", "form", "message"),
    [
        (True, {"metric": "euclidean"}, "higher_is_closer"),
        (False, {}, "higher_is_closer"),
        (True, {"finish": np.negative}, "higher_is_closer"),
        (True, {"metric": "l2"}, "metric"),
    ],
)
def test_an_inner_product_that_would_find_the_worst_rows_is_refused(higher, form, message):
    class Mistaken(ss.Dot):
        higher_is_closer = higher

        def inner_product(self, width):
            return ss.InnerProduct(**form)

    with pytest.raises(ss.OptionError, match=message):
        ss.pairs(table(1, 5), k=1, measure=Mistaken())


def test_a_cosine_index_alone_cannot_show_that_its_lengths_were_one():
    with pytest.raises(ss.OptionError, match="lengths"):
        ss.pairs(ss.Index.build(table(1, 5)), k=1, measure=ss.Euclidean())
