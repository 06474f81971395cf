"""Tables to pair, and every answer worked out from the full matrix of scores in float64."""

import numpy as np
import polars as pl

SMALL_MEMORY = 8_000  # blocks of a few dozen rows


def table(seed, rows, *, width=5, groups=3, as_list=False):
    """Return rows with copies, near copies, undefined vectors and null keys."""
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(12, width))
    matrix = centres[rng.integers(12, size=rows)] + rng.choice([0, 0.1, 0.5], (rows, 1)) * rng.normal(
        size=(rows, width)
    )
    matrix[rng.random(rows) < 0.03] = 0
    matrix[rng.random(rows) < 0.03, 0] = np.nan
    frame = pl.DataFrame(
        {
            "id": pl.Series([f"{seed}-{row}" for row in range(rows)], dtype=pl.String),
            "key": pl.Series(rng.integers(-1, groups, rows)).replace(-1, None),
            "quality": rng.integers(4, size=rows),
            "emb": pl.Series(matrix.astype(np.float32), dtype=pl.Array(pl.Float32, width)),
        }
    )
    emb = pl.col("emb").arr.to_list() if as_list else pl.col("emb")
    return frame.with_columns(pl.when(pl.Series(rng.random(rows) > 0.03)).then(emb))


def matrix_of(frame, width=5):
    return np.array([[np.nan] * width if row is None else row for row in frame["emb"].to_list()]).reshape(-1, width)


def cosines(a, b):
    """Return what a search reports: the cosine of the unit rows that it stores in float32, rounded once."""
    with np.errstate(invalid="ignore"):
        a, b = ((m / np.linalg.norm(m, axis=1, keepdims=True)).astype(np.float32).astype(float) for m in (a, b))
        products = (a[:, None] * b).sum(axis=2)
        return (products / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))).astype(np.float32)


def scores_of(left, right, by=None, formula=cosines):
    scores = formula(matrix_of(left), matrix_of(right))
    if by:
        scores[left[by].cast(float).to_numpy()[:, None] != right[by].cast(float).to_numpy()] = np.nan
    return scores


def best(scores, k=None, threshold=None):
    """Return (query, row) by query and then best first."""
    least = -np.inf if threshold is None else np.float32(threshold)
    return [
        (query, row)
        for query, own in enumerate(scores)
        for row in sorted(np.flatnonzero(own >= least).tolist(), key=lambda row: -own[row])[:k]
    ]


def mutual_best(scores, k, threshold=None):
    backward = {(query, row) for row, query in best(scores.T, k, threshold)}
    return [pair for pair in best(scores, k, threshold) if pair in backward]


def pairs(scores, k=None, threshold=None, mutual=False):
    scores = scores.copy()
    np.fill_diagonal(scores, np.nan)
    found = {tuple(sorted(pair)) for pair in (mutual_best if mutual else best)(scores, k, threshold)}
    return sorted(found, key=lambda pair: (-scores[pair], pair))


def greedy(scores, threshold, order, history=0):
    """Return each row's partner or None. The first `history` rows of `order` are kept whatever they match."""
    kept, partners = list(order[:history]), {}
    for row in order[history:]:
        reached = [other for other in kept if scores[row, other] >= np.float32(threshold)]
        partners[row] = max(reached, key=lambda other: scores[row, other], default=None)
        if not reached:
            kept.append(row)
    return [partners[row] for row in sorted(partners)]


def components(scores, threshold, order):
    partners = {}
    for first in order:
        if first not in partners:
            partners[first], frontier = None, [first]
            for row in frontier:
                reached = [int(o) for o in np.flatnonzero(scores[row] >= np.float32(threshold)) if o not in partners]
                partners |= dict.fromkeys(reached, first)
                frontier += reached
    return [partners[row] for row in range(len(order))]


def given(way, frame, folder, name):
    """Return the frame as a user might hand it over."""
    if way in ("frame", "blocks"):
        return frame
    if way == "lazy":
        return frame.lazy().filter(pl.col("id").is_not_null())
    if way == "folder":
        (folder / name).mkdir()
        for number, start in enumerate(range(0, frame.height or 1, 45)):
            frame[start : start + 45].write_parquet(folder / name / f"{number:02}.parquet", row_group_size=7)
        return folder / name
    frame.write_parquet(folder / f"{name}.parquet")  # one row group, larger than a block
    return pl.scan_parquet(folder / f"{name}.parquet") if way == "scan" else folder / f"{name}.parquet"


WAYS = ["frame", "blocks", "lazy", "folder", "file", "scan"]


def memory_for(way):
    return {} if way == "frame" else {"memory": SMALL_MEMORY}
