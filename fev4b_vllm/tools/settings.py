"""The tools' flags."""

import io
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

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
    encoding: Annotated[str, AfterValidator(_encoding)] = Field("utf-8", description="of a text file")
    quotes: bool | None = Field(
        None, description="whether quotes enclose a table's cells (default: yes, unless a TSV file shows otherwise)"
    )
    pad_rows: bool = Field(False, description="take the cells that a table's row lacks at its end as empty")
    sheet: str | None = Field(None, description="of a workbook (default: the one that has the columns)")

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

    target_accuracy: float | None = Field(None, gt=0, le=1, description="find the threshold that reaches this")
    threshold: float | None = Field(None, gt=0, le=1, description="report what this threshold automates, and how well")
    first_level: int | None = Field(
        None, ge=0, le=1, description="the label of a score's lowest level, 0 or 1 (default: 0, or the level's number)"
    )
    check_order: bool = Field(False, description="ask again with each choice's options reversed, and count the flips")
    mistakes: Path | None = Field(None, title="FILE", description="a new .csv or .jsonl file for the wrong answers")
    plot: Path | None = Field(None, title="FILE", description="draw reliability and coverage curves into this PNG file")
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")


class BatchSettings(Settings):
    """Batch"""

    output: Path = Field(title="FILE", description="a new .jsonl or .csv file, or one to resume")
    probabilities: bool = Field(False, description="give a .csv file a column for each option's probability")


class CheckSettings(Settings):
    """Check"""

    seconds: float = Field(5, gt=0, le=3600, description="for each timing; every client sends at least one request")
    concurrency: int | None = Field(
        None, ge=1, description="clients under load (default: 32 for each replica, or fewer on a slow device)"
    )
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")
