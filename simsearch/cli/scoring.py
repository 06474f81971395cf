"""`score`."""

import inspect
import os
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Annotated, Any, Literal

import polars as pl
import typer
from typer import Option

import simsearch as ss
from simsearch.cli.declare import JOB, A, File, NewScore, column_option, command, given
from simsearch.errors import OptionError

if TYPE_CHECKING:
    from simsearch.cli.run import Run
    from simsearch.tables.source import Source

commands = typer.Typer()

MEASURES = {
    "cosine": "Cosine",
    "dot": "Dot",
    "euclidean": "Euclidean",
    "manhattan": "Manhattan",
    "cosine_embedding_loss": "CosineEmbeddingLoss",
    "contrastive_loss": "ContrastiveLoss",
    "triplet_loss": "TripletLoss",
}


def open_measure(name: str, **settings: Any) -> "ss.Measure":
    """Return the measure of that name, or the one saved at that path."""
    from simsearch.measures.learned import load_measure

    known = MEASURES.get(name.lower().replace("-", "_"))
    if known is None and not os.path.exists(os.path.expanduser(name)):
        raise OptionError(f"--measure must be one of {', '.join(MEASURES)}, or a file that fit saved; found {name!r}")
    make = getattr(ss, known) if known else lambda: load_measure(name)
    for setting in settings.keys() - inspect.signature(make).parameters.keys():
        raise OptionError(f"--{setting} does not apply to --measure {name}")
    measure: ss.Measure = make(**settings)
    return measure


def pair_of_columns(data: "Source", a: str | None, b: str | None) -> list[str]:
    if a is None and b is None:
        return data.vector_columns(["a", "b"])
    if a is None or b is None:
        data.column(a or b)  # that there is no such column is the likelier mistake
        raise OptionError("give both --a and --b, or neither")
    return [data.vectors(a), data.vectors(b)]


def _scale(text: str | None) -> bool | float | None:
    try:
        return text if text is None else True if text.lower() == "true" else float(text)
    except ValueError:
        raise OptionError(f"--scale must be a number, or true to divide by √d; found {text!r}") from None


@command(commands, "score pairs.parquet --a emb_a --b emb_b --measure cosine -o scored.parquet", JOB)
def score(
    run: "Run",
    file: File,
    a: A = None,
    b: Annotated[str | None, Option("--b", metavar="COLUMN", help='The second vectors, or one: "[1, 0]".')] = None,
    measure: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(MEASURES)}, or a file that fit saved.")
    ] = "cosine",
    label: Annotated[str | None, column_option('The labels, for a pair loss; "label" by default.')] = None,
    negative: Annotated[str | None, column_option("The third vectors, for triplet_loss.")] = None,
    margin: Annotated[float | None, Option(metavar="NUMBER", help="A loss's margin.")] = None,
    distance: Annotated[
        Literal["cosine", "euclidean", "manhattan"] | None,
        Option(case_sensitive=False, metavar="NAME", help="cosine, euclidean or manhattan, within a loss."),
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="NUMBER", help="Multiply dot by this; true divides it by the width's root.")
    ] = None,
    score: NewScore = "score",
) -> None:
    """Add a similarity, distance or loss to each row of pairs."""
    from simsearch.expr.parse import parse
    from simsearch.jobs.scoring import Scoring

    chosen = open_measure(measure, **given(margin=margin, distance=distance, scale=_scale(scale)))
    if (negative is None) == (len(chosen.vector_operands) == 3):
        raise OptionError("--negative and --measure triplet_loss go together")
    if label is not None and not chosen.labelled:
        raise OptionError(f"--label does not apply to --measure {measure}")
    data = run.read(file)
    operands: list[Any]
    if b is not None and b.lstrip().startswith(("[", "{", "(")) and b not in data.schema:
        operands = [data.vectors(a, option="a"), pl.select(parse(pl.lit(b).alias("--b"))).item().to_numpy()]
    else:
        operands = pair_of_columns(data, a, b)
    operands += [] if negative is None else [data.vectors(negative)]
    operands += [data.column(label or "label")] if chosen.labelled else []

    if run.scheduler or run.job_options or run.writes_folder:
        if run.out is None:
            raise OptionError("with --scheduler, --memory or --work-dir, score needs -o")
        return run.deliver_job(partial(ss.score, data, chosen, *operands, score=score))

    def scored(scoring: Scoring) -> Iterator[pl.DataFrame]:
        for batch in starmap(scoring, run.batches(data, "Scoring")):
            run.remarks.undefined += batch[score].null_count()
            yield batch

    run.deliver(scored(Scoring(data.schema, chosen, operands, score)))
