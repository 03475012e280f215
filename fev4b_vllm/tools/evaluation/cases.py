"""A file's rows, each with its request, its labels and, once asked, its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.distributions import Distribution, option_names
from fev4b_vllm.tools.evaluation.labels import LabelReader, Labels
from fev4b_vllm.tools.evaluation.metrics import Outcome
from fev4b_vllm.tools.evaluation.states import loose_hash
from fev4b_vllm.tools.reading.rows import Row, find_key
from fev4b_vllm.tools.source import QuestionsFile, Source


@dataclass
class Case:
    row: Row
    request: DecisionRequest
    labels: Labels
    answers: dict[str, Distribution] = field(default_factory=dict)
    error: str | None = None

    @cached_property
    def message_hash(self) -> int:
        """The same for all copies of a state."""
        return loose_hash(self.request.state)

    def outcome(self, name: str) -> Outcome:
        question, answer = self.request.questions[name], self.answers.get(name, {})
        held_out = self.message_hash % 2 == 1  # by content, so that the file's order doesn't matter
        has_all_options = len(answer) == len(option_names(question))
        return Outcome(question.type, self.labels[name], answer, held_out, has_all_options)

    def labelled(self) -> Iterator[str]:
        """The ids of its labelled questions, in the request's order."""
        return (name for name in self.request.questions if name in self.labels)


def read_cases(source: Source, rows: Sequence[Row], asked: QuestionsFile | None, first_level: int | None) -> list[Case]:
    requests = [(row, source.checked_request(row, asked)) for row in rows]
    labels = LabelReader(source, first_level).read(requests)
    return [Case(*pair, of_row) for pair, of_row in zip(requests, labels, strict=True)]


def require_labelled_questions(source: Source, runs: Sequence[Sequence[Case]]) -> None:
    asked = dict.fromkeys(name for cases in runs for case in cases for name in case.request.questions)
    for name in source.settings.label_columns:
        if find_key(asked, name) is None:
            raise InputError(f"--label-column: there is no question {name!r}, only {', '.join(map(repr, asked))}.")
