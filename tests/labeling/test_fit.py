from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest
from threadpoolctl import threadpool_info

import simsearch as ss
from simsearch import parallel
from simsearch.labeling.fitting.models import BilinearModel, Pairs, ProjectionModel, Side, TrilinearModel
from simsearch.labeling.fitting.training import CosineEmbedding, Logistic, objective

MODELS = [ProjectionModel, BilinearModel, TrilinearModel]


def noisy_pairs(size=600, seed=0, width=12, length=1.0):
    """Similar pairs agree in the first half of their elements; the rest is noise."""
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, size, width))
    label = random.random(size) < 0.3
    b[label, : width // 2] = a[label, : width // 2]
    a, b = (length * side / np.linalg.norm(side, axis=1, keepdims=True) for side in (a, b))
    return pl.DataFrame({"a": a.astype(np.float32), "b": b.astype(np.float32), "label": label})


def average_precision(measure, frame):
    scored = frame.with_columns(score=pl.col("a").sim.score(measure, "b"))
    return ss.Labeler.from_thresholds(0).evaluate(scored).average_precision


def small_model(kind, *, whitened):
    random = np.random.default_rng(0)
    a, b = (Side(random.normal(size=(rows, 5)) / 2, random.integers(rows, size=40), rows / 3) for rows in (7, 9))
    pairs = Pairs(a, b, random.random(40) < 0.4)
    model = kind(pairs, pairs.whitening(0.3) if whitened and kind.full_matrix else None)
    return model, random.normal(size=1 + model.size) / 10


@pytest.mark.parametrize("loss", [Logistic(4.0, 0.2), CosineEmbedding(0.1)], ids=repr)
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_agree_with_finite_differences(kind, loss):
    model, point = small_model(kind, whitened=True)

    def value(moved):
        return objective(moved, model, loss, 0.01)[0]

    differences = [(value(point + step) - value(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))]
    np.testing.assert_allclose(objective(point, model, loss, 0.01)[1], differences, atol=1e-7)


@pytest.mark.parametrize("kind", MODELS)
def test_the_measure_returned_scores_as_it_did_in_training(kind):
    model, point = small_model(kind, whitened=True)
    a, b = (side.records[side.rows] * side.length for side in (model.pairs.a, model.pairs.b))
    np.testing.assert_allclose(model.measure(point[1:])(a, b), model.forward(point[1:])[0], atol=1e-9)


def test_the_cosine_embedding_loss_is_the_public_one():
    frame = noisy_pairs(50)
    a, b, label = (column.to_numpy() for column in frame)
    expected = ss.CosineEmbeddingLoss(0.2)(a, b, label).mean()
    assert CosineEmbedding(0.2)(ss.Cosine()(a, b), label, 0.0)[0] == pytest.approx(expected)


@pytest.mark.parametrize("measure", [ss.Projection, ss.Bilinear, ss.Trilinear])
def test_it_starts_from_cosine(measure):
    frame = noisy_pairs(100)
    model = ss.fit(frame, "a", "b", measure=measure, penalty=1e6, whiten=False)
    assert isinstance(model, measure)
    np.testing.assert_allclose(model(frame["a"], frame["b"]), ss.Cosine()(frame["a"], frame["b"]), atol=1e-4)


@pytest.mark.parametrize("loss", ["logistic", "cosine_embedding"])
@pytest.mark.parametrize("measure", ["projection", "bilinear", "trilinear"])
def test_it_beats_cosine_on_new_pairs(measure, loss):
    model, test = ss.fit(noisy_pairs(), "a", "b", measure=measure, loss=loss), noisy_pairs(seed=1)
    assert average_precision(model, test) > average_precision(ss.Cosine(), test) + 0.05


@pytest.mark.parametrize("length", [1e-6, 1e6])
@pytest.mark.parametrize("measure", ["projection", "bilinear", "trilinear"])
def test_the_length_of_the_vectors_does_not_matter(measure, length):
    model = ss.fit(noisy_pairs(length=length), "a", "b", measure=measure)
    assert average_precision(model, noisy_pairs(seed=1, length=length)) > 0.85


def test_held_out_pairs_keep_it_from_learning_noise():
    def pairs(seed):
        random = np.random.default_rng(seed)
        a, b = random.normal(size=(2, 300, 48))
        label = random.random(300) < 0.4
        return pl.DataFrame({"a": a, "b": b + 0.3 * a * label[:, None], "label": label})

    chosen, loose = (ss.fit(pairs(0), "a", "b", penalty=penalty) for penalty in (None, 1e-6))
    cosine = average_precision(ss.Cosine(), pairs(1))
    assert average_precision(chosen, pairs(1)) > cosine - 0.01 > average_precision(loose, pairs(1))


def test_a_holdout_table_chooses_and_is_not_trained_on():
    frame, valid = noisy_pairs(), noisy_pairs(200, seed=1)
    options = {"penalty": 0.01, "whiten": False}
    with_table, alone = (ss.fit(frame, "a", "b", holdout=holdout, **options) for holdout in (valid, 0))
    np.testing.assert_allclose(with_table.weight, alone.weight, atol=0.02)
    assert average_precision(ss.fit(frame, "a", "b", holdout=valid), noisy_pairs(seed=2)) > 0.95


def test_it_is_repeatable_and_leaves_out_unusable_rows(caplog):
    frame = noisy_pairs(200)
    unusable = {"a": [None, [0.0] * 12, [1.0] * 12], "b": [[1.0] * 12] * 3, "label": [True, False, None]}
    mixed = pl.concat([pl.DataFrame(unusable, frame.schema), frame])
    assert ss.fit(mixed.lazy(), "a", "b", seed=5) == ss.fit(frame.to_arrow(), "a", "b", seed=5)
    assert [record.undefined_rows for record in caplog.records] == [2]


def test_threads_change_nothing_and_blas_is_left_as_it_was():
    frame = noisy_pairs(1_500, width=128)
    alone = partial(ss.fit, frame, "a", "b", penalty=0.1, holdout=0)
    with parallel.thread_limit(1):
        expected = alone()
    with ThreadPoolExecutor(2) as pool:
        before = threadpool_info()
        assert [future.result() for future in (pool.submit(alone), pool.submit(alone))] == [expected] * 2
        assert threadpool_info() == before


def test_two_pairs_are_enough():
    frame = pl.DataFrame({"a": [[1, 0], [1, 0]], "b": [[1, 1], [1, -1]], "label": [1, -1]})
    similar, dissimilar = ss.fit(frame, "a", "b")(frame["a"], frame["b"])
    assert similar > dissimilar


def test_only_bilinear_takes_two_widths():
    def narrowed(seed):
        return noisy_pairs(seed=seed).with_columns(pl.col("b").arr.to_list().list.head(6))

    assert average_precision(ss.fit(narrowed(0), "a", "b", measure="bilinear"), narrowed(1)) > 0.85
    with pytest.raises(ss.SchemaError, match="width 12 and column 'b' has 6"):
        ss.fit(narrowed(0), "a", "b")


@pytest.mark.parametrize(
    ("frame", "options", "error", "message"),
    [
        (noisy_pairs(20).with_columns(label=1), {}, ss.DataError, "20 similar and 0 dissimilar"),
        (noisy_pairs(0), {}, ss.DataError, "no row has"),
        (noisy_pairs(20).with_columns(a=1.0), {}, ss.SchemaError, "column 'a' should hold vectors"),
        (noisy_pairs(20), {"label": "y"}, ss.SchemaError, "no column 'y'"),
        (noisy_pairs(20), {"measure": ss.Cosine()}, ss.OptionError, "'projection'"),
        (noisy_pairs(20), {"loss": "hinge"}, ss.OptionError, "'logistic'"),
        (noisy_pairs(20), {"margin": 0.2}, ss.OptionError, "cosine_embedding"),
        (noisy_pairs(20), {"penalty": -1}, ss.OptionError, "negative"),
        (noisy_pairs(20), {"holdout": noisy_pairs(2)}, ss.DataError, "holdout table"),
        (noisy_pairs(4, width=4100), {}, ss.LimitError, "4096"),
    ],
)
def test_bad_input(frame, options, error, message):
    with pytest.raises(error, match=message):
        ss.fit(frame, "a", "b", **options)


@pytest.mark.parametrize("measure", ["projection", "bilinear"])
@pytest.mark.parametrize("options", [{}, {"holdout": 0}])
def test_fewer_records_than_elements_fit_as_they_would_at_full_width(measure, options, monkeypatch):
    random, frame = np.random.default_rng(0), noisy_pairs(60, width=8)
    layer, shared = random.normal(size=(8, 160)), 3 * random.normal(size=160)
    frame = frame.with_columns(pl.Series(side, frame[side].to_numpy() @ layer + shared) for side in "ab")
    shortened = ss.fit(frame, "a", "b", measure=measure, **options).weight
    monkeypatch.setattr("simsearch.labeling.fitting.fit.basis_of", lambda pairs: None)
    full = ss.fit(frame, "a", "b", measure=measure, **options).weight
    moved = np.linalg.norm(full - np.median(full.diagonal()) * np.eye(160))
    assert 0 < np.linalg.norm(shortened - full) < 0.15 * moved  # reordering the rows changes 0.03 of it


def test_vectors_that_are_all_zero_fit_finite_weights():
    zeros = noisy_pairs(60).with_columns(a=np.zeros((60, 3)), b=np.zeros((60, 3)))
    assert np.isfinite(ss.fit(zeros, "a", "b", measure="bilinear").weight).all()
