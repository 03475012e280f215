"""The tools' flags."""

import io
import math
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fev4b_vllm.settings import Settings


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f"{name!r} is no text encoding. Write it like cp1252, utf-16 or shift_jis.") from None
    return name


def _distinct(columns: list[str]) -> list[str]:
    if len({column.strip().casefold() for column in columns}) < len(columns):
        raise ValueError("A column is named twice.")
    return columns


def _assignments(pairs: list[str]) -> list[str]:
    if not all(question and column for question, _, column in (pair.partition("=") for pair in pairs)):
        raise ValueError("Write it like topic=category: the question's id, then its column.")
    if len({pair.partition("=")[0] for pair in pairs}) < len(pairs):
        raise ValueError("A question is named twice.")
    return pairs


class ForQuestion(NamedTuple):
    question: str | None  # None for all
    value: float


def _for_questions(given: list[str]) -> list[ForQuestion]:
    """Each is N or QUESTION=N."""
    values: dict[str | None, float] = {}
    for text in given:
        question, equals, number = text.rpartition("=")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if not 0 <= value <= 1 or (equals and not question):
            raise ValueError(f"Write a number from 0 to 1, like 0.9, or refund=0.9 for one question. Not {text!r}.")
        if (question or None) in values:
            raise ValueError(f"given twice for {repr(question) if question else 'all questions'}.")
        values[question or None] = value
    return list(map(ForQuestion._make, values.items()))


def _provable(targets: list[ForQuestion]) -> list[ForQuestion]:
    if not all(0 < target.value < 1 for target in targets):
        raise ValueError("Give a target above 0 and below 1, such as 0.99. No rows can show that there is no mistake.")
    return targets


_Thresholds = Annotated[list[ForQuestion], BeforeValidator(_for_questions)]
_Targets = Annotated[_Thresholds, AfterValidator(_provable)]
_PER_QUESTION = "[QUESTION=]N"


class InputSettings(Settings):
    """Input"""

    questions: list[Path] = Field(
        [], title="FILE", description="a JSON file of questions to ask about every row; eval compares two"
    )
    state_column: Annotated[list[str], AfterValidator(_distinct)] = Field(
        [], description="the column that holds the state (default: state); repeat it for an object of several"
    )
    label_column: Annotated[list[str], AfterValidator(_assignments)] = Field(
        [], title="QUESTION=COLUMN", description="the column that holds a question's labels; repeatable"
    )
    encoding: Annotated[str, AfterValidator(_encoding)] = Field("utf-8", description="the encoding of a text file")
    quotes: bool | None = Field(
        None, description="whether quotes enclose a table's cells (default: yes, unless a TSV file shows otherwise)"
    )
    pad_rows: bool = Field(False, description="take the cells that a table's row lacks at its end as empty")
    sheet: str | None = Field(None, description="a workbook's sheet (default: the one that has the columns)")

    @model_validator(mode="after")
    def _columns_need_questions(self) -> Self:
        if self.state_column and not self.questions:
            raise ValueError("Rows that give only a state need --questions FILE.json.")
        return self

    @property
    def state_columns(self) -> list[str]:
        return self.state_column or ["state"]

    @property
    def label_columns(self) -> dict[str, str]:
        """By question id."""
        return dict(pair.split("=", 1) for pair in self.label_column)


class TargetSettings(Settings):
    """Server (in place of a model in this process)"""

    url: str | None = Field(None, description="a System One server; its key is FEV_API_KEY")
    concurrency: int = Field(16, ge=1, description="requests at a time")


class CompareSettings(Settings):
    """Comparison"""

    against: str | None = Field(
        None, title="URL", description="a second server, whose key is FEV_AGAINST_API_KEY (default: recorded answers)"
    )
    against_model: str | None = Field(None, description="the model to ask on the second server, or else on --url")
    threshold: float = Field(0.8, gt=0, lt=1, description="report probabilities that land on different sides of this")
    max_mean: float = Field(0.005, ge=0, description="tolerance for the mean difference in probability")
    max_difference: float = Field(0.1, ge=0, description="tolerance for the largest difference")
    max_margin: float = Field(0.1, ge=0, description="a top answer may change only if it led by no more than this")
    ignore_tokens: bool = Field(False, description="tolerate different token counts")
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")


class EvalSettings(Settings):
    """Evaluation (of batch's output, unless a server or a model is given)"""

    target_accuracy: _Targets = Field(
        [], title=_PER_QUESTION, description="find the threshold on the top answer's probability that reaches this"
    )
    target_recall: _Targets = Field(
        [], title=_PER_QUESTION, description="find the cut on a noul that flags this share of the true rows"
    )
    target_precision: _Targets = Field(
        [], title=_PER_QUESTION, description="find the cut on a noul at which this share of the flagged rows is true"
    )
    threshold: _Thresholds = Field(
        [], title=_PER_QUESTION, description="report what this threshold on the top answer's probability automates"
    )
    cut: _Thresholds = Field(
        [], title=_PER_QUESTION, description="report the recall and precision of this cut on a noul"
    )
    against_model: str | None = Field(
        None, title="NAME", description="a second model to ask about the same rows: an overlay, or another on --url"
    )
    overlay_folder: list[Path] = Field(
        [], title="DIR", description="an overlay that isn't loaded here, to leave out its training rows; repeatable"
    )
    first_level: int | None = Field(
        None, ge=0, le=1, description="the label of a score's lowest level, 0 or 1 (default: 0, or the level's number)"
    )
    check_order: bool = Field(False, description="ask again with each choice's options reversed, and count the flips")
    mistakes: Path | None = Field(None, title="FILE", description="a new .csv or .jsonl file for the wrong answers")
    plot: Path | None = Field(None, title="FILE", description="draw reliability and coverage curves into this PNG file")
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")


class BatchSettings(Settings):
    """Batch"""

    output: Path = Field(title="FILE", description="a new .jsonl, .csv or .parquet file, or one to resume")
    probabilities: bool = Field(False, description="give a table a column for each option's probability")
    id_column: str | None = Field(
        None, description="the column that identifies a row; with a newer export, only new or changed rows are asked"
    )
    limit: int | None = Field(
        None, ge=1, description="answer only the first N rows; a run without it goes on from there"
    )


class CheckSettings(Settings):
    """Check"""

    seconds: float = Field(5, gt=0, le=3600, description="how long each timing runs; each client sends at least once")
    concurrency: int | None = Field(
        None, ge=1, description="clients under load (default: 32 for each replica, or fewer on a slow device)"
    )
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")
