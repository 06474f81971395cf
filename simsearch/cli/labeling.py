"""`sample`, `calibrate`, `label`, `mine` and `fit`."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import polars as pl
import typer
from typer import Argument, Option

import simsearch as ss
from simsearch.atomic import replacing
from simsearch.cli.declare import (
    JOB,
    READING,
    TABLE,
    A,
    By,
    File,
    Id,
    Label,
    MaxPairs,
    Measure,
    On,
    Recall,
    Score,
    Seed,
    column_option,
    columns_option,
    command,
    given,
    out_option,
)
from simsearch.cli.scoring import open_measure, pair_of_columns
from simsearch.errors import OptionError, require_unused

if TYPE_CHECKING:
    from simsearch.cli.run import Run
    from simsearch.tables.source import Source

commands = typer.Typer()

CHARTS: dict[str, dict[str, Any]] = {
    "png": {"format": "png", "scale_factor": 2},
    "svg": {"format": "svg"},
    "pdf": {"format": "pdf"},
    "html": {"format": "html", "inline": True},  # opens without a network
}
HigherIsCloser = Option("--higher-is-closer/--lower-is-closer", help="The second is for distances.")


def _number(help: str, metavar: str = "NUMBER") -> Any:
    return Option(metavar=metavar, help=help)


def _holdout(run: "Run", text: str | None) -> "float | Source | None":
    try:
        return None if text is None else float(text)
    except ValueError:
        return run.read(str(text))


@command(commands, "sample candidates.parquet -n 500 -o to_label.csv", TABLE + READING)
def sample(
    run: "Run",
    file: File,
    n: Annotated[int, Option("-n", "--n", metavar="N", help="How many pairs to draw.")],
    exclude: Annotated[str | None, Option(metavar="FILE", help="An earlier draw, whose pairs are left out.")] = None,
    skip: Annotated[int, _number("Leave out this many from the start of the draw.", "N")] = 0,
    seed: Seed = 0,
    score: Annotated[str | None, Option("--score", metavar="COLUMN", help="The scores, which a sheet hides.")] = None,
    vectors: Annotated[bool, Option("--vectors", help="Keep the vectors in a sheet, for fit.")] = False,
) -> None:
    """Draw candidate pairs at random, for people to label. As .csv, .tsv or .xlsx, they make an answer sheet."""
    from simsearch.tables.columns import find_column
    from simsearch.tables.paths import kind_of
    from simsearch.tables.sheets import SHEET_KINDS, as_sheet, check_unanswered

    candidates, earlier = run.read(file), None if exclude is None else run.read(exclude)
    is_sheet = run.out is not None and kind_of(run.out) in SHEET_KINDS
    if is_sheet and not vectors:
        candidates.find_vectors()
    drawn = ss.sample_pairs(candidates.lazy(), n, exclude=earlier, skip=skip, seed=seed)
    if not is_sheet:
        return run.deliver(drawn)
    sheet = as_sheet(drawn, candidates.column(score) or "score", vectors=vectors)
    if not sheet[find_column("label", sheet.columns)].count():  # labels that came with the candidates can come again
        check_unanswered(run.out)
    run.deliver_sheet(sheet)


@command(commands, "calibrate scored.parquet --precision 0.95 --plot chart.png -o labeler.json", READING)
def calibrate(
    run: "Run",
    file: File,
    score: Score = "score",
    label: Label = "label",
    precision: Annotated[
        float | None, _number("The least share of automatic matches that are true. By default, best F1.", "SHARE")
    ] = None,
    max_missed: Annotated[
        float | None, _number("The most true matches to call non-matches; 0.05 by default.", "SHARE")
    ] = None,
    confidence: Annotated[float | None, _number("The chance that each bound holds; 0.9 by default.", "SHARE")] = None,
    higher_is_closer: Annotated[bool, HigherIsCloser] = True,
    holdout: Annotated[
        str | None, Option(metavar="SHARE|FILE", help="The pairs to report on: a share, or another file.")
    ] = None,
    start: Annotated[int | None, _number("How many of the closest pairs the first test takes.", "N")] = None,
    seed: Seed = 0,
    plot: Annotated[str | None, Option(metavar="PATH", help="Draw the chart: .png, .svg, .pdf or .html.")] = None,
    out: Annotated[str | None, out_option("Save the labeler, as JSON.")] = None,
) -> None:
    """Choose thresholds from scored, labelled pairs, and report how well they do."""
    chart_kind = Path(plot or "").suffix.lower().lstrip(".")
    if plot is not None and chart_kind not in CHARTS:
        raise OptionError(f"{plot}: the file ending should say what to draw: .{', .'.join(CHARTS)}")
    if plot is not None and not (find_spec("altair") and find_spec("vl_convert")):
        raise OptionError("--plot needs Altair; install simsearch[plot]")
    scored = run.read_sheet(file)
    options = given(precision=precision, max_missed=max_missed, confidence=confidence, start=start)
    options |= given(holdout=_holdout(run, holdout))
    run.check_not_an_input(out)
    run.check_not_an_input(plot)

    labeler = ss.calibrate(scored, score, label, higher_is_closer=higher_is_closer, seed=seed, **options)
    if plot is not None:
        has_own_pairs = labeler.report is not None and labeler.report.curves is not None
        chart = labeler.plot() if has_own_pairs else labeler.plot(scored, score, label)
        with replacing(plot) as aside:
            chart.save(aside, **CHARTS[chart_kind])
    if out is not None:
        labeler.save(out)
    run.report(str(labeler).splitlines())
    run.finish("1 labeler out" if out else "not saved (use -o)")


@command(commands, "label candidates.parquet --labeler labeler.json -o labelled.parquet", TABLE + READING)
def label(
    run: "Run",
    file: File,
    labeler: Annotated[str | None, Option(metavar="PATH", help="What calibrate saved.")] = None,
    match: Annotated[float | None, _number("In place of a labeler: true from this score on.", "SCORE")] = None,
    non_match: Annotated[float | None, _number("False up to this score; by default, below --match.", "SCORE")] = None,
    higher_is_closer: Annotated[bool | None, HigherIsCloser] = None,
    score: Score = "score",
    label: Annotated[str, Option("--label", metavar="NAME", help="What to call the new column.")] = "label",
) -> None:
    """Label scored pairs true, false, or null for review."""
    from simsearch.labeling.calibration.scored import require_scores
    from simsearch.tables.cells import as_numbers

    thresholds = given(match=match, non_match=non_match, higher_is_closer=higher_is_closer)
    if thresholds if labeler is not None else match is None:
        raise OptionError("give either --labeler, or --match with or without --non-match")
    chosen = ss.Labeler.from_thresholds(**thresholds) if labeler is None else ss.Labeler.load(labeler)
    data = run.read(file)
    data.used.append(name := data.column(score))
    require_unused([label], data.schema, option="label")
    if data.schema[name] != pl.String:
        require_scores(name, data.schema[name])

    def labelled() -> Iterator[pl.DataFrame]:
        for batch, first_row in run.batches(data, "Labeling"):
            scores = as_numbers(batch[name], first_row).alias("score")
            run.remarks.undefined += len(scores) - int(scores.is_finite().sum())
            yield batch.with_columns(pl.select(chosen.label(pl.lit(scores))).to_series().alias(label))

    run.deliver(labelled())


@command(commands, "fit train.parquet --a emb_a --b emb_b --label label -o measure.safetensors", READING)
def fit(
    run: "Run",
    file: File,
    out: Annotated[str, out_option("Where to save the measure, for --measure.")],
    a: A = None,
    b: Annotated[str | None, Option("--b", metavar="COLUMN", help="The second vectors.")] = None,
    label: Label = "label",
    measure: Annotated[
        Literal["projection", "bilinear", "trilinear"],
        Option(case_sensitive=False, metavar="NAME", help="projection, bilinear or trilinear."),
    ] = "projection",
    loss: Annotated[
        Literal["logistic", "cosine_embedding"],
        Option(case_sensitive=False, metavar="NAME", help="logistic or cosine_embedding."),
    ] = "logistic",
    margin: Annotated[float | None, _number("The cosine embedding loss's margin.")] = None,
    penalty: Annotated[float | None, _number("The L2 penalty; by default the held-out pairs choose it.")] = None,
    whiten: Annotated[bool, Option(help="Try shrinking the directions that all vectors share.")] = True,
    holdout: Annotated[
        str | None, Option(metavar="SHARE|FILE", help="The pairs that make the choices: a share, or another file.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Learn a measure from labelled pairs."""
    train = run.read(file)
    first, second = pair_of_columns(train, a, b)
    options = given(margin=margin, penalty=penalty, holdout=_holdout(run, holdout))
    run.check_not_an_input(out)
    fitted = ss.fit(train, first, second, label, measure=measure, loss=loss, whiten=whiten, seed=seed, **options)
    fitted.save(out)
    run.finish(f"{fitted!r} out")


def _side(help: str) -> Any:
    return Option(metavar="COLUMN", help=help, rich_help_panel="If the two sides' names differ")


@command(
    commands,
    "mine queries.parquet products.parquet --positives clicks.csv --id id -n 3 -o triplets.parquet",
    JOB,
)
def mine(
    run: "Run",
    anchors: Annotated[str, Argument(metavar="ANCHORS", help="The rows to find negatives for.")],
    corpus: Annotated[
        str | None, Argument(metavar="CORPUS", help="A table or an index to look in; by default, ANCHORS.")
    ] = None,
    positives: Annotated[
        str | None, Option(metavar="FILE", help="Known matches: ids in columns anchor and positive.")
    ] = None,
    positive_columns: Annotated[list[str] | None, columns_option("Those two columns, if named otherwise.")] = None,
    label: Annotated[str | None, column_option("In place of --positives: rows of one class match.")] = None,
    on: On = None,
    id: Id = None,
    text: Annotated[str | None, column_option("Give these texts in place of ids and scores.")] = None,
    details: Annotated[bool, Option("--details", help="With --text, keep the ids and scores too.")] = False,
    n: Annotated[int, Option("-n", "--n", metavar="N", help="Negatives for each anchor.")] = 3,
    output: Annotated[
        Literal["triplets", "pairs"],
        Option(case_sensitive=False, metavar="SHAPE", help="triplets, or pairs labelled 1 and 0."),
    ] = "triplets",
    min_score: Annotated[float | None, _number("A negative's least score.", "SCORE")] = None,
    max_score: Annotated[float | None, _number("A negative's greatest score.", "SCORE")] = None,
    margin: Annotated[float | None, _number("How far a negative is below the weakest positive.")] = None,
    relative_margin: Annotated[float | None, _number("The same, as a share of that score.", "SHARE")] = None,
    skip: Annotated[int, _number("Pass over this many of the hardest.", "N")] = 0,
    sample_from: Annotated[int | None, _number("Draw at random from this many of the hardest.", "N")] = None,
    seed: Seed = 0,
    copy_threshold: Annotated[float | None, _number("The cosine from which two rows are copies.", "SCORE")] = None,
    by: By = None,
    measure: Measure = None,
    recall: Recall = 1.0,
    max_pairs: MaxPairs = None,
    anchor_on: Annotated[str | None, _side("The anchors' vectors.")] = None,
    corpus_on: Annotated[str | None, _side("The corpus's vectors.")] = None,
    anchor_id: Annotated[str | None, _side("The anchors' ids.")] = None,
    corpus_id: Annotated[str | None, _side("The corpus's ids.")] = None,
    anchor_label: Annotated[str | None, _side("The anchors' classes.")] = None,
    corpus_label: Annotated[str | None, _side("The corpus's classes.")] = None,
    anchor_text: Annotated[str | None, _side("The anchors' texts.")] = None,
    corpus_text: Annotated[str | None, _side("The corpus's texts.")] = None,
) -> None:
    """Find hard negatives for training: each anchor's closest rows that are not its matches."""
    left = run.read(anchors)
    right = left if corpus is None else run.read_index(corpus) if run.is_index(corpus) else run.read(corpus)
    options = given(
        anchor_label=run.column(anchor_label or label, left.schema),
        corpus_label=run.column(corpus_label or label, right.schema),
        anchor_text=run.column(anchor_text or text, left.schema),
        corpus_text=run.column(corpus_text or text, right.schema),
    )
    if positives is not None:
        known = run.read(positives)
        options |= given(positives=known, positive_columns=run.columns(positive_columns, known.schema))
    options |= given(on=on, anchor_on=anchor_on, corpus_on=corpus_on, id=id, anchor_id=anchor_id, corpus_id=corpus_id)
    options |= given(n=n, output=output, details=details, min_score=min_score, max_score=max_score, margin=margin)
    options |= given(relative_margin=relative_margin, skip=skip, sample_from=sample_from, seed=seed, recall=recall)
    options |= given(by=run.columns(by, left.schema), max_pairs=max_pairs)
    options |= given(copy_threshold=copy_threshold, measure=measure and open_measure(measure))
    run.deliver_job(partial(ss.mine_negatives, left, None if corpus is None else right, **options))
