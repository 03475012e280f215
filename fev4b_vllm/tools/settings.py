"""The tools' flags."""

from pathlib import Path

from pydantic import Field

from fev4b_vllm.settings import Settings


class TargetSettings(Settings):
    """Server (in place of a model in this process)"""

    url: str | None = Field(None, description="a System One server; its key is FEV_API_KEY or TYPESAFE_API_KEY")
    concurrency: int = Field(16, ge=1, description="requests at a time")


class CompareSettings(Settings):
    """Comparison"""

    against: str | None = Field(
        None, description="a second server, whose key is FEV_AGAINST_API_KEY (default: each row's `response`)"
    )
    threshold: float = Field(0.8, gt=0, lt=1, description="report probabilities that land on different sides of this")
    max_mean: float = Field(0.005, ge=0, description="tolerance for the mean difference in probability")
    max_difference: float = Field(0.1, ge=0, description="tolerance for the largest difference")
    max_margin: float = Field(0.1, ge=0, description="a top answer may change only if it led by no more than this")
    ignore_tokens: bool = Field(False, description="tolerate different token counts")
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")


class EvalSettings(Settings):
    """Evaluation"""

    target_accuracy: float | None = Field(None, gt=0, le=1, description="find the threshold that reaches this")
    plot: Path | None = Field(None, description="draw reliability and coverage curves into this PNG file")
    as_json: bool = Field(False, alias="json", description="print the whole report as JSON")


class BatchSettings(Settings):
    """Batch"""

    output: Path = Field(description="a new .jsonl or .csv file, or one to resume")
    questions: Path | None = Field(None, description="a JSON file of questions to ask about every row")
    state_column: str | None = Field(None, description="the column that holds the state (default: state)")
