"""What follows from the tables, the first model and the answers: scores, matches, questions and the audit."""

from functools import cached_property

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.labeling.matching import audit
from simsearch.labeling.matching.answers import BLANK, NO, YES, Answers
from simsearch.labeling.matching.blocks import block_shifts, block_worth, find_blocks
from simsearch.labeling.matching.model import Belief, chance, teach
from simsearch.labeling.matching.rivals import Graph
from simsearch.pairing.assign import first_partners
from simsearch.pairing.pair_table import Numbered

_JITTER = 0.1  # questions whose worth differs by less than this share are taken in a random order
_CHOICE = 12  # questions are picked from this many times as many pairs


class Outcome:
    """Pairs are named by their places in `graph`, which holds the candidates and the pairs that were taught.

    After those come the other pairs that have an answer, but one that must not change the model, even as a rival.
    """

    def __init__(self, prior: Belief, graph: Graph, signals: Array, answers: Answers, seed: int) -> None:
        self.signals, self.answers, self._single, self._seed = signals, answers, graph.limited, seed
        self._teaching = answers.teaching()
        keys = graph.a * graph.rows + graph.b
        taught = np.searchsorted(keys, self._teaching.keys)
        self.belief, self.rivals, log_odds = teach(prior, graph, signals, taught, self._teaching.verdicts == YES)
        self._blocks = None
        if not any(prior.single):
            is_match = self._teaching.verdicts == YES
            chances = chance(log_odds)
            chances[taught] = is_match
            self._blocks = find_blocks(graph, chances)
            shifts = block_shifts(self._blocks, log_odds, taught, is_match)
            self.rivals, log_odds = self.rivals + shifts, log_odds + shifts

        unscored = answers.keys[missing_from(keys, answers.keys)]
        self.scored_count = len(keys)
        self.a, self.b = np.divmod(np.concatenate([keys, unscored]), max(1, graph.rows))
        self.rows = graph.rows
        self.log_odds = np.concatenate([log_odds, np.full(len(unscored), -np.inf)])
        places = np.searchsorted(keys, answers.keys)
        places[missing_from(keys, answers.keys)] = len(keys) + np.arange(len(unscored))
        self.verdicts, self._is_audit = np.full(len(self.a), BLANK, np.int8), np.zeros(len(self.a), bool)
        self.verdicts[places], self._is_audit[places] = answers.verdicts, answers.is_audit

    def scores(self, places: Array) -> Array:
        verdicts = self.verdicts[places]
        return np.where(verdicts <= YES, verdicts == YES, chance(self.log_odds[places]))

    def best_first(self, places: Array) -> Array:
        verdicts = self.verdicts[places]
        order = np.where(verdicts <= YES, np.where(verdicts == YES, np.inf, -np.inf), self.log_odds[places])
        return places[np.argsort(-order, kind="stable")]

    def _unopposed(self, places: Array, confirmed: Array) -> Array:
        """Drop the pairs with a record whose single partner is in one of the `confirmed` pairs."""
        is_taken = np.zeros(self.rows, bool)
        is_taken[self.a[confirmed]], is_taken[self.b[confirmed]] = self._single
        return places[~(is_taken[self.a[places]] | is_taken[self.b[places]])]

    @cached_property
    def _guessed(self) -> Array:
        """Return the model's own matches. An audit's answers are still among them, and make way for no other pair."""
        is_taught = (self.verdicts <= YES) & ~self._is_audit
        likely = np.flatnonzero((self.log_odds >= 0) & ~is_taught)
        likely = self._unopposed(likely, np.flatnonzero(is_taught & (self.verdicts == YES)))
        likely = likely[np.argsort(-self.log_odds[likely], kind="stable")]
        kept = likely[first_partners(Numbered(self.a[likely], self.b[likely], self.rows), self._single)]
        left_over = np.setdiff1d(np.flatnonzero(self._is_audit & (self.verdicts == YES)), kept)  # of earlier audits
        return np.sort(self._unopposed(kept, left_over))

    @cached_property
    def matches(self) -> Array:
        standing = self._guessed[self.verdicts[self._guessed] != NO]
        return self.best_first(np.union1d(standing, np.flatnonzero(self.verdicts == YES)))

    @cached_property
    def _audit_order(self) -> tuple[Array, Array]:
        order = audit.shuffled(self._guessed, self._teaching, self._seed)
        return order, np.where(self._is_audit[order], self.verdicts[order], BLANK)

    def to_audit(self, count: int) -> Array:
        order, verdicts = self._audit_order
        return order.compress(verdicts == BLANK)[:count]

    @cached_property
    def audit(self) -> audit.Audit | None:
        return audit.check(*self._audit_order)

    def to_ask(self, count: int) -> Array:
        """Return the least certain pairs, about different records as far as possible."""
        places = np.flatnonzero(self.verdicts == BLANK)
        worth = chance(-np.abs(self.log_odds[places]))  # the chance that the model is wrong
        if self._blocks is not None:
            worth = block_worth(self._blocks[places], worth)
        if len(places) > _CHOICE * count:
            is_near = worth >= -np.partition(-worth, _CHOICE * count)[_CHOICE * count]
            places, worth = places[is_near], worth[is_near]
        noise = np.random.PCG64([self._seed, len(self._teaching.keys)]).random_raw(len(places)) / 2**64
        places = places[np.argsort(-worth * (1 + _JITTER * noise), kind="stable")]
        is_fresh = first_partners(Numbered(self.a[places], self.b[places], self.rows), (True, True))
        return np.concatenate([places[is_fresh], places[~is_fresh]])[:count]


def missing_from(ordered: Array, keys: Array) -> Array:
    """Return which of `keys` a sorted array lacks."""
    return np.asarray(np.searchsorted(ordered, keys) == np.searchsorted(ordered, keys, "right"))
