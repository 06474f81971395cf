"""`index build`, `index update`, `index info`, `index rows` and `search`."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

import polars as pl
import typer
from typer import Argument, Option

import simsearch as ss
from simsearch.cli.declare import (
    MEMORY,
    READING,
    TABLE,
    File,
    Id,
    K,
    On,
    Recall,
    Threshold,
    Where,
    column_option,
    columns_option,
    command,
    given,
    out_option,
)
from simsearch.cli.messages import counted
from simsearch.errors import OptionError

if TYPE_CHECKING:
    from simsearch.cli.run import Run

commands = typer.Typer()
index_commands = typer.Typer()
commands.add_typer(
    index_commands,
    name="index",
    help="Build, update, describe or read an index.",
    epilog="Example: simsearch index build products.parquet --on emb --id sku -o products.index",
)

IndexPath: TypeAlias = Annotated[str, Argument(metavar="INDEX", help="What `index build` saved.")]


def id_type(index: "ss.Index") -> pl.DataType:
    return pl.Int64() if index.id is None else index.schema[index.id]


@command(index_commands, "index build products.parquet --on emb --id sku -o products.index", [*READING, MEMORY])
def build(
    run: "Run",
    file: File,
    out: Annotated[str, out_option("Where to save the index, which is a folder.")],
    on: On = None,
    id: Id = None,
    metric: Annotated[
        Literal["cosine", "dot"], Option(case_sensitive=False, metavar="NAME", help="cosine or dot.")
    ] = "cosine",
    recall: Recall = 1.0,
    sample: Annotated[
        str | None, Option(metavar="FILE", help="Typical queries to tune --recall on, if they differ from the rows.")
    ] = None,
) -> None:
    """Index a file's vectors. Its other columns are kept, to filter by and to return."""
    data, typical = run.read(file), None if sample is None else run.read(sample)
    run.check_index_destination(out)
    index = ss.Index.build(data, on, id, metric=metric, recall=recall, sample=typical, out=out, **run.job_options)
    run.finish(f"{counted(len(index), 'row')} in the index")


@command(index_commands, "index update products.index changed.parquet --remove withdrawn.csv", READING)
def update(
    run: "Run",
    index: IndexPath,
    file: Annotated[
        str | None, Argument(metavar="FILE", help="Rows to add. Each replaces the row with its id.")
    ] = None,
    on: On = None,
    remove: Annotated[
        str | None, Option(metavar="FILE", help='Rows to remove first, by the index\'s id column (or "id").')
    ] = None,
    remove_where: Annotated[
        str | None, Option(metavar="SQL", help="Remove first the rows that pass, such as \"doc = 'd1'\".")
    ] = None,
    out: Annotated[str | None, out_option("Save the result here, and leave INDEX as it is.")] = None,
) -> None:
    """Add, replace and remove rows."""
    if file is None and remove is None and remove_where is None:
        raise OptionError("give a file of rows to add, --remove or --remove-where")
    gone, data = (None if path is None else run.read(path) for path in (remove, file))
    elsewhere = None if out is None or Path(out).expanduser().resolve() == Path(index).expanduser().resolve() else out
    if elsewhere is not None:
        run.check_index_destination(elsewhere)
    with ss.Index.editing(index) if elsewhere is None else nullcontext(run.read_index(index)) as saved:
        removed = 0
        if remove_where is not None:
            removed += saved.remove(where=run.condition(remove_where, saved.schema))
        if gone is not None:
            removed += saved.remove(gone.frame([gone.like(saved.id or "id", id_type(saved))]).to_series())
        if data is not None:
            (saved.add if saved.id is None else saved.upsert)(data, on)
        if elsewhere is not None:
            saved.save(elsewhere)
    run.finish(f"{removed:,} removed, {counted(len(saved), 'row')} in the index")


@command(index_commands, "index info products.index", [])
def info(run: "Run", index: IndexPath) -> None:
    """Check an index's files, and describe it. In a pipe the description is JSON."""
    found = run.read_index(index)
    found.verify()
    facts = {"rows": len(found)} | {
        name: getattr(found, name) for name in ("undefined_rows", "width", "metric", "recall", "on", "id")
    }
    columns = {name: str(dtype) for name, dtype in found.schema.items()}
    size = sum(file.stat().st_size for file in Path(index).expanduser().iterdir())
    if not sys.stdout.isatty():
        return print(json.dumps(facts | {"columns": columns, "bytes": size}))
    shown = {name.replace("_", " "): f"{fact:,}" if isinstance(fact, int) else fact for name, fact in facts.items()}
    shown["recall"] = "exact" if found.recall == 1 else f"{found.recall:.3f}, as measured"
    shown["id"] = found.id or "row numbers"
    shown["columns"] = ", ".join(f"{name} ({dtype})" for name, dtype in columns.items()) or "none"
    shown["size"] = f"{size / 1e6:,.1f} MB"
    run.report([f"{name:<16}{fact}" for name, fact in shown.items() if fact is not None])


@command(index_commands, "index rows products.index --columns sku,price -o products.csv", TABLE)
def rows(
    run: "Run",
    index: IndexPath,
    where: Annotated[str | None, Option(metavar="SQL", help='Only the rows that pass, such as "price < 10".')] = None,
    columns: Annotated[
        list[str] | None, columns_option("The columns to read. By default all but the vectors, which are not read.")
    ] = None,
) -> None:
    """Read an index's rows. If its ids are row numbers, they come first, as the column row."""
    from simsearch.index.as_table import ROW, IndexTable
    from simsearch.tables.blocks import frame_of

    saved = run.read_index(index)
    table = IndexTable(saved, run.condition(where, saved.schema))
    names = run.columns(columns, table.schema) or [name for name in table.schema if name != table.on]
    numbers = [table.ids().alias(ROW)] if saved.id is None and ROW not in names else []
    run.deliver(
        frame_of([*(each[block.start : block.stop] for each in numbers), *block.read(names)])
        for block in table.blocks(table.rows or 1)
    )


@command(commands, "search products.index queries.parquet -k 10 -o hits.parquet", TABLE + READING)
def search(
    run: "Run",
    index: IndexPath,
    queries: Annotated[str, Argument(metavar="QUERIES", help="A file of vectors; - is JSON Lines on standard input.")],
    on: On = None,
    k: K = None,
    threshold: Threshold = None,
    where: Where = None,
    by: Annotated[list[str] | None, columns_option("Match only rows whose keys equal the query's.")] = None,
    index_by: Annotated[list[str] | None, columns_option("The index's keys, if the names differ.")] = None,
    distinct: Annotated[
        list[str] | None, columns_option("The index's columns that name a document. Only its best row is returned.")
    ] = None,
    columns: Annotated[list[str] | None, columns_option("The index's columns to return too.")] = None,
    exclude: Annotated[str | None, column_option("Each query's own id, whose row is left out.")] = None,
    max_hits: Annotated[int | None, Option(metavar="N", help="Refuse a result with more hits than this.")] = None,
    engine: Annotated[
        Literal["auto", "int8", "faiss"],
        Option(case_sensitive=False, metavar="NAME", help="auto, int8 or faiss. The answer is the same."),
    ] = "auto",
) -> None:
    """Find each query's nearest rows: the best 10, unless told otherwise.

    The result has query (its row number, from 0), id, score and rank. To keep the queries' columns, use join.
    """
    saved, data = run.read_index(index), run.read(queries)
    keys, index_keys = run.columns(by, data.schema) or [], run.columns(index_by or by, saved.schema) or []
    if len(keys) != len(index_keys):
        raise OptionError(f"both sides need as many key columns; found {keys} and {index_keys}")
    data.meet(keys, saved.schema, index_keys)
    options = given(
        by=dict(zip(keys, index_keys, strict=True)) or None,
        where=run.condition(where, saved.schema),
        distinct=run.columns(distinct, saved.schema),
        columns=run.columns(columns, saved.schema),
        exclude=exclude and data.like(exclude, id_type(saved)),
        max_hits=max_hits,
    )
    run.deliver(saved.search(data, k, on=on, threshold=threshold, engine=engine, **options))
