"""The installed command, as a shell runs it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import typer
from polars.testing import assert_frame_equal

from simsearch.cli.app import app
from tests.jobs.cluster import Cluster

COMMAND = shutil.which("simsearch", path=sysconfig.get_path("scripts"))
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pseudo-terminal")


def start(words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([COMMAND, *words.split()], **options)


def command_lines(command, words=()):
    yield " ".join(words)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, (*words, name))


@pytest.mark.parametrize("words", list(command_lines(typer.main.get_command(app))))
def test_each_help_page_has_an_example_that_parses(cli, words):
    page = " ".join(cli(f"{words} --help").out.split())
    example = page.partition("Example: simsearch ")[2]
    assert example.startswith(words)
    assert re.search("No such file|is not a simsearch index", cli(example.replace("products.parquet", "x.pq")).err)


def test_help_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "simsearch", "join", "-h"], capture_output=True)
    loaded = set(re.findall(r"\| +(\w+)$", done.stderr.decode(), re.MULTILINE))
    assert (done.returncode, b"--threshold" in done.stdout, "typer" in loaded) == (0, True, True)
    assert not loaded & {"numpy", "numba", "pyarrow", "faiss", "duckdb", "scipy", "distributed", "altair"}


def test_a_pipeline_in_an_ascii_locale():
    Path("names.csv").write_text("name;a;b\nCafé 北京;[3, 4];[4, 3]\n", encoding="utf-8")
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with start("score names.csv", env=ascii_locale) as first:
        out, err = start("label - --match 0.9", stdin=first.stdout, env=ascii_locale).communicate()
        assert (first.wait(), first.stderr.read(), err) == (0, b"", b"")
    assert json.loads(out) == {"name": "Café 北京", "a": [3, 4], "b": [4, 3], "score": 0.96, "label": True}


def test_a_mistake_exits_with_one_line():
    process = start("score pairs.csv --a price --b b")
    out, err = process.communicate()
    assert (process.returncode, out, err.count(b"\n")) == (1, b"", 1)


@pytest.fixture
def long_input():
    """Far more rows than a test waits for, in little space."""
    pl.DataFrame({"a": np.ones((100_000, 8), np.float32)}).write_parquet("part.parquet")
    Path("long").mkdir()
    for number in range(500):
        os.link("part.parquet", f"long/{number}.parquet")
    return "long --a a --b a"


@posix
def test_a_closed_pipe_stops_it_quietly(long_input):
    with start(f"score {long_input}") as process:
        assert json.loads(process.stdout.readline())["score"] == 1
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")


@posix
@pytest.mark.parametrize(("stop", "said"), [(signal.SIGINT, b"simsearch: interrupted\n"), (signal.SIGTERM, b"")])
def test_a_signal_leaves_the_earlier_output(files, long_input, stop, said):
    Path("out.csv").write_text("earlier")
    before = set(files.iterdir())
    process = start(f"score {long_input} -o out.csv", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while process.poll() is None and not any(path.stat().st_size for path in files.glob(".out.csv.*")):
        time.sleep(0.02)
    process.send_signal(stop)
    assert (process.communicate(timeout=60)[1], process.returncode) == (said, 128 + stop)
    assert (set(files.iterdir()), Path("out.csv").read_text()) == (before, "earlier")


@posix
def test_a_terminal_gets_a_table_in_which_text_stays_text():
    names = ["[bold]x[/bold] :smile:", "\x1b]0;title\x07", *map(str, range(40))]
    pl.DataFrame({"[red]name": names, "a": np.ones((42, 300))}).write_parquet("names.parquet")
    screen, terminal = os.openpty()
    settings = os.environ | {"COLUMNS": "100", "TERM": "xterm", "PYTHONUTF8": "1"}
    with start("score names.parquet --a a --b a", stdout=terminal, stderr=terminal, env=settings):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while more := os.read(screen, 65536):
                shown += more
    os.close(screen)
    for text in ("[red]name", names[0], r"\x1b]0;title\x07", "300]", "12 more rows", "42 rows in, 42 rows out"):
        assert text in shown.decode()
    assert b"\x07" not in shown


def test_a_cluster_gives_the_local_result(cli, tmp_path_factory):
    pytest.importorskip("distributed")
    vectors = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float32)
    pl.DataFrame({"id": range(3000), "emb": vectors}).write_parquet("rows.parquet", row_group_size=500)
    lines = [
        "score rows.parquet --a emb --b emb --measure dot",
        "join queries.parquet rows.parquet -k 3",
        "pairs rows.parquet --threshold 0.95",
        "dedupe rows.parquet --threshold 0.95",
    ]
    pl.DataFrame({"emb": vectors[:20]}).write_parquet("queries.parquet")
    with Cluster(tmp_path_factory.mktemp("cluster"), workers=1) as cluster:
        for line in lines:
            before = cluster.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
            there = cli(f"{line} --scheduler {cluster.client.scheduler.address} --memory 64MB -o there.parquet")
            assert there == cli(f"{line} -o here.parquet")
            assert cluster.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
            assert_frame_equal(pl.read_parquet("there.parquet"), pl.read_parquet("here.parquet"))


def test_a_scheduler_that_does_not_answer(cli, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("simsearch.cli.run.CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and not listening
        result = cli(f"pairs products.parquet -k 1 --scheduler tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "no Dask scheduler answers" in result.err
