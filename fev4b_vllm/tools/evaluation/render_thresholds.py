"""The sections of the text report on thresholds, cuts and their targets."""

from collections.abc import Iterator, Mapping

from fev4b_vllm.tools.evaluation.guarantee import CONFIDENCE
from fev4b_vllm.tools.evaluation.tables import (
    ACCURACY,
    LISTED,
    Figures,
    about,
    against_baseline,
    by_class,
    by_question,
    in_full,
)
from fev4b_vllm.tools.evaluation.targets import CUT, TARGETS, THRESHOLD, Flag

_AT_THRESHOLD = {"threshold": "threshold", "automated": "automated"} | ACCURACY
_AT_CUT = {
    "cut": "threshold",
    "flagged": "flagged",
    "recall": "recall",
    "its 95% interval": "recall_interval",
    "precision": "precision",
    "95% interval": "precision_interval",
    "baseline": "baseline",
}
_SURE = f"with {CONFIDENCE:.0%} confidence"
_GIVEN = {THRESHOLD: "The given threshold on the top answer's probability", CUT: "The given cut on `noul`"}


def threshold_sections(questions: Figures) -> Iterator[str]:
    for flag, title in _GIVEN.items():
        if found := _part(questions, flag):
            yield _section(title, flag, found)
    for flag in TARGETS:
        yield from _target_sections(flag, _part(questions, flag))
    for name, figures in questions.items():
        recall, precision = figures["for_recall"], figures["for_precision"]
        if recall and precision and recall["reachable"] and precision["reachable"]:
            # Recall can only rise as the cut falls. Precision may go either way.
            is_one = precision["threshold"] <= recall["threshold"]
            cut = f"the cut {in_full(precision['threshold'])} reaches" if is_one else "no single cut is shown to reach"
            yield about(name, f"{cut} both targets.")


def _part(questions: Figures, flag: Flag) -> dict[str, Figures]:
    return {name: figures[flag.key] for name, figures in questions.items() if figures[flag.key]}


def _target_sections(flag: Flag, found: Mapping[str, Figures]) -> Iterator[str]:
    def having(verdict: str) -> dict[str, Figures]:
        return {name: each for name, each in found.items() if each["verdict"] == verdict}

    target = f"target {flag.figure}"
    if reached := having("reached"):
        kind = "Cuts on `noul`" if flag.is_cut else "Thresholds on the top answer's probability"
        yield _section(f"{kind} that reach the {target}, {_SURE}", flag, reached)
    if missed := {name: {**each, **each["best"]} for name, each in having("unreachable").items()}:
        yield _section(
            f"The {target} can't be reached with these answers. The best that the rows support", flag, missed
        )
    for verdict, title, explain in (
        ("too few rows", f"There are too few rows to tell whether the {target} holds", _too_few),
        ("missed with repeats", f"The {target} holds for distinct messages, but not for all rows", _with_repeats),
    ):
        if explanations := [about(name, explain(flag, each)) for name, each in having(verdict).items()]:
            yield "\n".join([title, *explanations])


def _section(title: str, flag: Flag, found: Mapping[str, Figures]) -> str:
    target = {"target": flag.setting} if flag.curve else {}
    lines = [title, by_question(target | (_AT_CUT if flag.is_cut else _AT_THRESHOLD), found)]
    for name, figures in found.items():
        warnings = [*(_cut_warnings if flag.is_cut else _threshold_warnings)(figures), *_cautions(flag, figures)]
        lines += [about(name, warning) for warning in warnings]
    if not flag.is_cut:
        lines += ["", by_class(["labelled", "right", "wrong", "not automated", "recall"], found)]
    return "\n".join(lines)


def _threshold_warnings(figures: Figures) -> Iterator[str]:
    if verdict := against_baseline(figures):
        yield f"on the automated rows, {verdict}."
    classes = (figures["with_repeats"] or figures)["classes"]
    lost = sorted((each for each in classes if not each["right"]), key=lambda each: -each["labelled"])
    for each in lost[:LISTED]:
        yield f"the threshold finds none of the rows labelled {each['class']!r}, of which there are {each['labelled']}."
    if len(lost) > LISTED:
        yield f"the threshold finds no row of {len(lost) - LISTED} further classes."


def _cut_warnings(figures: Figures) -> Iterator[str]:
    if not figures["flagged"]:
        yield "this cut flags no row."
    elif not figures["beats_baseline"]:
        yield "these rows don't show this cut to be more precise than flagging rows at random."
    if figures["failed"]:
        yield f"rows labelled true whose request failed, and which no cut can find: {figures['failed']}."


def _cautions(flag: Flag, figures: Figures) -> Iterator[str]:
    if whole := figures["with_repeats"]:
        names = ("flagged", "recall", "precision") if flag.is_cut else ("automated", "accuracy")
        shown = ", ".join(f"{name} {whole[name]:.4f}" for name in names if whole[name] is not None)
        yield f"with the repeats counted: {shown}."
    # Recall needs no such warning: with enough rows some cut always reaches it, so finding one isn't luck.
    if figures.get("rests_on_few_rows") and flag.figure != "recall":
        yield "this rests on few rows, and such results are often lucky ones. Confirm it on more rows."


def _too_few(flag: Flag, found: Figures) -> str:
    if found["best"] is None:
        return f"none of the distinct messages has an answer{' and the label true' if flag.is_cut else ''}."
    best, (low, high) = found["best"][flag.figure], found["best"][f"{flag.figure}_interval"]
    so_far = (
        f" The best {flag.figure} so far is {best:.4f} ({low:.3f} to {high:.3f}), so more rows may also rule it out."
    )
    return (
        f"showing {found[flag.setting]} {_SURE} needs about {found['rows_needed']:,} distinct rows or more, and there "
        f"are {found['chosen_on']:,}.{'' if flag.figure == 'recall' else so_far}"  # the lowest cut has a perfect recall
    )


def _with_repeats(flag: Flag, found: Figures) -> str:
    best = found["best"]
    return (
        f"at {in_full(best['threshold'])}, the repeats bring the {flag.figure} down to "
        f"{best['with_repeats'][flag.figure]:.4f}. Check the answers to the most frequent messages."
    )
