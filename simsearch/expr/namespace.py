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
from simsearch.tables.parsing import Packed

if TYPE_CHECKING:
    from simsearch.index.index import Index

Operand: TypeAlias = str | pl.Expr | pl.Series | Sequence[float] | Array
Label: TypeAlias = str | pl.Expr | pl.Series | int | bool


class SimNamespace:
    """Expressions over a column of vectors, reached as `pl.col("emb").sim`.

    A score is Float64 if a column is float64, else Float32. It is null for a null or empty row, and for a row with a
    null, NaN or infinite element.

    Args:
        vectors: A column name, an expression or one constant vector.

    Examples:
        >>> pl.DataFrame({"a": [[3.0, 4.0]]}).select(pl.col("a").sim.cosine([1, 0])).item()
        0.6
    """

    def __init__(self, vectors: Operand) -> None:
        self._vectors = vectors

    def score(self, measure: Measure, *others: Operand | Label) -> pl.Expr:
        """Apply any measure, with these vectors as its first operand.

        Args:
            measure: A built-in measure, a learned one or your own.
            *others: The measure's other operands, in its order, with any label last. Each is a column name, an
                expression or a constant.

        Returns:
            A score for each row, or an Array of them if the measure gives several.

        Examples:
            >>> import simsearch as ss
            >>> pl.DataFrame({"a": [[1.0, 2.0]]}).select(pl.col("a").sim.score(ss.Dot(scale=10), [3, 4])).item()
            110.0
        """
        return score(measure, [self._vectors, *others])

    def cosine(self, other: Operand) -> pl.Expr:
        """Compute the cosine similarity, a·b / (|a| |b|).

        Args:
            other: A column name, an expression or one constant vector.

        Returns:
            A score in [-1, 1] for each row. It is exactly 1 for identical vectors, and null for a zero vector.

        Examples:
            >>> df = pl.DataFrame({"a": [[3.0, 4.0], [0.0, 0.0], None], "b": [[4.0, 3.0]] * 3})
            >>> df.select(pl.col("a").sim.cosine("b")).to_series().to_list()
            [0.96, None, None]
        """
        return self.score(Cosine(), other)

    def dot(self, other: Operand, *, scale: bool | float = False) -> pl.Expr:
        """Compute the dot product, a·b.

        Args:
            other: A column name, an expression or one constant vector.
            scale: False leaves the product as it is. True divides it by the square root of the width. A number
                multiplies it.

        Returns:
            A score for each row. Integers do not wrap.

        Examples:
            >>> df = pl.DataFrame({"a": [[127, 127]]}, schema={"a": pl.Array(pl.Int8, 2)})
            >>> df.select(pl.col("a").sim.dot("a")).item()
            32258.0
        """
        return self.score(Dot(scale), other)

    def euclidean(self, other: Operand) -> pl.Expr:
        """Compute the straight-line distance, |a - b|.

        Args:
            other: A column name, an expression or one constant vector.

        Returns:
            A distance for each row.

        Examples:
            >>> pl.DataFrame({"a": [[3, 4]]}).select(pl.col("a").sim.euclidean([0, 0])).item()
            5.0
        """
        return self.score(Euclidean(), other)

    def manhattan(self, other: Operand) -> pl.Expr:
        """Compute the sum of absolute differences.

        Args:
            other: A column name, an expression or one constant vector.

        Returns:
            A distance for each row.

        Examples:
            >>> pl.DataFrame({"a": [[3, 4]]}).select(pl.col("a").sim.manhattan([0, 0])).item()
            7.0
        """
        return self.score(Manhattan(), other)

    def cosine_embedding_loss(self, other: Operand, label: Label, *, margin: float = 0.0) -> pl.Expr:
        """Compute 1 - cos for a similar pair, and max(0, cos - margin) for a dissimilar one.

        Args:
            other: A column name, an expression or one constant vector.
            label: A column name, an expression or one constant: 1 or true for a similar pair; -1, 0 or false for a
                dissimilar one; null for unlabelled.
            margin: A dissimilar pair costs nothing once its cosine is down to this.

        Returns:
            A loss for each row; null where the pair is unlabelled.

        Examples:
            >>> df = pl.DataFrame({"a": [[1, 0]] * 3, "b": [[0, 1]] * 3, "label": [1, -1, None]})
            >>> df.select(pl.col("a").sim.cosine_embedding_loss("b", "label")).to_series().to_list()
            [1.0, 0.0, None]
        """
        return self.score(CosineEmbeddingLoss(margin), other, label)

    def contrastive_loss(
        self, other: Operand, label: Label, *, margin: float = 0.5, distance: Distance = "cosine"
    ) -> pl.Expr:
        """Compute d² / 2 for a similar pair at distance d, and max(0, margin - d)² / 2 for a dissimilar one.

        Args:
            other: A column name, an expression or one constant vector.
            label: A column name, an expression or one constant: 1 or true for a similar pair; -1, 0 or false for a
                dissimilar one; null for unlabelled.
            margin: A dissimilar pair costs nothing once it is this far apart.
            distance: How distance is measured: "cosine" (1 - cos), "euclidean" or "manhattan".

        Returns:
            A loss for each row; null where the pair is unlabelled.

        Examples:
            >>> df = pl.DataFrame({"a": [[1, 0]] * 2, "b": [[0, 1], [1, 0]], "label": [True, False]})
            >>> df.select(pl.col("a").sim.contrastive_loss("b", "label")).to_series().to_list()
            [0.5, 0.125]
        """
        return self.score(ContrastiveLoss(margin, distance), other, label)

    def triplet_loss(
        self, positive: Operand, negative: Operand, *, margin: float = 1.0, distance: Distance = "euclidean"
    ) -> pl.Expr:
        """Compute max(0, d(anchor, positive) - d(anchor, negative) + margin), with these vectors as the anchors.

        Args:
            positive: What should be near the anchor: a column name, an expression or one constant vector.
            negative: What should be far from it, given in the same way.
            margin: How much further away than the positive the negative should be.
            distance: How distance is measured: "cosine" (1 - cos), "euclidean" or "manhattan".

        Returns:
            A loss for each row.

        Examples:
            >>> pl.DataFrame({"a": [[0, 0]]}).select(pl.col("a").sim.triplet_loss([3, 4], [0, 2])).item()
            4.0
        """
        return self.score(TripletLoss(margin, distance), positive, negative)

    def norm(self) -> pl.Expr:
        """Compute the Euclidean length, |a|.

        Returns:
            A length for each row.

        Examples:
            >>> pl.DataFrame({"a": [[3, 4]]}).select(pl.col("a").sim.norm()).item()
            5.0
        """
        return self.score(Norm())

    def normalize(self) -> pl.Expr:
        """Scale each vector to length 1.

        Returns:
            An Array or a List of floats, like the input. It is null for a zero vector.

        Examples:
            >>> pl.DataFrame({"a": [[0, 4], [0, 0]]}).select(pl.col("a").sim.normalize()).to_series().to_list()
            [[0.0, 1.0], None]
        """
        return normalize(as_column(self._vectors))

    def project(self, weight: ArrayLike | Projection, bias: ArrayLike | None = None) -> pl.Expr:
        """Multiply each vector by a matrix: a @ weight + bias.

        Args:
            weight: A matrix of shape (width, projected width), or a `Projection`, which brings its own bias.
            bias: A vector of the projected width. None adds nothing.

        Returns:
            An Array of the projected width.

        Examples:
            >>> pl.DataFrame({"a": [[1, 2]]}).select(pl.col("a").sim.project([[1], [10]])).to_series().to_list()
            [[21.0]]
        """
        if not isinstance(weight, Projection):
            return self.score(Project(weight, bias))
        if bias is not None:
            raise OptionError("a Projection brings its own bias; leave out bias=")
        return self.score(weight.project)

    def mean(self) -> pl.Expr:
        """Compute the centroid of the column, or of each group in `group_by` and `over`.

        Returns:
            One vector, as an Array or a List like the input. Undefined rows are left out, and a group of nothing else
            gives null.

        Examples:
            >>> df = pl.DataFrame({"g": [1, 1, 1, 2], "a": [[0, 2], [2, 4], None, None]})
            >>> df.group_by("g", maintain_order=True).agg(pl.col("a").sim.mean())["a"].to_list()
            [[1.0, 3.0], None]
        """
        return mean(as_column(self._vectors))

    def nearest(
        self, index: "Index", k: int | None = None, *, threshold: float | None = None, where: pl.Expr | None = None
    ) -> pl.Expr:
        """Find each row's best hits in an index.

        Args:
            index: The index to search. The expression sees it as it is now, not later updates.
            k: The most hits for a row. None means 10, or no limit if there is a `threshold`.
            threshold: The least score, inclusive. None sets no bound.
            where: An expression over the index's kept columns, which a hit must pass. None allows every row.

        Returns:
            A List(Struct(id, score)) for each row, best first; null for an undefined row.

        Examples:
            >>> import simsearch as ss
            >>> index = ss.Index.build([[1.0, 0.0], [0.0, 1.0]])
            >>> df = pl.DataFrame({"a": [[0.0, 2.0], None]})
            >>> df.select(pl.col("a").sim.nearest(index, k=1)).to_series().to_list()
            [[{'id': 1, 'score': 1.0}], None]
        """
        from simsearch.expr.nearest import nearest  # loads the search, which scoring does without

        return nearest(as_column(self._vectors), index, k, threshold, where)

    def parse(
        self,
        *,
        dtype: type[pl.Float32 | pl.Float64] | None = None,
        width: int | None = None,
        packed: Packed | None = None,
    ) -> pl.Expr:
        """Read vectors that were exported as text, as Spark ML's struct, or packed into bytes or integers.

        Text may be that of JSON, Python, NumPy, pgvector or Postgres. An empty cell is null, and one that is no vector
        is an error that names its row. Without arguments, a column that holds vectors already is left as it is.

        Args:
            dtype: `pl.Float32` or `pl.Float64`. By default text gives Float64, "bits" and "offset" give Int8, and the
                other packings Float32.
            width: The width that every vector must have. The result is then an Array, and by default a List.
            packed: How bytes, base64 or integers encode each vector. "float32", "float16" and "bfloat16" are the
                little-endian bytes or bit patterns of such numbers. "bits" makes each bit 1 or -1, so that cosine ranks
                as Hamming distance does. "offset" takes 128 from each byte. "plain" takes the integers as they are.
                By default nothing is decoded.

        Returns:
            An expression with a vector for each row.

        Examples:
            >>> pl.DataFrame({"a": ["[1, 2.5]", "{3,4}", ""]}).select(pl.col("a").sim.parse()).to_series().to_list()
            [[1.0, 2.5], [3.0, 4.0], None]
            >>> pl.DataFrame({"a": ["AACAPwAAIEA="]}).select(pl.col("a").sim.parse(packed="float32")).item().to_list()
            [1.0, 2.5]
        """
        return parse(self._vectors, dtype=dtype, width=width, packed=packed)


def sim(vectors: Operand) -> SimNamespace:
    """Return the namespace of `pl.col(...).sim`, in a form that type checkers see.

    Args:
        vectors: A column name, an expression or one constant vector.

    Returns:
        The namespace, whose methods make expressions.

    Examples:
        >>> pl.DataFrame({"a": [[3.0, 4.0]]}).select(sim([1, 0]).cosine("a")).item()
        0.6
    """
    return SimNamespace(vectors)
