"""Jobs on real processes, some of which are killed."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.tables import store
from tests.jobs.cluster import Cluster, Watching, running
from tests.pairing import brute
from tests.pairing.test_partitions import ROWS

pytest.importorskip("distributed")
pytestmark = [pytest.mark.skipif(os.name == "nt", reason="uses SIGKILL"), pytest.mark.xdist_group("cluster")]

MEMORY = 12_000
LEFT, RIGHT = brute.table(1, 150), brute.table(2, 400)


@pytest.fixture(scope="module")
def s3_settings():
    """Return settings with which a client talks to one port on this machine, and looks nowhere else."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | s3_settings
    with Cluster(tmp_path_factory.mktemp("cluster"), workers=2, env=env) as started:
        yield started


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers are in another folder
    return brute.given("folder", LEFT, tmp_path, "left").name, brute.given("folder", RIGHT, tmp_path, "right").name


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        (ss.pairs, {"k": 2, "id": "id"}),
        (ss.pairs, {"threshold": 0.95, "by": "key"}),
        (ss.dedupe, {"threshold": 0.9, "order_by": "quality"}),
        (ss.dedupe, {"threshold": 0.97, "components": True}),
    ],
)
def test_two_workers_give_the_single_process_result(cluster, files, verb, options):
    verb(files[0], out="out.parquet", memory=MEMORY, executor=cluster.client.get_executor(), **options)
    assert_frame_equal(pl.read_parquet("out.parquet"), verb(LEFT, **options), check_exact=True)


@pytest.mark.parametrize("out", ["out.parquet", "out/"])
def test_scoring(cluster, files, out):
    query, executor = [1, 2, 3, 4, 5], Watching(cluster.client.get_executor())
    assert ss.score(files[1], ss.Cosine(), "emb", query, out=out, memory=MEMORY, executor=executor) == RIGHT.height
    assert len(executor.tasks) > 2
    assert_frame_equal(pl.read_parquet(out), RIGHT.with_columns(score=pl.col("emb").sim.cosine(query)))
    assert sorted(os.listdir()) == ["left", out.rstrip("/"), "right"]


def test_tasks_carry_paths_and_not_rows(cluster, tmp_path):
    frame, executor = brute.table(1, 2000, width=256), Watching(cluster.client.get_executor())
    frame.write_parquet(path := tmp_path / "wide.parquet", row_group_size=500)
    result = ss.join(path, path, k=2, memory="6MB", executor=executor)
    assert_frame_equal(result, ss.join(frame, frame, k=2), check_exact=True)
    assert max(len(pickle.dumps(task)) for task in executor.tasks) < frame.estimated_size() / 100


def test_a_bad_shard_is_named_by_the_worker_that_meets_it(cluster, files):
    with open("right/03.parquet", "r+b") as shard:
        shard.seek(4)
        shard.write(bytes(1500))
    with pytest.raises(ss.StorageError, match=r"right/03\.parquet"):
        ss.join(*files, out="out.parquet", memory=MEMORY, executor=cluster.client.get_executor())
    assert not os.path.exists("out.parquet")


DRIVER = """
import os, signal, sys
import distributed, simsearch as ss
from tests.jobs.cluster import Watching
client = distributed.Client(scheduler_file=sys.argv[1])
executor = Watching(client.get_executor(), at=20, action=lambda: os.kill(os.getpid(), signal.SIGKILL))
ss.join("left", "right", k=3, out="out.parquet", memory=int(sys.argv[2]), executor=executor)
"""


def test_a_killed_driver_redoes_only_what_is_missing(cluster, files, tmp_path, request):
    env = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    driver = subprocess.run([sys.executable, "-c", DRIVER, cluster.file, str(MEMORY)], env=env, timeout=300)
    assert driver.returncode == -signal.SIGKILL
    assert not os.path.exists("out.parquet")
    kept = len(list(tmp_path.glob(".out.parquet.parts/**/*.npz")))

    resumed, fresh = (Watching(cluster.client.get_executor()) for _ in range(2))
    ss.join(*files, k=3, out="out.parquet", memory=MEMORY, executor=resumed)
    ss.join(*files, k=3, memory=MEMORY, executor=fresh)
    assert len(resumed.tasks) == len(fresh.tasks) - kept < len(fresh.tasks)
    assert_frame_equal(pl.read_parquet("out.parquet"), ss.join(LEFT, RIGHT, k=3), check_exact=True)
    assert not list(tmp_path.glob(".out.parquet.parts"))


def test_an_object_store(cluster, s3_settings, monkeypatch):
    pytest.importorskip("moto")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_settings.items():
        monkeypatch.setenv(name, value)
    port = int(s3_settings["AWS_ENDPOINT_URL"].rpartition(":")[2])

    with running("-m", "moto.server", "-H", "127.0.0.1", "-p", port, stdout=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.05)
        from pyarrow.fs import S3FileSystem

        endpoint = s3_settings["AWS_ENDPOINT_URL"]
        S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True).create_dir("data")
        LEFT.write_parquet("s3://data/left.parquet")
        for half in (0, 1):
            RIGHT[half * 200 :][:200].write_parquet(f"s3://data/right/half={half}/rows.parquet", row_group_size=100)
        inputs = store.files_under("s3://data")

        options = {"memory": 40_000, "executor": cluster.client.get_executor()}
        ss.join("s3://data/left.parquet", "s3://data/right", k=3, out="s3://data/out.parquet", **options)
        expected = ss.join(LEFT, RIGHT.with_columns(half=pl.int_range(400) // 200), k=3)
        assert_frame_equal(pl.read_parquet("s3://data/out.parquet"), expected, check_exact=True)
        assert store.files_under("s3://data") == sorted([*inputs, "out.parquet"])

        ss.score("s3://data/right/*/*.parquet", ss.Dot(), "emb", "emb", out="s3://data/out.parquet", **options)
        expected = RIGHT.with_columns(score=pl.col("emb").sim.dot("emb"))
        assert_frame_equal(pl.read_parquet("s3://data/out.parquet"), expected)


def test_a_worker_is_killed_midway(cluster, files):
    victim = cluster.workers[0]
    address = next(address for address, pid in cluster.client.run(os.getpid).items() if pid == victim.pid)
    victim.send_signal(signal.SIGSTOP)  # so that it surely holds unfinished tasks when it dies

    def kill():
        for _ in range(1000):
            if held := cluster.client.processing()[address]:
                break
            time.sleep(0.01)
        victim.kill()
        assert held

    executor = Watching(cluster.client.get_executor(), at=7, action=kill)
    ss.join(*files, k=3, out="out.parquet", memory=MEMORY, executor=executor)
    assert victim.wait() == -signal.SIGKILL
    cluster.workers.remove(victim)
    cluster.add_worker()
    assert_frame_equal(pl.read_parquet("out.parquet"), ss.join(LEFT, RIGHT, k=3), check_exact=True)


def test_a_call_that_failed_runs_again_once_its_cause_is_mended(cluster, tmp_path):
    flag = tmp_path / "mended"

    def activation(raw):
        flag.stat()
        return raw

    options = {"k": 1, "measure": ss.Bilinear.random(5, activation=activation)}
    with pytest.raises(FileNotFoundError) as held:  # its traceback keeps the failed futures alive
        ss.join(LEFT, RIGHT, executor=cluster.client.get_executor(), **options)
    flag.touch()
    assert_frame_equal(
        ss.join(LEFT, RIGHT, executor=cluster.client.get_executor(), **options), ss.join(LEFT, RIGHT, **options)
    )
    assert held.value.filename == str(flag)


def test_workers_partition_search_and_write(cluster, tmp_path):
    pl.DataFrame({"emb": ROWS}).write_parquet(path := tmp_path / "rows.parquet", row_group_size=5_000)
    executor = Watching(cluster.client.get_executor())
    ss.dedupe(path, threshold=0.93, recall=0.9, out=f"{tmp_path}/out/", executor=executor)
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), ss.dedupe(path, threshold=0.93, recall=0.9), check_exact=True)
    assert len(executor.tasks) > 32
