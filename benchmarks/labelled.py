"""The public labelled sets, with MiniLM vectors. docs/labeling.md credits them."""

import os
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

from benchmarks.datasets import cached


def data_folder() -> Path | None:
    folder = os.environ.get("SIMSEARCH_BENCHMARK_DATA")
    return Path(folder) if folder else None


def embedded_texts(folder: Path) -> pl.DataFrame:
    """Return `text` and `emb` for each distinct record of a matching set."""
    tables = [pl.read_parquet(folder / f"table_{side}.parquet")["text"] for side in "ab"]
    texts = pl.concat(tables).unique().sort()

    def make() -> np.ndarray:
        from examples.minilm import embed

        return embed(texts.to_list())

    digest = xxhash.xxh3_64_hexdigest("\0".join(texts).encode())
    return pl.DataFrame({"text": texts, "emb": cached(f"{folder.name}-minilm-{digest}", make)})


def matching_splits(folder: Path) -> dict[str, pl.DataFrame]:
    """Return the train, valid and test pairs, each as `a`, `b` and `label`."""
    embedded = embedded_texts(folder)
    vector_of = [pl.col(f"text_{side}").replace_strict(embedded["text"], embedded["emb"]).alias(side) for side in "ab"]
    return {
        split: pl.read_parquet(folder / f"{split}.parquet").select(*vector_of, "label")
        for split in ("train", "valid", "test")
    }
