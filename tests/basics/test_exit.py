import subprocess
import sys

FAILS_IN_ITS_FIRST_BATCH = """
import numpy as np, polars as pl, simsearch
frame = pl.DataFrame({"a": np.ones((600_000, 16), np.float32), "label": np.r_[7, np.ones(599_999)]})
frame.lazy().select(pl.col("a").sim.cosine_embedding_loss("a", "label")).collect(engine="streaming")
"""


def test_a_failed_streaming_query_ends_the_process_normally():
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", FAILS_IN_ITS_FIRST_BATCH], capture_output=True, text=True)
        assert (done.returncode, "found 7" in done.stderr) == (1, True)
