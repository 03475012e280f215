"""An evaluation's report as text."""

import math
from collections.abc import Iterator, Mapping
from decimal import ROUND_DOWN, Decimal
from typing import Any

from fev4b_vllm.tools.evaluation.calibration import HIGHEST
from fev4b_vllm.tools.table import printable, table

_LISTED = 5

_Figures = Mapping[str, Any]

# Each table's headings, with the report's keys.
_SUMMARY = {"rows": "rows", "failed": "failed", "accuracy": "accuracy", "95% interval": "accuracy_interval"} | {
    name: name.lower() for name in ("Brier", "NLL", "ECE", "MAE")
}
_AT_THRESHOLD = {
    "threshold": "threshold",
    "reported on": "reported_on",
    "automated": "automated",
    "accuracy": "accuracy",
    "95% interval": "accuracy_interval",
}
_AUTOMATION = {"chosen on": "chosen_on"} | _AT_THRESHOLD
_ORDER = {"rows": "rows", "flips": "flips", "rate": "rate", "95% interval": "interval"}
_PAIRED = {
    "rows": "rows",
    "only first right": "only_first_right",
    "only second right": "only_second_right",
    "difference": "difference",
    "95% interval": "interval",
}


def render(report: _Figures) -> str:
    parts = [f"Model: {printable(report['model'] or 'not recorded')}"]
    if "second" not in report:
        return "\n\n".join([*parts, *_sections(report)])
    for title, run in (("First", report), ("Second", report["second"])):
        parts += [f"== {title}: {printable(run['questions_file'])}", *_sections(run)]
    title = "== The second's accuracy less the first's. An interval that holds 0 shows no difference"
    return "\n\n".join([*parts, f"{title}\n{_by_question(_PAIRED, report['paired'])}"])


def _sections(run: _Figures) -> Iterator[str]:
    questions = run["questions"]
    if questions:
        yield _by_question(_SUMMARY, questions)
        classes = [[name, *each.values()] for name, figures in questions.items() for each in figures["classes"]]
        yield table(["question", "class", "labelled", "answered", "precision", "recall"], classes)
    if confusions := [[name, *pair.values()] for name in questions for pair in questions[name]["confusions"][:_LISTED]]:
        yield "Most frequent confusions\n" + table(["question", "label", "answer", "rows"], confusions)
    if in_use := _part(questions, "at_threshold"):
        yield "The given threshold, on all rows\n" + _by_question(_AT_THRESHOLD, in_use)
    yield from _thresholds(questions, "Thresholds on the top answer's probability")
    if questions:
        yield from _calibration(run["calibration"])
    if run["order"]:
        yield "Answers that flip when the options are reversed\n" + _by_question(_ORDER, run["order"])
    for key, title in (
        ("failures", "Failed requests, counted as wrong"),
        ("left_out", "Rows that batch couldn't read, left out"),
    ):
        if run[key]:
            listing = table(["line", "error"], [failure.values() for failure in run[key][:_LISTED]])
            yield f"{title}: {len(run[key])}\n{listing}"


def _thresholds(questions: _Figures, title: str) -> Iterator[str]:
    automations = _part(questions, "automation")
    if not automations:
        return
    target = next(iter(automations.values()))["target_accuracy"]
    if reached := {name: each for name, each in automations.items() if each["reachable"]}:
        yield f"{title}, for an accuracy of {target}\n{_by_question(_AUTOMATION, reached)}"
    if missed := {name: each | (each["best"] or {}) for name, each in automations.items() if name not in reached}:
        finding = f"an accuracy of {target} can't be reached on these rows. The best that can"
        yield f"{title}: {finding}\n{_by_question(_AUTOMATION, missed)}"


def _calibration(calibration: _Figures) -> Iterator[str]:
    temperature = calibration["temperature"]
    if temperature is None:
        yield f"No temperature: {calibration['reason']}."
        return
    questions = list(calibration["questions"].items())
    rows = [
        [name, each["reported_on"], *(each[when][figure] for figure in ("nll", "ece") for when in ("before", "after"))]
        for name, each in (questions if len(questions) == 1 else [*questions, ("(all)", calibration)])
    ]
    if not calibration["helps"]:
        advice = "It doesn't lower the NLL of the other rows, so leave the temperature as it is."
    elif calibration["server_temperature"]:
        advice = f"To apply it, serve with --temperature {calibration['server_temperature']}."
    else:
        advice = f"To apply it, serve with --temperature {temperature}, times any that gave these answers."
    if calibration["helps"]:
        advice += f" For an --overlay, multiply the temperature in its adaptation.json by {temperature} instead."
    if temperature == HIGHEST:
        advice += " That is the limit of the fit: these answers are hardly better than chance."
    listing = table(["question", "reported on", "NLL before", "after", "ECE before", "after"], rows)
    yield f"Temperature {temperature}, fitted on {calibration['fitted_on']} answers\n{listing}\n{advice}"
    if calibration["helps"]:
        yield from _thresholds(calibration["questions"], "Thresholds once it is applied")


def _part(questions: _Figures, key: str) -> dict[str, Any]:
    return {name: figures[key] for name, figures in questions.items() if figures[key]}


def _by_question(columns: Mapping[str, str], questions: _Figures) -> str:
    rows = [[name, *(_shown(key, figures[key]) for key in columns.values())] for name, figures in questions.items()]
    return table(["question", *columns], rows)


def _shown(key: str, value: Any) -> Any:
    if key == "threshold" and value is not None and value < 1:
        return _rounded_down(value)
    return "{:.3f} to {:.3f}".format(*value) if isinstance(value, list) else value


def _rounded_down(threshold: float) -> str:
    """So that a copy of it keeps the rows that lie on it. Near 1, where answers crowd, it has more digits."""
    digits = 3 - math.floor(math.log10(min(threshold, 1 - threshold)))
    return str(Decimal(repr(threshold)).quantize(Decimal(10) ** -digits, ROUND_DOWN))
