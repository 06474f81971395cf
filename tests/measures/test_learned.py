"""Weights: making, checking, saving and loading them."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import simsearch as ss
from simsearch.measures.learned_base import Learned
from tests.measures.reference import ACTIVATIONS, CASES, INTERFACES, assert_close, expected, fixed, weights

SAMPLE = Path(__file__).parents[1] / "samples" / "weights-v1.safetensors"
LEARNED = [name for name, make in CASES.items() if isinstance(make(4), Learned)]
W, V, BIAS = weights(4, 6), weights(12), np.array([0.5], np.float32)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("measure", [ss.Bilinear(weights(5, 70)), ss.MultiHead(weights(5, 6), weights(70, 6), 2)])
def test_the_two_widths_may_differ(interface, measure):
    a, b = weights(30, 5), weights(30, 70)
    run = INTERFACES[interface]
    assert_close(run(measure, fixed(a), fixed(b)), expected(measure, a, b))
    assert_close(run(measure, a[0], fixed(b)), expected(measure, a[0], b))
    assert_close(run(measure, fixed(a), b[0]), expected(measure, a, b[0]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    raw = np.array([-1e30, -800, -3, -0.1, 0, 0.1, 3, 800, 1e30])
    found = ss.Bilinear([[1.0]], activation=activation)(raw[:, None], np.ones((9, 1)))
    np.testing.assert_allclose(found, ACTIVATIONS[activation](raw), rtol=1e-12)


def test_a_callable_activation_leaves_undefined_rows_undefined():
    measure = ss.Trilinear([1, 0, 0], activation=lambda x: np.where(x > 0, 1, 0))
    frame = pl.DataFrame({"a": [[2.0], [-2.0], [math.nan], None]})
    assert frame.select(pl.col("a").sim.score(measure, "a"))["a"].to_list() == [1, 0, None, None]
    with pytest.raises(ss.OptionError, match="keep the shape"):
        ss.Trilinear([1, 0, 0], activation=np.sum)([[1.0], [2.0]], [1.0])


def test_one_undefined_head_is_a_null_element():
    measure = ss.MultiHead(np.eye(4), np.eye(4), 2, ss.Cosine())
    frame = pl.DataFrame({"a": [[0.0, 0, 1, 1], [0.0] * 4, None]})
    assert frame.select(pl.col("a").sim.score(measure, "a"))["a"].to_list() == [[None, 1.0], None, None]


@pytest.mark.parametrize("shape", [(128, 128), (200, 100), (130, 400), (384, 384), (300, 20)])
def test_a_projection_is_accurate_where_the_weights_nearly_cancel_a_vector(shape):
    weight, (a, b) = weights(*shape), weights(2, 50, shape[0])
    weight[1] = -weight[0]
    a[:20] *= 1e-5
    a[:2] = 0
    a[:20, :2] = 1
    measure = ss.Projection(weight)
    found = measure(a, b)
    assert np.isnan(found[:2]).all()
    assert_close(found[2:], expected(measure, a[2:], b[2:]))
    assert (measure(b, b) == 1).all()


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_weights_outside_float32_are_used_as_given(scale):
    a, b = weights(2, 9, 4)
    assert_close(ss.Projection(W.astype(np.float64) * scale)(a, b), expected(ss.Projection(W), a, b))


@pytest.mark.parametrize("scale", [2.0**-1060, 2.0**1021])
def test_float64_at_its_limits(scale):
    a, b = np.array([[[3.0, -7, 5, 6]], [[1.0, 2, -4, 3]]])
    big = W * 64
    np.testing.assert_allclose(ss.Projection(big)(a * scale, b), expected(ss.Projection(big), a, b), rtol=1e-12)


def test_projected_vectors_have_the_projections_cosine():
    measure, (a, b) = ss.Projection(W, weights(6)), weights(2, 9, 4)
    a[3, 0] = np.inf
    projected = measure.project(pl.Series(a))
    assert np.isnan(projected[3]).all()
    assert_close(ss.Cosine()(projected, measure.project(b)), measure(a, b))


def test_random_weights_are_xavier_uniform_and_repeatable():
    for weight, fans in [
        (ss.Bilinear.random(60, 90).weight, 150),
        (ss.Trilinear.random(2000).weight, 6001),
        (ss.Projection.random(100, 50).weight, 150),
        (ss.MultiHead.random(20, 80, num_heads=4, projected_b=20).projection_b, 100),
    ]:
        limit = math.sqrt(6 / fans)
        np.testing.assert_allclose(np.quantile(weight, [0, 0.25, 0.5, 1]) / limit, [-1, -0.5, 0, 1], atol=0.06)
        assert abs(weight).max() <= limit
    assert ss.Bilinear.random(3, seed=1) == ss.Bilinear.random(3, seed=1) != ss.Bilinear.random(3, seed=2)
    assert ss.Bilinear.random(3).bias == ss.Trilinear.random(3).bias == ss.Projection.random(3).bias.any() == 0


def test_the_default_widths_of_a_random_multi_head():
    def shapes(*widths, **options):
        measure = ss.MultiHead.random(*widths, num_heads=2, inner=options.pop("inner", ss.Dot()), **options)
        assert not np.array_equal(measure.projection_a, measure.projection_b)
        return measure.projection_a.shape, measure.projection_b.shape

    assert shapes(4) == ((4, 4), (4, 4))
    assert shapes(4, 6, inner=ss.Bilinear.random(2, 3)) == ((4, 4), (6, 6))
    assert shapes(4, 6, projected_b=4) == ((4, 4), (6, 4))


def test_weights_are_copied_and_read_only():
    weight = W.copy()
    measure = ss.Bilinear(weight)
    weight[:] = 0
    assert np.array_equal(measure.weight, W)
    assert not measure.weight.flags.writeable


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ss.Bilinear(V), ss.SchemaError, r"shape \(width of a, width of b\); found \(12,\)"),
        (lambda: ss.Bilinear([[1, math.nan]]), ss.DataError, r"finite; found nan at \[0, 1\]"),
        (lambda: ss.Bilinear(W, math.inf), ss.DataError, "bias should be finite"),
        (lambda: ss.Bilinear(W, [1, 2]), ss.SchemaError, "bias should have shape"),
        (lambda: ss.Bilinear(W, activation="softmax"), ss.OptionError, "'sigmoid', 'tanh', 'relu', 'gelu'"),
        (lambda: ss.Bilinear.random(0), ss.OptionError, "width"),
        (lambda: ss.Trilinear(V[:4]), ss.SchemaError, "three times"),
        (lambda: ss.Projection(W, V), ss.SchemaError, r"bias should have shape \(6,\)"),
        (lambda: ss.Projection(np.ones((0, 3))), ss.SchemaError, "shape"),
        (lambda: ss.MultiHead(W, W, 4), ss.OptionError, "4 heads do not divide the 6 columns of projection_a"),
        (lambda: ss.MultiHead(W, W[:, :4], 2), ss.SchemaError, "projection_a has 3 .* projection_b has 2"),
        (lambda: ss.MultiHead(W, W, 2, ss.TripletLoss()), ss.OptionError, "one score for two vectors"),
        (lambda: ss.MultiHead(W, W, 2, ss.Cosine), ss.OptionError, "one score for two vectors"),
    ],
)
def test_wrong_weights_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


class Tensor:
    """Like a PyTorch parameter, this gives NumPy its numbers only once it is detached."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.array = array

    def detach(self):
        return self

    def cpu(self):
        return self.array


HEADS = {"tensor_1_projection": W, "tensor_2_projection": -W}
INNER = {"internal_similarity.weight_vector": V[:9], "internal_similarity.bias": BIAS}
STATE_DICTS = [
    ({"weight_matrix": W, "bias": BIAS}, {"activation": "tanh"}, ss.Bilinear(W, 0.5, "tanh")),
    ({"weight": W[None], "bias": BIAS}, {"activation": None}, ss.Bilinear(W, 0.5)),
    ({"weight": W[None]}, {"activation": None}, ss.Bilinear(W)),
    ({"weight_vector": V, "bias": BIAS}, {"activation": None}, ss.Trilinear(V, 0.5)),
    ({"weight": W[:, :4], "bias": V[:4]}, {}, ss.Projection(W[:, :4].T, V[:4])),
    ({"weight": W}, {}, ss.Projection(W.T)),
    (HEADS, {"num_heads": 3, "inner": ss.Dot(2)}, ss.MultiHead(W, -W, 3, ss.Dot(2))),
    (
        HEADS | INNER,
        {"num_heads": 2, "inner": ss.Trilinear, "activation": "relu"},
        ss.MultiHead(W, -W, 2, ss.Trilinear(V[:9], 0.5, "relu")),
    ),
]


@pytest.mark.parametrize(("state", "settings", "wanted"), STATE_DICTS)
def test_state_dicts_as_pytorch_and_allennlp_hold_them(state, settings, wanted, tmp_path):
    kind = type(wanted)
    assert kind.from_state_dict({key: Tensor(value) for key, value in state.items()}, **settings) == wanted
    nested = {f"model._head._{key.replace('.', '._')}": np.ascontiguousarray(value) for key, value in state.items()}
    nested["model.head2.bias"] = np.arange(3)
    save_file(nested, tmp_path / "model.safetensors")
    for prefix in "model._head.", "model.head":
        assert kind.from_state_dict(nested, prefix=prefix, **settings) == wanted
        assert kind.load(tmp_path / "model.safetensors", prefix=prefix, **settings) == wanted


@pytest.mark.parametrize(
    ("kind", "state", "settings", "message"),
    [
        (ss.Bilinear, {"weight_matrix": W, "bias": BIAS}, {}, "pass activation="),
        (ss.MultiHead, HEADS, {}, "pass num_heads= and inner="),
        (ss.MultiHead, HEADS | INNER, {"num_heads": 2, "inner": ss.Dot()}, "would ignore the weights"),
        (ss.MultiHead, HEADS | INNER, {"num_heads": 2, "inner": ss.Trilinear.random(3)}, "would ignore the weights"),
        (ss.MultiHead, HEADS | INNER, {"num_heads": 2, "inner": ss.Trilinear}, "pass activation="),
        (ss.Bilinear, {"weight_matrix": W}, {"activation": None}, "no 'bias'.* keys are 'weight_matrix'"),
        (ss.Bilinear, {"weight": np.ones((2, 3, 3))}, {"activation": None}, r"'weight' should have shape \(1, "),
        (ss.Trilinear, {"weight_vector": V * np.inf, "bias": BIAS}, {"activation": None}, "should be finite"),
        (ss.Projection, {"linear.weight": W}, {}, "prefix=.* keys are 'linear.weight'"),
        (ss.Projection, {"weight": W}, {"activation": "tanh"}, "no setting 'activation'"),
        (ss.Projection, W, {}, "expected a state dict"),
    ],
)
def test_a_state_dict_that_does_not_tell_enough(kind, state, settings, message):
    with pytest.raises(ss.SimsearchError, match=message):
        kind.from_state_dict(state, **settings)


def test_bfloat16_files_load(tmp_path):
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes.fromhex("c03f20c0"))
    assert ss.Projection.load(tmp_path / "w").weight.tolist() == [[1.5], [-2.5]]


@pytest.mark.parametrize("name", LEARNED)
def test_saving_and_loading(name, tmp_path):
    measure, path = CASES[name](6), tmp_path / "gewichte ü.safetensors"
    measure.save(path)
    assert type(measure).load(path) == Learned.load(str(path)) == measure
    settings = {name: getattr(measure, name) for name in measure.settings}
    assert type(measure).from_state_dict(load_file(path), **settings) == measure


def test_the_stored_sample_loads_in_a_new_process():
    script = "import sys; from simsearch.measures.learned import load_measure; print(repr(load_measure(sys.argv[1])))"
    shown = subprocess.run([sys.executable, "-c", script, SAMPLE], capture_output=True, text=True, check=True).stdout
    wanted = ss.MultiHead([[1, 2], [3, 4]], np.eye(2), 2, ss.Bilinear([[2]], 0.5, "relu"))
    assert shown.strip() == repr(wanted)
    assert ss.MultiHead.load(SAMPLE) == wanted


def test_what_cannot_be_saved_leaves_the_earlier_file(tmp_path):
    class Mine(ss.Dot):
        pass

    path = tmp_path / "w.safetensors"
    path.write_text("earlier")
    for measure in ss.Bilinear(W, activation=np.tanh), ss.MultiHead(W, W, 2, ss.Trilinear(V[:9], activation=abs)):
        with pytest.raises(ss.OptionError, match="callable activation"):
            measure.save(path)
    with pytest.raises(ss.OptionError, match="Mine"):
        ss.MultiHead(W, W, 2, Mine()).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_any_damaged_byte_is_noticed_or_harmless(tmp_path):
    data, path = SAMPLE.read_bytes(), tmp_path / "w"
    for place in range(len(data)):
        for damaged in data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ss.StorageError):
                Learned.load(path)


def test_files_that_are_something_else(tmp_path):
    path = tmp_path / "w.safetensors"
    with pytest.raises(ss.StorageError, match="holds a MultiHead, not a Bilinear"):
        ss.Bilinear.load(SAMPLE)
    with pytest.raises(ss.OptionError, match="does not have num_heads=1"):
        ss.MultiHead.load(SAMPLE, num_heads=1)
    with safe_open(SAMPLE, "np") as file:
        header = json.loads(file.metadata()["simsearch"])
    save_file(load_file(SAMPLE), path, {"simsearch": json.dumps(header | {"version": 2})})
    with pytest.raises(ss.StorageError, match="format version 2"):
        ss.MultiHead.load(path)
    path.write_bytes(b"PK\x03\x04" + bytes(100))
    with pytest.raises(ss.StorageError, match=r"torch\.save"):
        ss.MultiHead.load(path)


@pytest.mark.parametrize(("width", "projected", "rank"), [(384, 8, 8), (384, 384, 4), (200, 200, 100), (30, 5, 5)])
def test_a_projection_is_accurate_near_the_null_space_of_its_weights(width, projected, rank):
    weight = weights(width, rank) @ weights(rank, projected)
    null_space = np.linalg.svd(weight.astype(np.float64))[0][:, rank:].T
    seen, b = weights(2, 600, width) / 17
    a = (weights(600, width - rank) @ null_space + np.geomspace(1e-5, 1, 600)[:, None] * seen).astype(np.float32)
    measure = ss.Projection(weight)
    np.testing.assert_allclose(measure(a, b), expected(measure, a, b), rtol=0, atol=2e-5)
