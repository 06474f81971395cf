"""Match two product catalogues: join, sample, fit, calibrate and label.

    python examples/match_catalogues.py DATA

DATA/abt_buy/ holds table_a.parquet and table_b.parquet (`id`, `text`), and gold.parquet (`id_a`, `id_b`): the Abt-Buy
set of the Database Group Leipzig. Here the gold pairs answer in place of people, and check the result.
"""

import argparse
from pathlib import Path

import polars as pl

import simsearch as ss

PAIR = ["id", "id_right"]


def ask_people(pairs: pl.DataFrame, gold: pl.DataFrame) -> pl.DataFrame:
    """Add a `label` column. With your own data, write `pairs` to a file and read the answers back."""
    answers = pairs.join(gold.with_columns(label=True), on=PAIR, how="left", maintain_order="left")
    return answers.with_columns(pl.col("label").fill_null(False))


def match(
    left: pl.DataFrame, right: pl.DataFrame, gold: pl.DataFrame, precision: float
) -> tuple[pl.DataFrame, ss.Labeler]:
    """Return the candidates with their labels, and the labeler."""
    # 1. Learn from a sample of the pairs that plain cosine suggests.
    suggested = ss.join(left, right, on="emb", k=3, vectors=True)
    training = ask_people(ss.sample_pairs(suggested, 600), gold)
    measure = ss.fit(training, "emb", "emb_right")

    # 2. Search again with what was learned. A product is usually listed once, so keep the mutual best matches.
    candidates = ss.join(left, right, on="emb", mutual=True, measure=measure)

    # 3. Calibrate on a fresh sample: the guarantees hold only for pairs that the measure has not seen.
    unseen = candidates.join(training, on=PAIR, how="anti", maintain_order="left")
    checked = ask_people(ss.sample_pairs(unseen, 300), gold)
    # Most of these should match, so the first test can take more pairs, and survive a few wrong ones.
    labeler = ss.calibrate(checked, precision=precision, start=150)
    print(labeler)

    # 4. Given labels far on the wrong side of a threshold are where people, or the measure, went most wrong.
    print("\nGiven labels that deserve a second look:")
    print(labeler.disagreements(checked).select("text", "text_right", "label", "score").head(5))

    # 5. Label the rest. An answer from people stands.
    given = pl.concat([training.select(*PAIR, "label"), checked.select(*PAIR, "label")])
    automatic = unseen.join(checked, on=PAIR, how="anti").select(*PAIR, labeler.label("score"))
    return pl.concat([given.with_columns(by=pl.lit("people")), automatic.with_columns(by=pl.lit("labeler"))]), labeler


def check(labelled: pl.DataFrame, gold: pl.DataFrame) -> pl.DataFrame:
    """Count the pairs of each label, and how many of them truly match."""
    truth = ask_people(labelled.rename({"label": "labelled"}), gold)
    counts = truth.group_by("by", "labelled").agg(pairs=pl.len(), true_matches=pl.col("label").sum())
    return counts.sort("by", "labelled", descending=True, nulls_last=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds abt_buy/")
    parser.add_argument("--precision", type=float, default=0.8, help="of the automatic matches (default: 0.8)")
    parser.add_argument("--chart", type=Path, help="draw the labeler here, as .png, .svg or .html")
    arguments = parser.parse_args()
    from minilm import embed

    folder = arguments.data / "abt_buy"
    left, right = (pl.read_parquet(folder / f"table_{side}.parquet", columns=["id", "text"]) for side in "ab")
    left, right = (table.with_columns(emb=embed(table["text"].to_list())) for table in (left, right))
    gold = pl.read_parquet(folder / "gold.parquet").select(id="id_a", id_right="id_b")

    with pl.Config(fmt_str_lengths=70, tbl_width_chars=120, tbl_hide_dataframe_shape=True):
        labelled, labeler = match(left, right, gold, arguments.precision)
        print(f"\nChecked against the {len(gold):,} gold matches (null is left for review):")
        print(check(labelled, gold))
    if arguments.chart:
        labeler.plot().save(arguments.chart)


if __name__ == "__main__":
    main()
