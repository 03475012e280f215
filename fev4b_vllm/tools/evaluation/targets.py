"""The flags that give a question a threshold, a cut or a target, and what the rows say about each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.evaluation.cuts import at_cut, precision_curve, recall_curve
from fev4b_vllm.tools.evaluation.guarantee import CONFIDENCE, Point, find_threshold
from fev4b_vllm.tools.evaluation.metrics import Outcome
from fev4b_vllm.tools.evaluation.thresholds import accuracy_curve, at_threshold
from fev4b_vllm.tools.settings import EvalSettings, ForQuestion

Figures = dict[str, Any]


@dataclass(frozen=True)
class Flag:
    setting: str
    key: str  # in the report
    measure: Callable[[Sequence[Outcome], float | None], Figures]
    curve: Callable[[Sequence[Outcome]], list[Point]] | None = None  # a target's candidate thresholds

    @property
    def is_cut(self) -> bool:
        return self.measure is at_cut

    @property
    def figure(self) -> str:
        """What a target sets: accuracy, recall or precision."""
        return self.setting.removeprefix("target_")

    def given(self, settings: EvalSettings) -> Sequence[ForQuestion]:
        values: list[ForQuestion] = getattr(settings, self.setting)
        return values

    def value(self, settings: EvalSettings, question: str, kinds: set[str]) -> float | None:
        """The flag's value for this question, or else its value for all questions."""
        if self.is_cut and kinds != {"noul"}:
            return None
        values = dict(self.given(settings))
        return values.get(question, values.get(None))

    def __str__(self) -> str:
        return f"--{self.setting.replace('_', '-')}"


THRESHOLD = Flag("threshold", "at_threshold", at_threshold)
CUT = Flag("cut", "at_cut", at_cut)
TARGETS = (
    Flag("target_accuracy", "automation", at_threshold, accuracy_curve),
    Flag("target_recall", "for_recall", at_cut, recall_curve),
    Flag("target_precision", "for_precision", at_cut, precision_curve),
)
FLAGS = (THRESHOLD, CUT, *TARGETS)


def check_flags(settings: EvalSettings, labelled: Mapping[str, set[str]]) -> None:
    """Refuses a flag that would do nothing, or not what it seems to. `labelled` has each question's types."""
    for flag in FLAGS:
        suitable = [name for name, kinds in labelled.items() if kinds == {"noul"} or not flag.is_cut]
        what = "labelled noul" if flag.is_cut else "labelled question"
        for question, _ in flag.given(settings):
            if not suitable:
                raise InputError(f"{flag} needs a {what}, and there is none.")
            if question is not None and question not in suitable:
                raise InputError(f"{flag}: there is no {what} {question!r}, only {', '.join(map(repr, suitable))}.")
    for name, kinds in labelled.items():
        threshold = THRESHOLD.value(settings, name, kinds)
        if "noul" in kinds and threshold is not None and threshold < 0.5:
            raise InputError(
                f"--threshold applies to the top answer's probability, which for the noul {name!r} is never below 0.5. "
                f"To flag the rows whose `noul` is at least {threshold}, use --cut {name}={threshold}. "
                "To give only other questions this threshold, write --threshold QUESTION=N."
            )


def findings(
    settings: EvalSettings, question: str, outcomes: Sequence[Outcome], with_repeats: Sequence[Outcome]
) -> dict[str, Figures | None]:
    """Each flag's figures, or None if it isn't given for this question. `with_repeats` is empty if no row repeats."""
    kinds = {outcome.kind for outcome in outcomes}
    values = {flag: flag.value(settings, question, kinds) for flag in FLAGS}
    return {
        flag.key: None if value is None else _finding(flag, value, outcomes, with_repeats)
        for flag, value in values.items()
    }


def _finding(flag: Flag, value: float, outcomes: Sequence[Outcome], with_repeats: Sequence[Outcome]) -> Figures:
    def measure(threshold: float | None) -> Figures:
        on_all = flag.measure(with_repeats, threshold) if with_repeats else None
        return flag.measure(outcomes, threshold) | {"with_repeats": on_all}

    if flag.curve is None:
        return measure(value)
    found = find_threshold(flag.curve(outcomes), value, len(outcomes), flag.curve(with_repeats))
    return {
        flag.setting: value,
        "confidence": CONFIDENCE,
        "verdict": found.verdict,
        "reachable": found.verdict == "reached",
        "rests_on_few_rows": found.is_thin,
        "rows_needed": found.rows_needed,
        "chosen_on": len(outcomes),
        **measure(found.threshold),
        "best": None if found.best is None else measure(found.best),
    }
