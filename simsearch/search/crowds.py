"""Finding crowds: many rows that are copies or near copies of each other, such as empty strings or boilerplate.

Codes taken from the corpus's centre cannot tell a crowd's rows apart, so each would need an exact score. A crowd
therefore becomes a corpus of its own, whose centre lies among its rows.
"""

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array
from simsearch.measures.linear import LinearMap
from simsearch.search.codes import centre_of, matrix_of, sample_of
from simsearch.search.corpus import Corpus, Slots
from simsearch.search.leading import offsets, product

_SAMPLE = 512
_FEWEST_SAMPLED, _FEWEST_ROWS = 5, 128
_RADIUS = 0.5  # of a crowd, as a share of its distance from the corpus's centre


def _is_near(points: Array, leaders: Array, transposed: LinearMap) -> Array:
    """Say for each point and leader, both taken from the centre, whether the point is in the leader's crowd."""
    with np.errstate(all="ignore"):
        squares, leader_squares = (np.einsum("rw,rw->r", each, each) for each in (points, leaders))
        near: Array = squares[:, None] + (1 - _RADIUS**2) * leader_squares <= 2 * product(points, transposed)
    return near


def _leaders(sample: Array, fewest: float) -> Array:
    """Return a row from each crowd of the sample, the largest first."""
    near, chosen = _is_near(sample, sample, LinearMap(sample.T)), []
    sizes = near.sum(axis=0)
    while sizes.max() >= fewest:
        chosen.append(sizes.argmax())
        crowd = near[:, chosen[-1]].copy()
        sizes -= near[crowd].sum(axis=0)
        near[crowd] = False
    return sample[chosen]


def split(corpus: Corpus) -> list[Corpus]:
    """Return the rows outside any crowd, and then each crowd; or nothing, if the rows do not come apart."""
    rows, order = corpus.rows, corpus.order
    centre = centre_of(rows, order)
    sample = offsets(sample_of(rows, order, _SAMPLE), centre)
    leaders = _leaders(sample, max(_FEWEST_SAMPLED, _FEWEST_ROWS * len(sample) / len(order)))
    if not len(leaders):
        return []
    transposed = LinearMap(leaders.T)

    def label(span: tuple[int, int]) -> Array:
        near = _is_near(offsets(matrix_of(rows, order[slice(*span)]), centre), leaders, transposed)
        return np.where(near.any(axis=1), 1 + near.argmax(axis=1), 0).astype(np.uint8)

    labels = np.concatenate(parallel.run(label, parallel.spans(len(order), 1024)))
    parts = [corpus.at_slots(np.flatnonzero(labels == number)) for number in np.unique(labels)]
    return parts if len(parts) > 1 else []


def first_of_each_group(corpus: Corpus, count: int) -> Corpus:
    sizes = np.minimum(np.diff(corpus.bounds), count)
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    slots = np.arange(bounds[-1]) + np.repeat(corpus.bounds[:-1] - bounds[:-1], sizes)
    return Corpus(corpus.rows, Slots(corpus.order[slots], bounds))
