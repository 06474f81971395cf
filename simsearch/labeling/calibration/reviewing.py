"""`review_pairs`: label a fair draw of pairs in a browser."""

from typing import Literal

import polars as pl

from simsearch.errors import Option, SchemaError
from simsearch.labeling.calibration.sampling import identifying_columns, sample_pairs
from simsearch.review.server import serve
from simsearch.review.session import Plan
from simsearch.tables.columns import named
from simsearch.tables.inputs import TableLike, open_source
from simsearch.tables.sealed import SEALED
from simsearch.tables.sheets import IDS, NOT_FIELDS, as_sheet, as_texts, fields_of
from simsearch.tables.store import PathLike

_MOST_PAIRS = 10_000  # some days of answering
_QUEUE = 25


class PairQuestioner:
    kind: Literal["matches", "pairs"] = "pairs"

    def __init__(self, drawn: pl.DataFrame, score: str) -> None:
        ours = {found: name for name in (*IDS, *NOT_FIELDS) if (found := named(name, drawn.columns))}
        drawn = drawn.rename(ours).drop("label", "purpose", strict=False)
        sheet = as_sheet(drawn, score)
        if SEALED not in sheet and all(len(field.columns) == 1 for field in fields_of(sheet.columns)):
            raise SchemaError(
                f"the columns {', '.join(map(repr, drawn.columns))} hold no scores and no pairs; "
                "to match records, name their fields with ",
                Option("on="),
            )
        self.columns = sheet.columns
        self.identity = [name for name in identifying_columns(drawn.schema) if name in sheet and name not in NOT_FIELDS]
        if set(IDS) <= set(sheet.columns):
            self.identity = list(IDS)
        if not self.identity:
            raise SchemaError("a table of pairs needs ids or text to show; it has only numbers and vectors")
        self._sheet = as_texts(sheet).unique(pl.selectors.by_name(self.identity), keep="first", maintain_order=True)

    def plan(self, answers: pl.DataFrame, auditing: bool) -> Plan:
        ours, theirs = (self._keys(table) for table in (self._sheet, answers))
        unanswered = self._sheet.filter(~ours.is_in(theirs.implode()))
        return Plan(unanswered.head(_QUEUE), len(answers) + len(unanswered))

    def _keys(self, table: pl.DataFrame) -> pl.Series:
        cells = pl.selectors.by_name(self.identity).fill_null("").str.replace_all("\r", "")
        return table.select(pl.concat_str(cells, separator="\0").alias("key")).to_series()

    def show(self, answers: pl.DataFrame) -> pl.DataFrame:
        return answers[self.columns]

    def result(self, answers: pl.DataFrame) -> pl.DataFrame:
        return answers


def review_pairs(
    pairs: TableLike, answers: PathLike, *, score: str = "score", port: int = 0, seed: int = 0
) -> pl.DataFrame:
    """Serve a page on which a person labels pairs for `calibrate`, and print its address. It needs the `review` extra.

    The pairs come in random order, up to 10,000 of them, so the answers are a fair draw wherever the person stops.
    It returns when they choose Finish, or on Ctrl-C.

    Args:
        pairs: Scored pairs from `join`, `pairs` or `sample_pairs`, as a table or a path. The page shows every column
            but the vectors, the score, the rank and any label.
        answers: The sheet that each answer is saved to at once, such as "checked.csv". If it exists, the review goes on
            from its answers.
        score: The column of scores. The sheet holds them as codes, which `calibrate` reads.
        port: The port on 127.0.0.1. The default takes any free one.
        seed: Decides the order.

    Returns:
        The answered rows of the sheet, as text.

    Examples:
        >>> answered = review_pairs("candidates.parquet", "checked.csv")  # doctest: +SKIP
        Open http://127.0.0.1:...
        >>> labeler = calibrate(answered, precision=0.95)  # doctest: +SKIP
    """
    source = open_source(pairs)
    source.find_vectors()
    return serve(PairQuestioner(sample_pairs(source, _MOST_PAIRS, seed=seed), score), answers, port)
