"""Make a training set from classified texts: drop near-duplicates and leaks of the test set, then mine negatives.

    python examples/dedupe_and_mine.py DATA triplets.parquet

DATA/banking77/ holds train.parquet and test.parquet (`text`, `label`): PolyAI's Banking77 (Casanueva et al. 2020).
sentence-transformers trains on the result as it is, with `datasets.Dataset.from_parquet("triplets.parquet")`.
"""

import argparse
from pathlib import Path

import polars as pl

import simsearch as ss

NEAR_DUPLICATE = 0.97


def training_triplets(train: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    marked = ss.dedupe(train, on="emb", threshold=NEAR_DUPLICATE)
    distinct = marked.filter(pl.col("duplicate_of").is_null()).drop("duplicate_of", "score")
    clean = ss.join(distinct, test, on="emb", threshold=NEAR_DUPLICATE, how="anti", vectors=True)
    print(f"Of {len(train):,} texts, {len(train) - len(distinct):,} repeat an earlier one", end=", ")
    print(f"and {len(distinct) - len(clean):,} more are in the test set.")

    # The very closest texts of another class are often mislabelled, so pass over two, and draw from the next twenty.
    return ss.mine_negatives(clean, on="emb", label="label", text="text", n=3, skip=2, sample_from=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/")
    parser.add_argument("out", type=Path, nargs="?", help="a Parquet file for the triplets")
    arguments = parser.parse_args()
    from minilm import embed

    tables = (pl.read_parquet(arguments.data / "banking77" / f"{split}.parquet") for split in ("train", "test"))
    triplets = training_triplets(*(table.with_columns(emb=embed(table["text"].to_list())) for table in tables))
    with pl.Config(fmt_str_lengths=80, tbl_width_chars=120, tbl_hide_dataframe_shape=True):
        print(f"{len(triplets):,} triplets, such as:\n{triplets.sample(min(5, len(triplets)), seed=0)}")
    if arguments.out:
        triplets.write_parquet(arguments.out)


if __name__ == "__main__":
    main()
