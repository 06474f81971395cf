"""A labeler's chart. This is the only module that imports Altair."""

import altair as alt

from simsearch.labeling.calibration.report import Curves, Report

MATCH_COLOUR, NON_MATCH_COLOUR, INK = "#0072b2", "#d55e00", "#222222"
WIDTH, HEIGHT = 420, 300


def _histogram(
    name: str, colour: str, edges: list[float], counts: list[int], thresholds: dict[str, float], *, lower: bool
) -> alt.LayerChart:
    ends = [edges[0], edges[-1], *thresholds.values()]
    scale = alt.Scale(domain=[min(ends), max(ends)], nice=False, padding=8)
    bins = [{"score": edges[i], "end": edges[i + 1], "pairs": count} for i, count in enumerate(counts) if count]
    bars = (
        alt.Chart({"values": bins})
        .mark_rect(color=colour, stroke="white", strokeWidth=0.5)
        .encode(
            alt.X("score:Q", scale=scale, title="score" if lower else None, axis=alt.Axis(grid=False, tickCount=8)),
            alt.X2("end:Q"),
            alt.Y("pairs:Q", title=f"{name} ({sum(counts):,})", axis=alt.Axis(tickMinStep=1, tickCount=4)),
            alt.Y2(datum=0),
            tooltip=[alt.Tooltip("score:Q", format=".4g"), alt.Tooltip("end:Q", format=".4g"), "pairs:Q"],
        )
    )
    layers = [bars]
    for text, value in thresholds.items():
        line = alt.Chart({"values": [{"score": value}]}).encode(x="score:Q")
        layers.append(line.mark_rule(color=INK, strokeDash=[5, 3]))
        if not lower:
            # Two captions point away from each other, so that close thresholds stay readable.
            caption = line.encode(text=alt.value(f" {text} {value:.4g} "), y=alt.value(-7))
            leftmost = value < max(thresholds.values())
            layers.append(caption.mark_text(color=INK, align="right" if leftmost else "left"))
    return alt.LayerChart(layer=layers, width=WIDTH, height=HEIGHT // 2 - 20)


def _precision_recall(report: Report, curves: Curves) -> alt.LayerChart:
    unit = alt.Scale(domain=[0, 1])
    axes = alt.X("recall:Q", scale=unit), alt.Y("precision:Q", scale=unit)
    points = [
        {"recall": recall, "precision": precision, "step": step}
        for step, (recall, precision) in enumerate(zip(curves.recall, curves.precision, strict=True))
    ]
    layers = [alt.Chart({"values": points}).mark_line(color=MATCH_COLOUR).encode(*axes, order="step:Q")]
    remarks = [] if report.average_precision is None else [f"average precision {report.average_precision:.3f}"]
    if report.precision is not None and report.recall is not None:
        chosen = alt.Chart({"values": [{"recall": report.recall, "precision": report.precision}]})
        layers.append(chosen.mark_circle(color=INK, size=90, opacity=1).encode(*axes))
        remarks.append(f"dot: automatic matches, precision {report.precision:.3f}, recall {report.recall:.3f}")
    title = alt.Title(f"Precision and recall, {report.scope}", subtitle=remarks, anchor="start", frame="group")
    return alt.LayerChart(layer=layers, width=HEIGHT, height=HEIGHT, title=title)


def draw(report: Report, curves: Curves, match: float | None, non_match: float | None) -> alt.HConcatChart:
    named = {"threshold": match} if match == non_match else {"match": match, "non-match": non_match}
    thresholds = {name: value for name, value in named.items() if value is not None}
    review = f"{report.review_share or 0:.1%} of {report.pairs:,} pairs are left for review"
    # Each label has its own panel, since rare matches would vanish on a shared axis.
    histograms = alt.vconcat(
        _histogram("matches", MATCH_COLOUR, curves.edges, curves.matches, thresholds, lower=False),
        _histogram("non-matches", NON_MATCH_COLOUR, curves.edges, curves.non_matches, thresholds, lower=True),
        title=alt.Title("Scores by label", subtitle=review, anchor="start"),
    )
    return alt.HConcatChart(hconcat=[histograms, _precision_recall(report, curves)], spacing=40)
