"""Every measure's formula in plain float64, and every way to reach a measure. A new measure adds a line to CASES."""

import math
import pickle

import numpy as np
import polars as pl
import pyarrow as pa

import simsearch as ss


def dot(a, b):
    return (a * b).sum(-1)


def norm(a):
    return np.sqrt(dot(a, a))


def cosine(a, b):
    return dot(a, b) / (norm(a) * norm(b))


DISTANCES = {
    "cosine": lambda a, b: 1 - cosine(a, b),
    "euclidean": lambda a, b: norm(a - b),
    "manhattan": lambda a, b: np.abs(a - b).sum(-1),
}
ACTIVATIONS = {
    None: lambda x: x,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
    "relu": lambda x: (x + np.abs(x)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
}


def dot_product(m, a, b):
    return dot(a, b) * (a.shape[-1] ** -0.5 if m.scale is True else 1 if m.scale is False else m.scale)


def cosine_embedding_loss(m, a, b, label):
    return np.where(label == 1, 1 - cosine(a, b), np.maximum(0, cosine(a, b) - m.margin))


def contrastive_loss(m, a, b, label):
    distance = DISTANCES[m.distance](a, b)
    return np.where(label == 1, distance, np.maximum(0, m.margin - distance)) ** 2 / 2


def triplet_loss(m, a, positive, negative):
    return np.maximum(0, DISTANCES[m.distance](a, positive) - DISTANCES[m.distance](a, negative) + m.margin)


def trilinear(m, a, b):
    a, b = np.broadcast_arrays(a, b)
    return ACTIVATIONS[m.activation](np.concatenate([a, b, a * b], -1) @ m.weight + m.bias)


def projection(m, a, b):
    bias = 0 if m.bias is None else m.bias
    return cosine(a @ m.weight + bias, b @ m.weight + bias)


def multi_head(m, a, b):
    heads = zip(
        np.split(a @ m.projection_a, m.num_heads, -1), np.split(b @ m.projection_b, m.num_heads, -1), strict=True
    )
    return np.stack([FORMULAS[type(m.inner)](m.inner, x, y) for x, y in heads], -1)


FORMULAS = {
    ss.Cosine: lambda m, a, b: cosine(a, b),
    ss.Dot: dot_product,
    ss.Euclidean: lambda m, a, b: DISTANCES["euclidean"](a, b),
    ss.Manhattan: lambda m, a, b: DISTANCES["manhattan"](a, b),
    ss.CosineEmbeddingLoss: cosine_embedding_loss,
    ss.ContrastiveLoss: contrastive_loss,
    ss.TripletLoss: triplet_loss,
    ss.Bilinear: lambda m, a, b: ACTIVATIONS[m.activation](dot(a @ m.weight, b) + m.bias),
    ss.Trilinear: trilinear,
    ss.Projection: projection,
    ss.MultiHead: multi_head,
}


def weights(*shape):
    return (np.random.default_rng(shape).standard_normal(shape) / math.sqrt(shape[0])).astype(np.float32)


# Each makes a measure for vectors of a given width.
CASES = {
    "cosine": lambda d: ss.Cosine(),
    "dot": lambda d: ss.Dot(),
    "scaled dot": lambda d: ss.Dot(scale=True),
    "euclidean": lambda d: ss.Euclidean(),
    "manhattan": lambda d: ss.Manhattan(),
    "cosine embedding loss": lambda d: ss.CosineEmbeddingLoss(0.1),
    "contrastive": lambda d: ss.ContrastiveLoss(1.1),
    "contrastive euclidean": lambda d: ss.ContrastiveLoss(7.0, "euclidean"),
    "triplet": lambda d: ss.TripletLoss(),
    "triplet cosine": lambda d: ss.TripletLoss(0.2, "cosine"),
    "triplet manhattan": lambda d: ss.TripletLoss(2.0, "manhattan"),
    "bilinear": lambda d: ss.Bilinear(weights(d, d), 0.25),
    "bilinear gelu": lambda d: ss.Bilinear(weights(d, d), -0.5, "gelu"),
    "trilinear": lambda d: ss.Trilinear(weights(3 * d), 0.25, "relu"),
    "projection": lambda d: ss.Projection(weights(d, d + 2)),
    "projection with bias": lambda d: ss.Projection(weights(d, 70), weights(70)),
    "multi-head": lambda d: ss.MultiHead(weights(d, 12), -weights(d, 12)[::-1], 3),
    "multi-head cosine": lambda d: ss.MultiHead(weights(d, 16), weights(d, 16), 2, ss.Cosine()),
    "multi-head bilinear": lambda d: ss.MultiHead(weights(d, 8), weights(d, 20), 4, ss.Bilinear(weights(2, 5), 1.0)),
}


def expected(measure, *operands):
    """Return the formula's result, with NaN for a row that is not finite or not labelled."""
    operands = [np.asarray(operand, np.float64) for operand in operands]
    count = len(measure.vector_operands)
    with np.errstate(all="ignore"):
        scores = np.array(FORMULAS[type(measure)](measure, *operands))
        poison = sum((0 * v).sum(-1) for v in operands[:count]) + sum(0 * label for label in operands[count:])
    return scores + (poison[..., None] if measure.score_shape else poison)


def assert_close(found, wanted, tolerance=1e-5):
    """Compare to within a share of the largest score. NaN must be in the same places."""
    largest = np.abs(wanted[~np.isnan(wanted)]).max(initial=0)
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * max(largest, 1e-300))


def random_operands(measure, rows, width, dtype=np.float32, seed=0):
    generator = np.random.default_rng(seed)
    vectors = generator.standard_normal((len(measure.vector_operands), rows, width))
    if np.dtype(dtype).kind in "iu":
        vectors = generator.integers(-128 * (np.dtype(dtype).kind == "i"), 128, vectors.shape)
    return [*vectors.astype(dtype), *[generator.choice([1, -1], rows)] * measure.labelled]


def fixed(matrix):
    """Return a matrix as an Arrow column, and labels as they are."""
    return (
        pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1]) if matrix.ndim == 2 else pa.array(matrix)
    )


def to_numpy(series):
    """Return scores with NaN for null, having checked that no NaN was there before."""
    flat = series.explode() if isinstance(series.dtype, pl.Array) else series
    assert not flat.is_nan().any()
    if isinstance(series.dtype, pl.Array):
        rows = [[None] * series.dtype.size if row is None else row for row in series.to_list()]
        return np.array(rows, flat.to_numpy().dtype).reshape(len(series), series.dtype.size)
    return series.to_numpy()


def _named(operands):
    """Split operands into a table of the Arrow ones, and each one's name or constant."""
    columns = {f"x{n}": x for n, x in enumerate(operands) if isinstance(x, pa.Array | pa.ChunkedArray)}
    return pa.table(columns), [f"x{n}" if f"x{n}" in columns else x for n, x in enumerate(operands)]


def _through_polars(engine):
    def run(measure, *operands):
        table, (first, *others) = _named(operands)
        frame, expr = pl.from_arrow(table, rechunk=False), ss.sim(first).score(measure, *others).alias("score")
        if engine == "eager":
            return to_numpy(frame.select(expr)["score"])
        query = frame.lazy().select(pickle.loads(pickle.dumps(expr)))
        result = query.collect(engine=engine)
        assert result.schema == query.collect_schema()
        return to_numpy(result["score"])

    return run


def _through_table(measure, *operands):
    table, names = _named(operands)
    return to_numpy(pl.Series(ss.BatchScorer(measure, *names)(table)["score"]))


def _through_stream(measure, *operands):
    table, names = _named(operands)
    scorer = pickle.loads(pickle.dumps(ss.BatchScorer(measure, *names)))
    result = scorer(table.to_reader(max_chunksize=max(17, len(table) // 3))).read_all()
    result.validate(full=True)
    return to_numpy(pl.Series(result["score"]))


# Each takes a measure, then Arrow columns or constants, and returns NumPy scores.
INTERFACES = {
    "call": lambda measure, *operands: measure(*operands),
    "eager": _through_polars("eager"),
    "in-memory": _through_polars("in-memory"),
    "streaming": _through_polars("streaming"),
    "table": _through_table,
    "stream": _through_stream,
}
