"""Draws the manual's charts.

python -m benchmarks.charts recall            measures recall against queries per second
python -m benchmarks.charts headline FILE     reads the output of `python -m benchmarks`
"""

import multiprocessing
import os
import re
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import altair as alt
import polars as pl

from benchmarks import suite_recall
from benchmarks.harness import best_blas

DOCS = Path(__file__).parents[1] / "docs"
OURS = "#1f5fa8"


def _point(name, corpus_name, search):
    labels, seconds = search(), min(timeit.repeat(search, number=1, repeat=2))
    recall = suite_recall.recall_of(labels, suite_recall.truth(corpus_name))
    return {"index": name, "corpus": corpus_name, "recall": recall, "speed": labels.size / suite_recall.K / seconds}


def _our_curve(corpus_name):
    import simsearch as ss

    corpus, queries = suite_recall.load(corpus_name)
    indexes = (ss.Index.build(corpus, recall=target) for target in (0.9, 0.95, 0.98, 0.99))
    return [_point("simsearch", corpus_name, lambda i=index: i.search(queries)["id"].to_numpy()) for index in indexes]


def _peer_curve(kind, corpus_name):
    peer, queries = suite_recall.built(kind, corpus_name), suite_recall.load(corpus_name)[1]
    low, high = (suite_recall.least_effort(kind, corpus_name, target) for target in (0.95, 0.99))
    efforts = (low // 2, low, (low + high) // 2, high)
    return [_point(kind.name, corpus_name, lambda e=effort: peer.search(queries, e)[1]) for effort in efforts]


def recall_chart():
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ.update(best_blas())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        curves = [process.submit(_our_curve, corpus) for corpus in suite_recall.CORPORA]
        curves += [process.submit(_peer_curve, kind, c) for c in suite_recall.CORPORA for kind in suite_recall.PEERS]
        points = pl.DataFrame([point for curve in curves for point in curve.result()])
    names = ["simsearch", *(kind.name for kind in suite_recall.PEERS)]
    colours = alt.Scale(domain=names, range=[OURS, "#d9822b", "#5b9a5b", "#8d8d8d"])
    return (
        alt.Chart(points, width=300, height=260)
        .mark_line(point=True)
        .encode(
            alt.X("recall", title="Recall at k = 10", scale=alt.Scale(zero=False)),
            alt.Y("speed", title="Queries per second (log scale)", scale=alt.Scale(type="log")),
            alt.Color("index", title=None, scale=colours, legend=alt.Legend(orient="bottom", labelLimit=300)),
            alt.Column("corpus", title=None, sort=list(suite_recall.CORPORA), header=alt.Header(labelFontSize=13)),
        )
    )


# Each bar's label, and the start of its work's name in the benchmark's output.
HEADLINES = {
    "Cosine of 500,000 pairs in Polars (DuckDB)": "cosine 500,000 x 384",
    "Exact top-10, 5,000 queries (FAISS flat)": "top-10, 5,000 queries, WordNet",
    "Top-10 at recall 0.95 (FAISS fast scan)": "5,000 queries at recall 0.95, WordNet",
    "Join against 7.7 GB of Parquet (FAISS)": "join, k = 10, 10,000 x 5,000,000",
    "Exact dedupe (SemHash)": "dedupe at 0.9",
    "Mining negatives (sentence-transformers)": "mine 3 negatives",
}


def headline_chart(output):
    ratios = [
        float(re.search(rf"^\| {re.escape(work)}.*?\| ([\d.]+)x \|", output, re.MULTILINE)[1])
        for work in HEADLINES.values()
    ]
    bars = alt.Chart(pl.DataFrame({"work": list(HEADLINES), "ratio": ratios}), width=360, height=170).encode(
        alt.X("ratio", title="Times as fast as the best peer (in brackets)", axis=alt.Axis(grid=False, tickMinStep=1)),
        alt.Y("work", title=None, sort=None, axis=alt.Axis(labelLimit=320, labelFontSize=12, ticks=False)),
    )
    labels = bars.mark_text(align="left", dx=4).encode(alt.Text("ratio", format=".1f"))
    parity = alt.Chart().mark_rule(strokeDash=[3, 3], color="#222").encode(x=alt.datum(1))
    return (bars.mark_bar(color=OURS) + labels + parity).configure_view(stroke=None)


if __name__ == "__main__":
    name, *files = sys.argv[1:]
    chart = recall_chart() if name == "recall" else headline_chart("".join(Path(f).read_text() for f in files))
    chart.save(DOCS / f"{name}.svg")
