"""Draws the README's chart: `python -m benchmarks.charts FILE...` reads the output of `python -m benchmarks`."""

import re
import sys
from pathlib import Path

import altair as alt
import polars as pl

DOCS = Path(__file__).parents[1] / "docs"
OURS = "#1f5fa8"

# Each bar's label, and the start of its work's name in the benchmark's output.
HEADLINES = {
    "Cosine of 500,000 pairs in Polars (DuckDB)": "cosine 500,000 x 384",
    "Exact top-10, 5,000 queries (FAISS flat)": "top-10, 5,000 queries, WordNet",
    "Top-10 at recall 0.95 (SymphonyQG)": "5,000 queries at recall 0.95, WordNet",
    "1,000 clusters (SuperKMeans)": "1,000 clusters",
    "Dedupe a million rows at recall 0.95 (FAISS)": "dedupe at 0.9, recall 0.95, a million",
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
    headline_chart("".join(Path(file).read_text() for file in sys.argv[1:])).save(DOCS / "headline.svg")
