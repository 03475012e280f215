"""How the text report writes its figures."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from fev4b_vllm.tools.table import printable, table

LISTED = 5

Figures = Mapping[str, Any]

# Each table's headings, with the report's keys.
ACCURACY = {"accuracy": "accuracy", "95% interval": "accuracy_interval", "baseline": "baseline"}


def by_question(columns: Mapping[str, str], questions: Figures) -> str:
    rows = [[name, *(_shown(key, figures[key]) for key in columns.values())] for name, figures in questions.items()]
    return table(["question", *columns], rows)


def by_class(headings: Iterable[str], questions: Figures) -> str:
    rows = [[name, *each.values()] for name, figures in questions.items() for each in figures["classes"]]
    return table(["question", "class", *headings], rows)


def about(question: str, remark: str) -> str:
    return f"{printable(question)}: {remark}"


def against_baseline(figures: Figures) -> str | None:
    """A warning if the model doesn't clearly beat the baseline. None if it does, or if it answered nothing."""
    if figures["accuracy"] is None or figures["beats_baseline"]:
        return None
    always = f"always answering {figures['majority_class']!r}"
    if figures["accuracy"] <= figures["baseline"]:
        return f"the model is no better than {always}"
    return f"the model's lead over {always} may be chance"


def in_full(number: float) -> str:
    """Writes all digits and no exponent, for a number that the user may copy into a flag."""
    return format(Decimal(repr(number)), "f")


def _shown(key: str, value: Any) -> Any:
    if key == "threshold" or key.startswith("target_"):
        return in_full(value)
    return "{:.3f} to {:.3f}".format(*value) if isinstance(value, list) else value
