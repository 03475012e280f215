"""Rows' labels as option names, however they were spelled."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fev4b_vllm.api.content import show
from fev4b_vllm.api.schema import Choice, DecisionRequest, Noul, Question, Score
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.distributions import option_names
from fev4b_vllm.tools.reading.rows import ClassNumber, Row, find_key
from fev4b_vllm.tools.source import Source, request_fields, value_of

_TRUTH = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?([eE][+-][0-9]+)?")
_LISTED = 20

Labels = dict[str, str]  # by question id


@dataclass(frozen=True)
class _Numbered:
    """A score's label that is a number. Only the labels of all rows together show which level it means."""

    value: Any
    row: Row
    labels: Labels  # that row's labels, to which the level is added

    @property
    def number(self) -> float:
        return float(self.value)


@dataclass(frozen=True)
class _Level:
    """A score's label that is known to be a level's index, counted from 0."""

    index: int


class LabelReader:
    def __init__(self, source: Source, first_level: int | None) -> None:
        self._source = source
        self._first_level = first_level
        self._goes_by_name: dict[object, bool] = {}

    def read(self, rows: Sequence[tuple[Row, DecisionRequest]]) -> list[Labels]:
        """A question with no label, or a null or empty one, is left out."""
        numbered: dict[tuple[str, tuple[str, ...]], list[_Numbered]] = defaultdict(list)
        found: list[Labels] = []
        for row, request in rows:
            labels: Labels = {}
            for name, value in self._given(row, request.questions).items():
                question = request.questions[name]
                if isinstance(question, Score) and _NUMBER.fullmatch(str(value).strip()):
                    numbered[name, tuple(map(show, question.criteria))].append(_Numbered(value, row, labels))
                elif (option := _option_meant(question, value)) is not None:
                    labels[name] = option
                else:
                    options = ", ".join(option_names(question)[:_LISTED])
                    raise self._fault(row, name, value, f"is none of its options ({options}).")
            found.append(labels)

        for (name, levels), members in numbered.items():
            scale = self._scale(name, levels, members)
            for member in members:
                member.labels[name] = str(scale[member.number])
        return found

    def _given(self, row: Row, questions: Mapping[str, Question]) -> dict[str, Any]:
        given = self._within_questions(row, questions)
        for holder in (row.fields.get("expected"), row.fields.get("labels")):
            for key, value in holder.items() if isinstance(holder, dict) else ():
                if name := find_key(questions, key):
                    given[name] = value
                elif not self._source.questions_files:  # which may ask only some of the labelled questions
                    raise self._source.file.fault(row, f"the label {key!r} belongs to no question.")
        for key, column in self._source.settings.label_columns.items():
            if name := find_key(questions, key):
                value = value_of(row.fields, column)
                given[name] = self._class(name, questions[name], value) if isinstance(value, ClassNumber) else value
        return {name: value for name, value in given.items() if value is not None and str(value).strip()}

    def _class(self, name: str, question: Question, number: ClassNumber) -> Any:
        """Returns the class's name, or its number if the question knows none of the names. Negative means no label."""
        if not 0 <= number < len(number.names):
            return None if number < 0 else int(number)
        key = name, tuple(option_names(question)), number.names
        if key not in self._goes_by_name:
            self._goes_by_name[key] = _goes_by_name(question, number.names)
            if not self._goes_by_name[key]:
                classes = ", ".join(f"{index} is {each!r}" for index, each in enumerate(number.names[:_LISTED]))
                self._source.notes.append(
                    f"The file's class names are no options of {name!r}, so their numbers were used: {classes}."
                )
        return number.names[number] if self._goes_by_name[key] else int(number)

    def _within_questions(self, row: Row, questions: Mapping[str, Question]) -> dict[str, Any]:
        """Reads the labels inside the row's questions, as in Fev's training format. Its levels count from 0."""
        own = request_fields(row.fields).get("questions")
        given = {}
        for name, question in own.items() if isinstance(own, dict) else ():
            if name in questions and isinstance(question, dict):
                asked, label = questions[name], question.get("label")
                levels = len(asked.criteria) if isinstance(asked, Score) and self._first_level is None else 0
                given[name] = _Level(label) if type(label) is int and 0 <= label < levels else label
        return given

    def _scale(self, name: str, levels: Sequence[str], members: Sequence[_Numbered]) -> Mapping[float, int]:
        """Maps a label's number to its level, either by position or by the number in the level's own text."""
        numbers = {member.number for member in members}
        counted = {float(level + (self._first_level or 0)): level for level in range(len(levels))}
        own = _own_numbers(levels)
        is_counted, is_own = numbers <= counted.keys(), numbers <= own.keys()
        if not (is_counted or is_own):
            likelier = max(counted, own, key=lambda scale: sum(member.number in scale for member in members))
            stray = next(member for member in members if member.number not in likelier)
            span = f"{min(likelier):g} to {max(likelier):g}"
            raise self._fault(stray.row, name, stray.value, f"is none of its levels ({span}). See --first-level.")
        if is_counted and self._first_level is not None:
            return counted
        quotes_the_levels = all(isinstance(member.value, str) and member.value.strip() in levels for member in members)
        if is_own and (quotes_the_levels or not is_counted):
            return own
        if is_own and (unclear := next((each for each in members if own[each.number] != counted[each.number]), None)):
            either = f"{levels[own[unclear.number]]!r} or, counted from 0, {levels[counted[unclear.number]]!r}"
            advice = "Add --first-level 0 or 1, or write the levels' own text."
            raise self._fault(unclear.row, name, unclear.value, f"could mean either {either}. {advice}")
        if 0 not in numbers and not is_own:
            self._source.notes.append(f"No label of {name!r} is 0. If 1 is its lowest level, add --first-level 1.")
        return counted

    def _fault(self, row: Row, name: str, value: Any, cause: str) -> InputError:
        return self._source.file.fault(row, f"the label {value!r} of {name!r} {cause}")


def _goes_by_name(question: Question, names: Sequence[str]) -> bool:
    if any(_option_meant(question, name) is not None for name in names):
        return True
    if isinstance(question, Score):
        return all(_NUMBER.fullmatch(name.strip()) for name in names)  # such as stars, of which some may be missing
    # If the options count from 1, class numbers would be off by one. Going by name reports that as an error.
    return isinstance(question, Choice) and any(str(number) not in question.criteria for number in range(len(names)))


def _own_numbers(levels: Sequence[str]) -> dict[float, int]:
    found = [(float(match[0]), index) for index, text in enumerate(levels) if (match := _NUMBER.search(text))]
    uses = Counter(number for number, _ in found)
    return {number: index for number, index in found if uses[number] == 1}


def _option_meant(question: Question, value: Any) -> str | None:
    if isinstance(value, _Level):
        return str(value.index)
    text = str(value).strip()
    if isinstance(question, Noul):
        return _TRUTH.get(text.casefold().removesuffix(".0"))
    if isinstance(question, Score):
        levels = list(map(show, question.criteria))
        level = find_key(levels, text)
        return None if level is None else str(levels.index(level))
    return find_key(question.criteria, str(value)) or find_key(question.criteria, text.removesuffix(".0"))
