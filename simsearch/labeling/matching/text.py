"""A text column as sets of tokens, in which a rare token weighs more than a common one."""

from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.tokens import compare_tokens, find_tokens, sketch_tokens, split_words

SKETCH_WIDTH = 512
_FIRST_SLOTS = 1 << 16
_UNSEEN_ROWS = 50  # in a tiny table, a token of two rows is still rare


class Words(NamedTuple):
    """The rows of a column, as `split_words` writes them."""

    text: Array
    starts: Array


class Counts(NamedTuple):
    """In how many of `rows` rows each token was found."""

    rows: int
    hashes: Array
    counts: Array


class Overlap(NamedTuple):
    """How alike the tokens of some pairs are, by weights that lie between 0 and 1."""

    cosine: Array
    shared: Array  # the total weight of the tokens that both sides have
    lighter: Array  # that of all the tokens of the side which has less; 0 if it has none
    rarest_shared: Array
    conflict: Array  # both sides have a token this rare that the other lacks
    rarest_unshared: Array


def words_of(cells: pl.Series) -> Words:
    """Split text into words, without letter case or accents. Each Chinese or Japanese character is a word."""
    cells = cells.fill_null("")
    if cells.str.len_bytes().sum() != cells.str.len_chars().sum():
        cells = cells.str.normalize("NFKD").str.replace_all(r"[\u0300-\u036f\u2019]", "").str.normalize("NFC")
        cells = cells.str.replace_all(r"\p{Pd}", "-").str.replace_all(r"[^\w\x00-\x7f]", " ")
        cells = cells.str.replace_all(r"[\p{Han}\p{Hiragana}\p{Katakana}]", " $0 ")
    column = cells.str.to_lowercase().str.replace_all("'", "", literal=True).to_arrow().cast(pa.large_string())
    _, offsets, data = column.buffers()
    starts = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    text = np.frombuffer(data or b"", np.uint8)
    words = Words(np.empty(len(text) + 2 * len(column), np.uint8), np.zeros(len(starts), np.int64))
    split_words(frozen(text), frozen(starts), *words)
    return words


class Tokens:
    """Each row's distinct tokens of one kind. `earlier` counts keep the weights of a small batch as they were."""

    def __init__(self, words: Words, kind: int, earlier: Counts | None = None) -> None:
        self._tokens, self._starts = np.empty(len(words.text), np.uint32), np.zeros(len(words.starts), np.int64)
        size, distinct = _FIRST_SLOTS, -1
        while distinct < 0:
            seen = np.zeros((size // 2, 3), np.uint32)
            distinct = find_tokens(*words, kind, self._tokens, self._starts, np.zeros(size, np.uint32), seen)
            size *= 8
        self.total = int(self._starts[-1])
        self._tokens.resize(self.total, refcheck=False)
        self._hashes, counts = seen[: distinct + 1, :2].T.copy()
        rows = len(words.starts) - 1
        if earlier is not None:
            _, ours, theirs = np.intersect1d(self._hashes, earlier.hashes, return_indices=True)
            counts[ours], rows = np.maximum(counts[ours], earlier.counts[theirs]), max(rows, earlier.rows)
        self.counts = Counts(rows, self._hashes[1:], counts[1:])
        rarity = np.log((rows + _UNSEEN_ROWS) / np.maximum(counts, 1)) / np.log(rows + _UNSEEN_ROWS)
        self._weights = np.square(rarity, dtype=np.float32)

    @property
    def weight(self) -> float:
        """The weights of all the rows' tokens together."""
        return float(np.take(self._weights, self._tokens).sum())

    @property
    def has_any(self) -> Array:
        return np.diff(self._starts) > 0

    def compare(self, a: Array, b: Array) -> Overlap:
        marks, out = np.full((2, len(self._weights)), -1, np.int32), np.empty((6, len(a)), np.float32)
        compare_tokens(self._tokens, self._starts, self._weights, frozen(a), frozen(b), marks, out)
        shared, total_a, total_b, rarest_shared, only_a, only_b = out
        cosine = shared / (np.sqrt(total_a * total_b) + np.float32(1e-20))
        unshared = np.minimum(only_a, only_b), np.maximum(only_a, only_b)
        return Overlap(cosine, shared, np.minimum(total_a, total_b), rarest_shared, *unshared)

    def rows_with(self, weights: Array) -> Array:
        """Return how many rows have a token of each weight."""
        return np.asarray(np.float32(self.counts.rows + _UNSEEN_ROWS) ** (1 - np.sqrt(weights)))

    def sketch(self) -> Array:
        """Return a short vector for each row. Their cosines are close to those of the whole sets."""
        places, signs = self._hashes % SKETCH_WIDTH, 1.0 - 2 * (self._hashes // SKETCH_WIDTH % 2)
        values = (np.sqrt(self._weights) * signs).astype(np.float32)
        out = np.zeros((len(self._starts) - 1, SKETCH_WIDTH), np.int8)
        sketch_tokens(self._tokens, self._starts, values, places, np.empty(SKETCH_WIDTH, np.float32), out)
        return out
