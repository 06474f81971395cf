"""Learning a measure from labelled pairs."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from simsearch.errors import DataError, LimitError, Option, OptionError, SchemaError, require_choice
from simsearch.kernels.jit import Array
from simsearch.labeling.calibration.sampling import hold_out, read_holdout
from simsearch.labeling.fitting.models import (
    BilinearModel,
    Model,
    Pairs,
    ProjectionModel,
    Side,
    TrilinearModel,
    basis_of,
    widened,
    within_basis,
)
from simsearch.labeling.fitting.training import CosineEmbedding, Logistic, Loss, minimise
from simsearch.measures.learned import Bilinear, Projection, Trilinear
from simsearch.measures.learned_base import Learned
from simsearch.options import finite_number
from simsearch.parallel import serial_blas
from simsearch.progress import progress
from simsearch.search.copies import first_copies
from simsearch.search.rows import read_rows, report_undefined
from simsearch.tables.inputs import TableLike, open_source
from simsearch.vectors.arrow import ArrowVectors
from simsearch.vectors.labels import read_labels

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)  # strongest first, each starting where the last ended
PATIENCE = 2  # penalties in a row that may fail to improve
UNCHOSEN_PENALTY = 1e-2
DAMPINGS = (3.0, 0.3, 0.03, 0.003)  # of the whitening, against the mean strength of a direction
LEAST_HELD_OUT = 3  # of each label
MOST_MATRIX_WIDTH = 4096

_MODELS: dict[type[Learned], type[Model]] = {
    Projection: ProjectionModel,
    Bilinear: BilinearModel,
    Trilinear: TrilinearModel,
}
MakeLoss = Callable[[Array, Array], Loss]  # from the starting scores and the labels


def fit(
    train: TableLike,
    a: str,
    b: str,
    label: str = "label",
    *,
    measure: type[Learned] | Literal["projection", "bilinear", "trilinear"] = "projection",
    loss: Literal["logistic", "cosine_embedding"] = "logistic",
    margin: float | None = None,
    penalty: float | None = None,
    whiten: bool = True,
    holdout: float | TableLike = 0.2,
    seed: int = 0,
) -> Learned:
    """Learn a measure that scores similar pairs above dissimilar ones.

    It starts from plain cosine, and leaves it only as far as that helps on held-out pairs. Give `calibrate` other pairs
    than these.

    Args:
        train: The pairs, as a table or a path. Unlabelled pairs, and those with an undefined vector, are left out.
        a: The column of first vectors.
        b: The column of second vectors.
        label: The column of labels: 1 or true for similar; 0, -1 or false for dissimilar; null for unlabelled.
        measure: "projection", "bilinear" or "trilinear", or that class. A projection treats both sides alike; the
            others can tell them apart. Only "bilinear" takes two widths.
        loss: "logistic", of the scaled score, or "cosine_embedding".
        margin: The margin of the cosine embedding loss; None means 0.
        penalty: The weight of the L2 pull towards the start. None lets the held-out pairs choose it.
        whiten: Whether to try shrinking the directions that all the vectors share, before training. It does not apply
            to "trilinear".
        holdout: The share of the pairs that makes the choices, and is then trained on too. Or another table, which only
            makes the choices. With 0, or under three pairs of either label, there is no whitening and the penalty is
            0.01.
        seed: Decides which pairs are held out.

    Returns:
        A `Projection`, `Bilinear` or `Trilinear`, for `.sim.score`, `join(measure=...)` or `save`.

    Examples:
        >>> import polars as pl
        >>> pairs = pl.DataFrame({"a": [[1, 2], [1, 2]], "b": [[1, -2], [-1, 2]], "label": [1, 0]})
        >>> measure = fit(pairs, "a", "b")
        >>> measure([1, 2], [1, -2]) > measure([1, 2], [-1, 2])
        True
    """
    kind = _model_kind(measure)
    make_loss = _loss_maker(loss, margin)
    if penalty is not None and finite_number("penalty", penalty) < 0:
        raise OptionError(Option("penalty"), f" must not be negative; found {penalty!r}")

    holdout = read_holdout(holdout)
    tables = [train] if isinstance(holdout, float) else [train, holdout]
    pairs, in_first = _read_pairs(kind, tables, a, b, label)
    with serial_blas():
        basis = basis_of(pairs) if kind.full_matrix else None
    if basis is not None:
        pairs = within_basis(basis, pairs)
    if isinstance(holdout, float):
        held, final = hold_out(pairs.similar, holdout, seed), pairs
    else:
        held, final = ~in_first, pairs.take(in_first)
    if final.similar.all() or not final.similar.any():
        counts = f"{final.similar.sum():,} similar and {(~final.similar).sum():,} dissimilar"
        raise DataError(f"fit needs pairs of both kinds; column {label!r} has {counts} pairs with defined vectors")

    penalties: Sequence[float] = PENALTIES if penalty is None else (penalty,)
    with serial_blas(), progress("Fitting", 2 * len(penalties)) as advance:
        if np.bincount(pairs.similar[held], minlength=2).min() >= LEAST_HELD_OUT:
            can_whiten = whiten and kind.full_matrix and pairs.a.records.shape[1] == pairs.b.records.shape[1]
            learning, judging = pairs.take(~held), pairs.take(held)
            damping = _choose_damping(kind, make_loss, learning, judging) if can_whiten else None
            if penalty is None:
                penalties = _choose_penalties(kind, make_loss, learning, judging, damping, advance)
        elif len(tables) > 1:
            raise DataError(f"the holdout table needs at least {LEAST_HELD_OUT} similar and as many dissimilar pairs")
        else:
            damping, penalties = None, (UNCHOSEN_PENALTY if penalty is None else penalty,)

        model, point, objective = _start(kind, make_loss, final, damping)
        for step in penalties:
            point = minimise(model, objective, step, point)
            advance(1)
        fitted = model.measure(point[1:])
        if basis is not None and isinstance(fitted, Projection | Bilinear):
            return type(fitted)(widened(basis, fitted.weight))
        return fitted


def _model_kind(measure: object) -> type[Model]:
    for learned, kind in _MODELS.items():
        if measure is learned or measure == learned.__name__.lower():
            return kind
    raise OptionError(
        Option("measure"), f" must be 'projection', 'bilinear' or 'trilinear', or that class; found {measure!r}"
    )


def _loss_maker(loss: str, margin: float | None) -> MakeLoss:
    require_choice("loss", loss, ("logistic", "cosine_embedding"))
    if loss == "cosine_embedding":
        chosen = CosineEmbedding(0.0 if margin is None else finite_number("margin", margin))
        return lambda scores, similar: chosen
    if margin is not None:
        raise OptionError(Option("margin"), " belongs to ", Option("loss='cosine_embedding'"))
    return Logistic.suited_to


def _read_pairs(kind: type[Model], tables: Sequence[TableLike], a: str, b: str, label: str) -> tuple[Pairs, Array]:
    """Return the usable pairs of all the tables, and which of them come from the first."""
    widths: list[int | None] = [None, None]
    parts = []
    for table in tables:
        source = open_source(table)
        a, b, label = source.vectors(a), source.vectors(b), source.labels(label)
        frame = source.frame([a, b, label])
        similar, labelled = read_labels(f"column {label!r}", frame[label])
        sides = [
            read_rows(ArrowVectors(f"column {name!r}", frame[name]), metric=kind.metric, width=width)
            for name, width in zip((a, b), widths, strict=True)
        ]
        widths = [side.matrix.shape[1] for side in sides]
        usable = labelled & sides[0].defined & sides[1].defined
        report_undefined(f"columns {a!r} and {b!r}", int(labelled.sum() - usable.sum()))
        if not usable.any():
            raise DataError(f"no row has a label in column {label!r} and vectors in columns {a!r} and {b!r}")
        _check_widths(kind, a, b, sides[0].matrix.shape[1], sides[1].matrix.shape[1])
        parts.append((sides[0].matrix[usable], sides[1].matrix[usable], similar[usable]))
    matrix_a, matrix_b, similar = (np.concatenate(column) for column in zip(*parts, strict=True))
    return Pairs(_side(matrix_a), _side(matrix_b), similar), np.arange(len(similar)) < len(parts[0][2])


def _check_widths(kind: type[Model], a: str, b: str, width_a: int, width_b: int) -> None:
    if width_a != width_b and kind is not BilinearModel:
        raise SchemaError(
            f"column {a!r} has width {width_a} and column {b!r} has {width_b}; two widths need ",
            Option("measure='bilinear'"),
        )
    if kind.full_matrix and max(width_a, width_b) > MOST_MATRIX_WIDTH:
        raise LimitError(
            f"a matrix is fitted to vectors of width {MOST_MATRIX_WIDTH} at most; found {max(width_a, width_b)}. "
            "Shorten them, or use ",
            Option("measure='trilinear'"),
        )


def _side(matrix: Array) -> Side:
    firsts, rows = np.unique(first_copies(matrix), return_inverse=True)
    records = matrix[firsts]
    length = float(np.sqrt(np.einsum("rw,rw->", records, records, dtype=np.float64) / len(records))) or 1.0
    return Side(np.divide(records, length, out=records, dtype=np.float64), rows, length)


def _start(kind: type[Model], make_loss: MakeLoss, pairs: Pairs, damping: float | None) -> tuple[Model, Array, Loss]:
    model = kind(pairs, None if damping is None else pairs.whitening(damping))
    point = np.zeros(1 + model.size)
    return model, point, make_loss(model.forward(point[1:])[0], pairs.similar)


def _merit(judge: Model, loss: Loss, point: Array) -> tuple[float, ...]:
    return loss.merit(judge.forward(point[1:])[0], judge.pairs.similar, point[0])


def _choose_damping(kind: type[Model], make_loss: MakeLoss, learning: Pairs, judging: Pairs) -> float | None:
    def merit(damping: float | None) -> tuple[float, ...]:
        model, point, loss = _start(kind, make_loss, learning, damping)
        return _merit(kind(judging, model.whitening), loss, point)

    return max((None, *DAMPINGS), key=merit)


def _choose_penalties(
    kind: type[Model],
    make_loss: MakeLoss,
    learning: Pairs,
    judging: Pairs,
    damping: float | None,
    advance: Callable[[float], None],
) -> tuple[float, ...]:
    """Return the penalties down to the best one; none if the start is better than any training."""
    model, point, loss = _start(kind, make_loss, learning, damping)
    judge = kind(judging, model.whitening)
    merits = [_merit(judge, loss, point)]
    for penalty in PENALTIES:
        point = minimise(model, loss, penalty, point)
        merits.append(_merit(judge, loss, point))
        advance(1)
        if max(merits) not in merits[-PATIENCE:]:
            break
    return PENALTIES[: merits.index(max(merits))]
