"""An evaluation's figures, as `--json` prints them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fev4b_vllm.tools.distributions import top
from fev4b_vllm.tools.evaluation.calibration import FLATTEST, fit_temperature, gains_beyond_chance, with_temperature
from fev4b_vllm.tools.evaluation.metrics import (
    Outcome,
    accuracy,
    by_class,
    ece,
    nll,
    paired,
    summarise,
    wilson_interval,
)
from fev4b_vllm.tools.evaluation.repeats import distinct_by_question
from fev4b_vllm.tools.evaluation.run import Evaluation, Run, choices
from fev4b_vllm.tools.evaluation.targets import TARGETS, findings
from fev4b_vllm.tools.settings import EvalSettings

Report = dict[str, Any]

_ROUNDING = 1e-12  # scaling adds rounding error even to probabilities that shouldn't change


def report(evaluation: Evaluation, settings: EvalSettings) -> Report:
    first, *others = evaluation.runs
    whole = _of_run(first, settings) | {
        "training_rows": [each.report() for each in evaluation.training_rows],
        "unknown_overlays": evaluation.unknown_overlays,
    }
    for second in others:
        whole |= {"second": _of_run(second, settings), "paired": _paired(first, second)}
    return whole


def parts(whole: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The report's part for each run."""
    return [whole, whole["second"]] if "second" in whole else [whole]


def misses_a_target(whole: Report) -> bool:
    found = (figures[flag.key] for part in parts(whole) for figures in part["questions"].values() for flag in TARGETS)
    return any(not each["reachable"] for each in found if each)


def curves(evaluation: Evaluation, whole: Report) -> Iterator[tuple[str, Sequence[Outcome], Report]]:
    """What to plot: a name for the legend, the answers, and their thresholds."""
    for run, part in zip(evaluation.runs, parts(whole), strict=True):
        calibration = part["calibration"]
        for question, outcomes in run.outcomes.items():
            name = f"{question} ({run.name})" if len(evaluation.runs) > 1 else question
            yield name, outcomes, part["questions"][question]
            if calibration.get("helps"):
                scaled = with_temperature(outcomes, calibration["temperature"])
                yield f"{name}, at temperature {calibration['temperature']}", scaled, calibration["questions"][question]


def _of_run(run: Run, settings: EvalSettings) -> Report:
    return {
        "name": run.name,
        "model": run.model,
        "questions_file": run.asked and str(run.asked.path),
        "rows": len(run.cases) + len(run.unanswered),
        "failures": [{"line": case.row.line, "error": case.error} for case in run.all_cases if case.error],
        "left_out": run.unanswered,
        "questions": {
            name: {
                **summarise(outcomes),
                "repeats": run.distinct[name].repeats,
                "conflicts": run.distinct[name].conflicts,
                "with_repeats": _on_all_rows(run.with_repeats[name]),
                **findings(settings, name, outcomes, run.with_repeats[name]),
            }
            for name, outcomes in run.outcomes.items()
        },
        "calibration": _calibration(run, settings),
        "order": _flips(run),
    }


def _on_all_rows(outcomes: Sequence[Outcome]) -> Report | None:
    return {"rows": len(outcomes), **accuracy(outcomes), "classes": by_class(outcomes)} if outcomes else None


def _calibration(run: Run, settings: EvalSettings) -> Report:
    questions, in_force = run.outcomes, run.temperature
    answered = [outcome for outcomes in questions.values() for outcome in outcomes if outcome.distribution]
    fitting = [outcome for outcome in answered if not outcome.held_out]
    held_out = [outcome for outcome in answered if outcome.held_out]
    if not all(outcome.is_complete for outcome in answered):
        return _no_temperature("it needs every option's probability. Run batch with --probabilities")
    if not (fitting and held_out):
        return _no_temperature("there are too few labelled answers")
    if (fitted := fit_temperature(fitting)) is None:
        return _no_temperature("there are too few wrong answers to fit one")

    temperature = _rounded(fitted)
    scaled = {name: with_temperature(outcomes, temperature) for name, outcomes in questions.items()}
    scaled_held_out = [each for outcomes in scaled.values() for each in outcomes if each.distribution and each.held_out]
    by_question = {
        name: _before_and_after(_to_judge_on(outcomes), _to_judge_on(scaled[name]))
        | findings(settings, name, scaled[name], with_temperature(run.with_repeats[name], temperature))
        for name, outcomes in questions.items()
    }
    harmed = [name for name, figures in by_question.items() if _is_harmed(figures)]
    return {
        "temperature": temperature,
        "server_temperature": in_force and _rounded(temperature * in_force),
        "fitted_on": len(fitting),
        **_before_and_after(held_out, scaled_held_out),
        "helps": not harmed and temperature <= FLATTEST and gains_beyond_chance(held_out, scaled_held_out),
        "harms": harmed,
        "questions": by_question,
    }


def _no_temperature(reason: str) -> Report:
    return {"temperature": None, "reason": reason}


def _rounded(temperature: float) -> float:
    return float(f"{temperature:.4g}")


def _to_judge_on(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The held-out answers. A question without any is judged on the others, so that harm to it still shows."""
    answered = [outcome for outcome in outcomes if outcome.distribution]
    return [outcome for outcome in answered if outcome.held_out] or answered


def _before_and_after(outcomes: Sequence[Outcome], scaled: Sequence[Outcome]) -> Report:
    return {
        "reported_on": len(outcomes),
        "before": {"nll": nll(outcomes), "ece": ece(outcomes)},
        "after": {"nll": nll(scaled), "ece": ece(scaled)},
    }


def _is_harmed(figures: Report) -> bool:
    before, after = figures["before"], figures["after"]
    return figures["reported_on"] > 0 and any(after[name] > before[name] + _ROUNDING for name in before)


def _flips(run: Run) -> Report:
    reversed_answers = {id(case.row): case.answers for case in run.reversed_cases}
    answered_twice = [case for case in run.cases if case.answers and reversed_answers.get(id(case.row))]
    flipped = {
        name: [top(case.answers[name]) != top(reversed_answers[id(case.row)][name]) for case in rows.cases]
        for name, rows in distinct_by_question(answered_twice, choices).items()
    }
    return {
        name: {
            "rows": len(flips),
            "flips": sum(flips),
            "rate": sum(flips) / len(flips),
            "interval": wilson_interval(sum(flips), len(flips)),
        }
        for name, flips in flipped.items()
    }


def _paired(first: Run, second: Run) -> Report:
    """Compares two runs row by row. They have the same rows, so a shared question's messages are in the same order."""
    return {
        name: paired([outcome.correct for outcome in outcomes], [outcome.correct for outcome in second.outcomes[name]])
        for name, outcomes in first.outcomes.items()
        if name in second.outcomes
    }
