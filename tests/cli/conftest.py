import json
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

from simsearch.cli.app import execute


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def column(self, name):
        return [row[name] for row in self.rows]


@pytest.fixture
def cli(capsysbinary):
    """Run a command line in this process. Its first argument is split at spaces."""

    def run(words, *more):
        status = execute([*words.split(), *more])
        return Result(status, *(text.decode() for text in capsysbinary.readouterr()))

    return run


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Work in a folder of small inputs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text(
        "ID;price;Label;a;b\n007;1.10;TRUE;[3, 4];[4, 3]\n7;9;false;[1, 0];[0, 2]\n8;10;;[0, 0];[1, 1]\n"
    )
    (tmp_path / "queries.csv").write_text('sku,shop,emb\n1,10,"[1.0, 0.0]"\n3,20,"[0.0, 1.0]"\n')
    pl.DataFrame(
        {
            "sku": [1, 2, 3, 4, 5],
            "shop": [10, 20, 10, 20, 10],
            "price": [5.0, 9.5, 20.0, 1.0, 2.0],
            "emb": np.array([[1, 0], [4, 3], [0, 1], [3, 4], [0, 0]], np.float32),
        }
    ).write_parquet("products.parquet")
    return tmp_path
