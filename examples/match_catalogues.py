"""Match two product catalogues: a first guess, 200 answers, and an audit.

    python examples/match_catalogues.py DATA

DATA/records/abt_buy/ holds left.parquet and right.parquet (`id`, `name`, `description`, `price`), and gold.parquet
(`id_a`, `id_b`): the Abt-Buy set of the Database Group Leipzig. Here the gold pairs answer in place of people, and
check the result over the whole tables.
"""

import argparse
from pathlib import Path

import polars as pl

import simsearch as ss


def ask_people(questions: pl.DataFrame, gold: pl.DataFrame) -> pl.DataFrame:
    """Fill in `label`. With your own data, write `questions` to a file and read the answers back."""
    answers = questions.drop("label").join(gold.with_columns(label=True), on=["id_a", "id_b"], how="left")
    return answers.with_columns(pl.col("label").fill_null(False))


def match(left: pl.DataFrame, right: pl.DataFrame, gold: pl.DataFrame) -> ss.Matcher:
    # 1. Each catalogue lists a product once, so a record has at most one partner.
    matcher = ss.Matcher(left, right, on=left.drop("id").columns, id="id", relation="1:1")
    print("With no answers:", ss.evaluate(matcher.matches(), gold), sep="\n")

    # 2. Teach it in small rounds, so that each round's questions build on the last.
    for _ in range(8):
        matcher.learn(ask_people(matcher.ask(25), gold))
    print("\nWith 200 answers:", ss.evaluate(matcher.matches(), gold), sep="\n")

    # 3. Without gold pairs, an audit is how you know the precision.
    matcher.learn(ask_people(matcher.audit(150), gold))
    print("\nAfter an audit:", matcher.report, sep="\n")
    return matcher


def with_embedding(table: pl.DataFrame) -> pl.DataFrame:
    from minilm import embed

    texts = table.select(pl.concat_str("name", "description", separator=" ", ignore_nulls=True)).to_series()
    return table.with_columns(emb=embed(texts.to_list()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds records/")
    parser.add_argument("--minilm", action="store_true", help="also compare MiniLM vectors; needs simsearch[minilm]")
    arguments = parser.parse_args()
    folder = arguments.data / "records" / "abt_buy"
    left, right, gold = (pl.read_parquet(folder / f"{name}.parquet") for name in ("left", "right", "gold"))
    if arguments.minilm:
        left, right = with_embedding(left), with_embedding(right)

    matcher = match(left, right, gold)
    with pl.Config(fmt_str_lengths=40, tbl_width_chars=120, tbl_hide_dataframe_shape=True):
        print("\nWhy the weakest match is one:", matcher.explain(*matcher.matches().row(-1)[:2]), sep="\n")


if __name__ == "__main__":
    main()
