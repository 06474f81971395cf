"""The `.sim` namespace."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import polars as pl
from numpy.typing import ArrayLike

from simsearch.errors import OptionError
from simsearch.expr.measures import as_column, mean, normalize, score
from simsearch.expr.parse import parse
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.learned import Projection
from simsearch.measures.losses import ContrastiveLoss, CosineEmbeddingLoss, Distance, TripletLoss
from simsearch.measures.operations import Norm, Project
from simsearch.measures.plain import Cosine, Dot, Euclidean, Manhattan

if TYPE_CHECKING:
    from simsearch.index.index import Index

Operand: TypeAlias = str | pl.Expr | pl.Series | Sequence[float] | Array
Label: TypeAlias = str | pl.Expr | pl.Series | int | bool


class SimNamespace:
    """Expressions over a column of vectors.

    An operand is a column name, an expression or one constant vector. A score is Float64 if a column is float64, else
    Float32. It is null for a null or empty row, and for a row with a null, NaN or infinite element.
    """

    def __init__(self, vectors: Operand) -> None:
        self._vectors = vectors

    def score(self, measure: Measure, *others: Operand | Label) -> pl.Expr:
        """Apply any measure, with these vectors as its first operand.

        >>> import simsearch as ss
        >>> pl.DataFrame({"a": [[1.0, 2.0]]}).select(pl.col("a").sim.score(ss.Dot(scale=10), [3, 4])).item()
        110.0
        """
        return score(measure, [self._vectors, *others])

    def cosine(self, other: Operand) -> pl.Expr:
        """a·b / (|a| |b|). It lies in [-1, 1], is exactly 1 for identical vectors, and is null for a zero vector.

        >>> df = pl.DataFrame({"a": [[3.0, 4.0], [0.0, 0.0], None], "b": [[4.0, 3.0]] * 3})
        >>> df.select(pl.col("a").sim.cosine("b")).to_series().to_list()
        [0.96, None, None]
        """
        return self.score(Cosine(), other)

    def dot(self, other: Operand, *, scale: bool | float = False) -> pl.Expr:
        """a·b, divided by √d if `scale` is True, or multiplied by `scale` if it is a number. Integers do not wrap.

        >>> df = pl.DataFrame({"a": [[127, 127]]}, schema={"a": pl.Array(pl.Int8, 2)})
        >>> df.select(pl.col("a").sim.dot("a")).item()
        32258.0
        """
        return self.score(Dot(scale), other)

    def euclidean(self, other: Operand) -> pl.Expr:
        """The straight-line distance |a - b|.

        >>> pl.DataFrame({"a": [[3, 4]]}).select(pl.col("a").sim.euclidean([0, 0])).item()
        5.0
        """
        return self.score(Euclidean(), other)

    def manhattan(self, other: Operand) -> pl.Expr:
        """The sum of absolute differences.

        >>> pl.DataFrame({"a": [[3, 4]]}).select(pl.col("a").sim.manhattan([0, 0])).item()
        7.0
        """
        return self.score(Manhattan(), other)

    def cosine_embedding_loss(self, other: Operand, label: Label, *, margin: float = 0.0) -> pl.Expr:
        """1 - cos where the label is 1 or true; max(0, cos - margin) where it is -1, 0 or false; null where null.

        >>> df = pl.DataFrame({"a": [[1, 0]] * 3, "b": [[0, 1]] * 3, "label": [1, -1, None]})
        >>> df.select(pl.col("a").sim.cosine_embedding_loss("b", "label")).to_series().to_list()
        [1.0, 0.0, None]
        """
        return self.score(CosineEmbeddingLoss(margin), other, label)

    def contrastive_loss(
        self, other: Operand, label: Label, *, margin: float = 0.5, distance: Distance = "cosine"
    ) -> pl.Expr:
        """d² / 2 for a similar pair at distance d, and max(0, margin - d)² / 2 for a dissimilar one.

        >>> df = pl.DataFrame({"a": [[1, 0]] * 2, "b": [[0, 1], [1, 0]], "label": [True, False]})
        >>> df.select(pl.col("a").sim.contrastive_loss("b", "label")).to_series().to_list()
        [0.5, 0.125]
        """
        return self.score(ContrastiveLoss(margin, distance), other, label)

    def triplet_loss(
        self, positive: Operand, negative: Operand, *, margin: float = 1.0, distance: Distance = "euclidean"
    ) -> pl.Expr:
        """max(0, d(anchor, positive) - d(anchor, negative) + margin), with these vectors as the anchors.

        >>> pl.DataFrame({"a": [[0, 0]]}).select(pl.col("a").sim.triplet_loss([3, 4], [0, 2])).item()
        4.0
        """
        return self.score(TripletLoss(margin, distance), positive, negative)

    def norm(self) -> pl.Expr:
        """The Euclidean length |a|.

        >>> pl.DataFrame({"a": [[3, 4]]}).select(pl.col("a").sim.norm()).item()
        5.0
        """
        return self.score(Norm())

    def normalize(self) -> pl.Expr:
        """a / |a|, as an Array or a List like the input. It is null for a zero vector.

        >>> pl.DataFrame({"a": [[0, 4], [0, 0]]}).select(pl.col("a").sim.normalize()).to_series().to_list()
        [[0.0, 1.0], None]
        """
        return normalize(as_column(self._vectors))

    def project(self, weight: ArrayLike | Projection, bias: ArrayLike | None = None) -> pl.Expr:
        """a @ weight + bias, as an Array. `weight` has shape (width, projected width), or is a `Projection`.

        >>> pl.DataFrame({"a": [[1, 2]]}).select(pl.col("a").sim.project([[1], [10]])).to_series().to_list()
        [[21.0]]
        """
        if not isinstance(weight, Projection):
            return self.score(Project(weight, bias))
        if bias is not None:
            raise OptionError("a Projection brings its own bias; leave out bias=")
        return self.score(weight.project)

    def mean(self) -> pl.Expr:
        """The centroid of the column, or of each group in `group_by` and `over`. Undefined rows are left out.

        >>> df = pl.DataFrame({"g": [1, 1, 1, 2], "a": [[0, 2], [2, 4], None, None]})
        >>> df.group_by("g", maintain_order=True).agg(pl.col("a").sim.mean())["a"].to_list()
        [[1.0, 3.0], None]
        """
        return mean(as_column(self._vectors))

    def nearest(
        self, index: "Index", k: int | None = None, *, threshold: float | None = None, where: pl.Expr | None = None
    ) -> pl.Expr:
        """Each row's best hits in an index, as List(Struct(id, score)); null for an undefined row.

        The options are those of `Index.search`. The expression sees the index as it is now, not later updates.

        >>> import simsearch as ss
        >>> index = ss.Index.build([[1.0, 0.0], [0.0, 1.0]])
        >>> pl.DataFrame({"a": [[0.0, 2.0], None]}).select(pl.col("a").sim.nearest(index, k=1)).to_series().to_list()
        [[{'id': 1, 'score': 1.0}], None]
        """
        from simsearch.expr.nearest import nearest  # loads FAISS, which scoring does without

        return nearest(as_column(self._vectors), index, k, threshold, where)

    def parse(self, *, dtype: type[pl.Float32 | pl.Float64] | None = None, width: int | None = None) -> pl.Expr:
        """Read vectors exported as text (JSON, Python, NumPy, pgvector, Postgres) or as Spark ML's struct.

        The result is a List of `dtype` (Float64 by default), or an Array if `width` is given. An empty cell is null,
        and one that is no vector is an error naming its row. A column that holds vectors already is left as it is.

        >>> pl.DataFrame({"a": ["[1, 2.5]", "{3,4}", ""]}).select(pl.col("a").sim.parse()).to_series().to_list()
        [[1.0, 2.5], [3.0, 4.0], None]
        """
        return parse(self._vectors, dtype=dtype, width=width)


def sim(vectors: Operand) -> SimNamespace:
    """Return the namespace of `pl.col(...).sim`, in a form that type checkers see, and that also takes a constant.

    >>> pl.DataFrame({"a": [[3.0, 4.0]]}).select(sim([1, 0]).cosine("a")).item()
    0.6
    """
    return SimNamespace(vectors)
