"""The learned measures, losses and vector operations through Polars, beside NumPy and PyTorch on bare arrays.

PyTorch's own modules hold the weights, and simsearch reads their state dicts. NumPy is written for speed: it works on
cache-sized tiles, and is split over the cores by hand.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import columns
from benchmarks.harness import Case, Contender

ROWS, WIDTH, HEADS, GROUPS = 300_000, 384, 8, 1000
Call = Callable[[], Any]


def weights(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-0.1, 0.1, shape).astype(np.float32)


W, W2, V, BIAS = weights(WIDTH, WIDTH), weights(WIDTH, WIDTH, seed=1), weights(3 * WIDTH), weights(WIDTH)
QUERY, ONE_BIAS = weights(WIDTH, seed=2), weights(1)
STATES = {
    "bilinear": {"weight": W[None], "bias": ONE_BIAS},
    "projection": {"weight": W, "bias": BIAS},
    "trilinear": {"weight_vector": V, "bias": ONE_BIAS},
    "multi-head": {"tensor_1_projection": W, "tensor_2_projection": W2},
}


def inputs(dtype: str = "float32") -> dict[str, np.ndarray]:
    groups = np.random.default_rng(0).integers(0, GROUPS, ROWS)
    a, b, c = columns.matrices(3, ROWS, WIDTH, dtype)
    return {"a": a, "b": b, "c": c, "y": columns.labels(ROWS) == 1, "g": groups}


def ours(work: str, *, dtype: str = "float32", lazy: bool = False) -> Call:
    import polars as pl

    import simsearch as ss

    frame, a = pl.DataFrame(inputs(dtype)), ss.sim("a")
    bilinear = ss.Bilinear.from_state_dict(STATES["bilinear"], activation=None)
    expression = {
        "trilinear": a.score(ss.Trilinear.from_state_dict(STATES["trilinear"], activation=None), "b"),
        "contrastive": a.contrastive_loss("b", "y"),
        "triplet": a.triplet_loss("b", "c"),
        "normalize": a.normalize(),
        "mean": a.mean(),
        "mean of 1,000 groups": a.mean(),
        "bilinear": a.score(bilinear, "b"),
        "multi-head": a.score(ss.MultiHead.from_state_dict(STATES["multi-head"], num_heads=HEADS, inner=ss.Dot()), "b"),
        "projection": a.score(ss.Projection.from_state_dict(STATES["projection"]), "b"),
        "bilinear with a constant": a.score(bilinear, QUERY),
        "dot": a.dot(QUERY),
    }[work]

    def query(data: Any) -> Any:
        return data.group_by("g").agg(expression).sort("g") if "groups" in work else data.select(expression)

    return (lambda: query(frame.lazy()).collect()) if lazy else partial(query, frame)


def with_numpy(work: str, *, threads: bool) -> Call:
    data, dot = inputs(), np.vecdot

    def cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return dot(a, b) / np.sqrt(dot(a, a) * dot(b, b))

    def contrastive(a: np.ndarray, b: np.ndarray, y: np.ndarray) -> np.ndarray:
        distance = 1 - cosine(a, b)
        return np.where(y, distance, np.maximum(0.5 - distance, 0)) ** 2 / 2

    def triplet(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        near, far = a - b, a - c
        return np.maximum(np.sqrt(dot(near, near)) - np.sqrt(dot(far, far)) + 1, 0)

    def heads(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return dot((a @ W).reshape(len(a), HEADS, -1), (b @ W2).reshape(len(a), HEADS, -1))

    def over_tiles(score: Callable[[slice], Any]) -> Call:
        step = 2048 if work in ("bilinear", "multi-head", "projection", "bilinear with a constant") else 512
        if threads:
            return columns.in_threads(score, ROWS, step)
        return lambda: [score(slice(start, start + step)) for start in range(0, ROWS, step)]

    a = data["a"]
    if work == "mean":
        return lambda: (np.ones(ROWS, np.float32) @ a / ROWS)[None]
    if work == "mean of 1,000 groups":
        from scipy.sparse import csc_array

        members = np.ones(ROWS, np.float32), data["g"], np.arange(ROWS + 1)
        return lambda: csc_array(members, (GROUPS, ROWS)) @ a / np.bincount(data["g"])[:, None]
    if work == "normalize":
        units = [a]
        run = over_tiles(lambda r: np.multiply(a[r], 1 / np.sqrt(dot(a[r], a[r]))[:, None], out=units[0][r]).size)

        def normalize() -> np.ndarray:
            units[0] = np.empty_like(a)
            run()
            return units[0]

        return normalize

    w1, w2, w3 = V.reshape(3, -1)
    folded = W @ QUERY
    names, formula = {
        "trilinear": ("ab", lambda a, b: a @ w1 + b @ w2 + (a * b) @ w3 + ONE_BIAS),
        "contrastive": ("aby", contrastive),
        "triplet": ("abc", triplet),
        "bilinear": ("ab", lambda a, b: dot(a @ W, b) + ONE_BIAS),
        "multi-head": ("ab", heads),
        "projection": ("ab", lambda a, b: cosine(a @ W.T + BIAS, b @ W.T + BIAS)),
        "bilinear with a constant": ("a", lambda a: a @ folded + ONE_BIAS),
    }[work]
    return over_tiles(lambda rows: formula(*[data[name][rows] for name in names]))


def with_torch(work: str) -> Call:
    import torch
    from torch.nn import functional

    torch.set_grad_enabled(False)
    data = {name: torch.from_numpy(array) for name, array in inputs().items()}
    w, w2, v, query, bias = map(torch.from_numpy, (W, W2, V, QUERY, ONE_BIAS))
    linear, bilinear = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Bilinear(WIDTH, WIDTH, 1)
    for module, name in (linear, "projection"), (bilinear, "bilinear"):
        module.load_state_dict({key: torch.from_numpy(array) for key, array in STATES[name].items()})

    def cosine(a: Any, b: Any) -> Any:
        return torch.linalg.vecdot(a, b) / (a.norm(dim=1) * b.norm(dim=1))

    def contrastive(a: Any, b: Any, y: Any) -> Any:
        distance = 1 - cosine(a, b)
        return torch.where(y, distance, functional.relu(0.5 - distance)).square() / 2

    a, groups = data["a"], data["g"]
    whole = {
        "normalize": lambda: functional.normalize(a),
        "mean": lambda: a.mean(0, keepdim=True),
        "mean of 1,000 groups": lambda: (
            torch.zeros(GROUPS, WIDTH).index_add_(0, groups, a) / groups.bincount()[:, None]
        ),
        "bilinear with a constant": lambda: a @ (w @ query) + bias,
    }
    if work in whole:
        return whole[work]
    names, formula = {
        "trilinear": ("ab", lambda a, b: a @ v[:WIDTH] + b @ v[WIDTH:-WIDTH] + (a * b) @ v[-WIDTH:] + bias),
        "contrastive": ("aby", contrastive),
        "triplet": ("abc", partial(functional.triplet_margin_loss, eps=0, reduction="none")),  # we add no epsilon
        "bilinear": ("ab", lambda a, b: bilinear(a, b)[:, 0]),
        "multi-head": ("ab", lambda a, b: ((a @ w) * (b @ w2)).unflatten(1, (HEADS, -1)).sum(2)),
        "projection": ("ab", lambda a, b: cosine(linear(a), linear(b))),
    }[work]
    return lambda: torch.cat([formula(*tile) for tile in zip(*[data[name].split(1024) for name in names], strict=True)])


def multiplying(matrices: int) -> Call:
    """The CPU's peak: as many vector multiply-adds as those products take, all in registers, on every core."""
    import numba

    from simsearch.kernels.lanes import LANES, add_product, full, total

    @numba.njit(nogil=True)
    def spin(steps: int, zeros: np.ndarray) -> float:
        a, b, c, d, e = full(zeros[0]), full(zeros[1]), full(zeros[2]), full(zeros[3]), full(zeros[4])
        for _ in range(steps):
            a, b, c = add_product(a, a, a), add_product(b, b, b), add_product(c, c, c)
            d, e = add_product(d, d, d), add_product(e, e, e)
        return total(a + b + c + d + e)

    per_step = 5 * 2 * LANES  # the same instructions take twice as many float32 numbers
    steps = matrices * ROWS * WIDTH * WIDTH // per_step // columns.THREADS
    return columns.in_threads(lambda _part: spin(steps, np.zeros(5)), columns.THREADS, 1)


def copying() -> Call:
    """The time to read a column and write another, into memory that is already in use, on every core."""
    (source,) = columns.matrices(1, ROWS, WIDTH)
    copy = source.copy()
    return columns.in_threads(lambda rows: np.copyto(copy[rows], source[rows]), ROWS, ROWS // columns.THREADS)


def gathering_nothing() -> Call:
    """The least that a lazy group_by takes to hand a Python function's results to another."""
    import polars as pl

    zeros = pl.col("a").map_batches(lambda a: pl.zeros(len(a), pl.UInt8, eager=True), pl.UInt8, is_elementwise=True)
    return pl.DataFrame(inputs()).lazy().group_by("g").agg(zeros.implode()).collect


def case(work: str, columns_read: int = 0) -> Case:
    contenders = [
        Contender("simsearch, eager", partial(ours, work), columns.sample, ours=True),
        Contender("simsearch, lazy", partial(ours, work, lazy=True), columns.sample, ours=True),
        Contender("NumPy", partial(with_numpy, work, threads=False), columns.sample),
        Contender("PyTorch", partial(with_torch, work), columns.sample),
    ]
    if not work.startswith("mean"):
        contenders.append(
            Contender("NumPy, split over threads", partial(with_numpy, work, threads=True), columns.sample)
        )
    references: dict[str, Callable[[], Call]] = {}
    if work == "bilinear with a constant":
        references["simsearch, plain dot product"] = partial(ours, "dot")
    if work in ("trilinear", "triplet", "bilinear"):
        references |= {f"simsearch, {dtype}": partial(ours, work, dtype=dtype) for dtype in ("float16", "int8")}
    if products := {"bilinear": 1, "multi-head": 2, "projection": 1}.get(work):  # a projection takes two half products
        references["multiplying at the CPU's peak"] = partial(multiplying, products)
    if work == "normalize":
        references["copying the memory"] = copying
    if "groups" in work:
        references["map_batches doing nothing, lazy"] = gathering_nothing
    contenders += [Contender(name, prepare, columns.unchecked, rival=False) for name, prepare in references.items()]
    if columns_read:
        contenders.append(columns.memory_read(columns_read, ROWS, WIDTH))
    return Case(work, contenders, columns.within(2e-5))


def cases() -> Iterator[Case]:
    bound_by_memory = {
        "trilinear": 2,
        "contrastive": 2,
        "triplet": 3,
        "normalize": 0,
        "mean": 1,
        "mean of 1,000 groups": 1,
    }
    for work, columns_read in bound_by_memory.items():
        yield case(work, columns_read)
    yield from map(case, ["bilinear", "multi-head", "projection"])
    yield case("bilinear with a constant", 1)
