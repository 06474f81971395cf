"""The one search, exact or through inverted lists."""

import math
from typing import Any

import numpy as np

from simsearch.errors import Option, OptionError, SchemaError, require_choice
from simsearch.kernels.cpu import instruction_set
from simsearch.kernels.jit import Array
from simsearch.kernels.storing import FLOAT32_MAX
from simsearch.kernels.visits import as_rules
from simsearch.options import finite_number, whole_number
from simsearch.search.corpus import Corpus
from simsearch.search.exact import search_exactly
from simsearch.search.hits import Hits
from simsearch.search.lists import ListedCorpus
from simsearch.search.rows import Rows
from simsearch.search.schedule import NO_GROUPS, Engine, Request

_NARROW_FILTER = 16  # a filter that passes at most this many times the root of the row count is searched exactly


def cosine_threshold(threshold: float) -> float:
    """Refuse a percentage, which would quietly match nothing. One just past 1 is meant to."""
    if finite_number("threshold", threshold) > 2:
        raise OptionError(f"threshold is a cosine, which lies between -1 and 1; found {threshold!r}")
    return float(threshold)


def check_options(k: int | None, threshold: float | None, metric: str, engine: Any = "auto") -> None:
    if k is not None:
        whole_number("k", k)
    if threshold is not None:
        cosine_threshold(threshold) if metric == "cosine" else finite_number("threshold", threshold)
    require_choice("engine", engine, ("auto", "int8", "faiss"))
    if engine == "int8" and instruction_set() is None:
        raise OptionError(Option("engine='int8'"), " needs an x86 CPU with AVX2, or an ARM one with sdot; use 'auto'")


def search(
    corpus: Corpus,
    queries: Rows,
    *,
    k: int | None = None,
    threshold: float | None = None,
    groups: Array | None = None,
    allowed: Array | None = None,
    live: Array | None = None,
    floors: Array | None = None,
    ceilings: Array | None = None,
    skip: Array | None = None,
    after: Array | None = None,
    before: Array | None = None,
    max_hits: int | None = None,
    engine: Engine = "auto",
    exact: bool = False,
) -> Hits:
    """Return each query's best `k` rows among those that reach `threshold`, which is rounded to float32.

    Per query, `groups` is the corpus group to search (-1 for none), `floors` and `ceilings` inclusive limits on the
    score, `skip` a row to leave out (-1 for none), `after` the last row that is too early, and `before` the first row
    that is too late. Per row, `allowed` is a filter and `live` is false once the row is removed.

    Scores follow the queries' metric, so dot queries can search a cosine corpus's unit rows. Inverted lists, if there
    are any, are used unless `exact`, or the metrics differ.
    """
    check_options(k, threshold, queries.metric, engine)
    if not (len(queries) and queries.width and len(corpus.order)):
        return Hits.empty()
    if queries.width != corpus.rows.width:
        raise SchemaError(f"the queries should have width {corpus.rows.width}; found {queries.width}")
    assert queries.metric == "dot" or corpus.rows.metric == "cosine", "the screens bound cosines of unit rows only"

    cutoffs = np.empty(len(queries), np.float32)
    cutoffs.fill(-np.inf if threshold is None else threshold if abs(threshold) <= FLOAT32_MAX else threshold * np.inf)
    if floors is not None:
        np.maximum(cutoffs, floors, out=cutoffs)
    wanted = NO_GROUPS if groups is None else np.array(groups, np.int64).reshape(len(queries), -1)
    k = None if k is None or k >= len(corpus.order) else int(k)
    lists = corpus.lists if isinstance(corpus, ListedCorpus) else None
    if lists is not None and not exact and groups is None and queries.metric == corpus.rows.metric:
        if allowed is None or not _is_narrow(allowed):
            rules = as_rules(allowed, skip, after, before, ceilings)
            return lists.search(corpus.rows, Request(queries, cutoffs, wanted, rules, k, max_hits, engine), live)
        corpus, allowed = corpus.restricted(allowed), None
    mask = allowed if live is None else live if allowed is None else allowed & live
    rules = as_rules(mask, skip, after, before, ceilings)
    return search_exactly(corpus, Request(queries, cutoffs, wanted, rules, k, max_hits, engine))


def _is_narrow(allowed: Array) -> bool:
    most = _NARROW_FILTER * math.isqrt(len(allowed))
    middle = len(allowed) // 2
    # Most wide filters show themselves in a short stretch, which spares a single query a pass over all rows.
    return all(
        np.count_nonzero(part) <= most for part in (allowed[max(0, middle - 2 * most) : middle + 2 * most], allowed)
    )
