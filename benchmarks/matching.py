"""Measure the matcher's whole-table F1 against the number of answers, and draw it for docs/matching.md.

DATA/records/ holds abt_buy/, walmart_amazon/ and dblp_acm/, each with left, right and gold as Parquet files, and cora/
with records and gold. docs/matching.md credits them. The gold pairs answer the questions and score the result.
"""

import argparse
from pathlib import Path

import polars as pl
import xxhash

import simsearch as ss
from benchmarks.datasets import cached
from tests.labeling import records as made_up
from tests.labeling.records import Task, answer

PUBLIC = {"abt_buy": "Abt-Buy", "walmart_amazon": "Walmart-Amazon", "dblp_acm": "DBLP-ACM", "cora": "Cora"}
MADE_UP = {
    "people": lambda: made_up.two_tables(made_up.people, 1500),
    "people, 3% in both tables": lambda: made_up.two_tables(made_up.people, 2000, shared=0.03),
    "people, one table": lambda: made_up.one_table(made_up.people, 1000),
    "people, in Chinese": lambda: made_up.two_tables(made_up.people, 1000, syllables=made_up.HAN, lengths=(1, 2)),
    "films": lambda: made_up.two_tables(made_up.films, 1500),
    "films, many to many": lambda: made_up.two_tables(made_up.films, 800, copies=(1, 2, 3)),
    "products": lambda: made_up.two_tables(made_up.products, 1500),
}
ROUND, ANSWERS, SHOWN = 25, range(0, 401, 50), (0, 200, 400)


def with_minilm(table: pl.DataFrame) -> pl.DataFrame:
    texts = table.select(pl.concat_str(pl.col(pl.String), separator=" ", ignore_nulls=True)).to_series().to_list()

    def make():
        from examples.minilm import embed

        return embed(texts)

    digest = xxhash.xxh3_64_hexdigest("\0".join(texts).encode())
    return table.with_columns(emb=cached(f"records-minilm-{digest}", make))


def public_task(data: Path, name: str, minilm: bool = False) -> Task:
    def read(part):
        table = pl.read_parquet(data / "records" / name / f"{part}.parquet")
        return with_minilm(table) if minilm and part != "gold" else table

    if name == "cora":
        return Task(read("records"), None, read("gold"), "m:m")
    return Task(read("left"), read("right"), read("gold"), "1:1")


def curve(task: Task, seed: int, grouped: bool, points):
    matcher = ss.Matcher(task.left, task.right, task.fields, id="id", relation=task.relation, seed=seed)
    for answers in range(0, max(points) + 1, ROUND):
        if answers in points:
            yield answers, ss.evaluate(ss.groups(matcher.matches()) if grouped else matcher.matches(), task.gold).f1
        matcher.learn(answer(matcher.ask(ROUND), task.gold))


def measure(name: str, setup: str, task: Task, seeds: int, points=SHOWN) -> pl.DataFrame:
    """Print a row of the table, and return the mean F1 at each number of answers."""
    runs = [point for seed in range(seeds) for point in curve(task, seed, name == "Cora", points)]
    means = pl.DataFrame(runs, ["answers", "f1"], orient="row").group_by("answers", maintain_order=True).mean()
    cells = [f"{f1:.3f}" for answers, f1 in means.rows() if answers in SHOWN]
    print(f"| {name} | {setup} | {' | '.join(cells)} |", flush=True)
    return means.with_columns(data=pl.lit(name))


def draw(points: pl.DataFrame, path: Path) -> None:
    import altair as alt

    chart = alt.Chart(points, width=480, height=280, title="F1 over the whole tables, with no embedding")
    chart.mark_line(point=True).encode(
        alt.X("answers", title="Answers"),
        alt.Y("f1", title="F1", scale=alt.Scale(zero=False)),
        alt.Color("data", title=None, sort=None),
    ).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds records/")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="such as docs/matching.svg")
    arguments = parser.parse_args()
    print("| Data | Set-up | No answers | 200 answers | 400 answers |\n|---|---|--:|--:|--:|")
    curves = []
    for folder, name in PUBLIC.items():
        plain, embedded = (public_task(arguments.data, folder, minilm) for minilm in (False, True))
        curves.append(measure(name, plain.relation, plain, arguments.seeds, ANSWERS))
        measure(name, f"{plain.relation}, MiniLM", embedded, arguments.seeds)
        if plain.relation != "m:m":
            measure(name, "m:m", plain._replace(relation="m:m"), arguments.seeds)
            measure(name, "m:m, MiniLM", embedded._replace(relation="m:m"), arguments.seeds)
    if arguments.chart:
        draw(pl.concat(curves), arguments.chart)
    for name, make in MADE_UP.items():
        measure(f"Made-up {name}", (task := make()).relation, task, arguments.seeds)


if __name__ == "__main__":
    main()
