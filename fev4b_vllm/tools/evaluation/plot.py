"""Reliability and coverage curves, and for cuts on a noul, precision against recall."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fev4b_vllm.tools.evaluation.cuts import precision_curve
from fev4b_vllm.tools.evaluation.metrics import Outcome, reliability
from fev4b_vllm.tools.evaluation.tables import Figures, in_full
from fev4b_vllm.tools.evaluation.targets import FLAGS
from fev4b_vllm.tools.evaluation.thresholds import accuracy_curve

Curve = tuple[str, Sequence[Outcome], Figures]  # a name for the legend, the answers, and their thresholds


@rc_context({"text.parse_math": False})  # a $ in a question id is text
def save_plot(path: Path, curves: Iterable[Curve]) -> None:
    draw(list(curves)).savefig(path, dpi=120)


def draw(curves: Sequence[Curve]) -> Figure:
    """One colour for each curve."""
    has_cuts = any(_findings(figures, is_cut=True) for _, _, figures in curves)
    figure = Figure(figsize=(16 if has_cuts else 11, 5), layout="constrained")
    left, right, *for_cuts = panels = figure.subplots(1, 3 if has_cuts else 2)
    left.plot([0, 1], [0, 1], ":", color="grey")
    left.set(title="Reliability (dot area: rows)", xlabel="Probability of the top answer", ylabel="Accuracy")
    right.set(title="Coverage (◆: threshold)", xlabel="Share of rows automated, surest first", ylabel="Their accuracy")

    lines = []
    for _, outcomes, figures in curves:
        bins = reliability(outcomes)
        points = [each["probability"] for each in bins], [each["accuracy"] for each in bins]
        (line,) = left.plot(*points)
        left.scatter(*points, s=[10 + 300 * each["count"] / len(outcomes) for each in bins], color=line.get_color())
        _coverage(right, outcomes, figures, line.get_color())
        if _findings(figures, is_cut=True):
            _precision_and_recall(for_cuts[0], outcomes, figures, line.get_color())
        lines.append(line)

    for axes in panels:
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.04, 1.08))
        axes.grid(alpha=0.3)
    figure.legend(lines, [name for name, _, _ in curves], loc="outside lower center", ncols=min(len(lines), 4) or 1)
    return figure


def _coverage(axes: Axes, outcomes: Sequence[Outcome], figures: Figures, colour: Any) -> None:
    points = accuracy_curve(outcomes)
    axes.plot([point.rows / len(outcomes) for point in points], [point.rate for point in points], color=colour)
    if figures["automation"]:
        axes.axhline(figures["automation"]["target_accuracy"], linestyle=":", color="grey")
    for found in _findings(figures, is_cut=False):
        _mark(axes, found["threshold"], found["automated"], found["accuracy"], colour)


def _precision_and_recall(axes: Axes, outcomes: Sequence[Outcome], figures: Figures, colour: Any) -> None:
    axes.set(title="Flagging by noul (◆: cut)", xlabel="Recall", ylabel="Precision")
    if true := sum(outcome.label == "true" for outcome in outcomes):
        points = precision_curve(outcomes)
        axes.plot([point.correct / true for point in points], [point.rate for point in points], color=colour)
    for found in _findings(figures, is_cut=True):
        _mark(axes, found["threshold"], found["recall"], found["precision"], colour)


def _findings(figures: Figures, is_cut: bool) -> list[Figures]:
    return [figures[flag.key] for flag in FLAGS if flag.is_cut == is_cut and figures[flag.key]]


def _mark(axes: Axes, threshold: float | None, x: float | None, y: float | None, colour: Any) -> None:
    if threshold is not None and x is not None and y is not None:
        axes.plot([x], [y], "D", color=colour, markeredgecolor="black", zorder=3)
        offset = (0, -16 if len(axes.texts) % 2 else 8)  # alternate, so that neighbouring labels don't overlap
        axes.annotate(in_full(threshold), (x, y), offset, textcoords="offset points", ha="center", color=colour)
