"""Prompts for the checks and the warm-up."""

# Some are in Russian, which Fev is trained on.
# ruff: noqa: RUF001

import itertools
from dataclasses import replace
from typing import Any

from fev4b_vllm.api.schema import MAX_OPTIONS, Choice, Noul, Question, Score
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.text import PromptBuilder

# The subject is vague and the neighbour is emphatic, so a leak from the neighbour would change the subject's answers.
_SUBJECT = "I wrote to you last week. "
_NEIGHBOUR = "Emergency! I was charged twice. Refund me right now, I am furious! "
_QUESTIONS: list[Question] = [
    Noul(type="noul", instructions="Is it about money?"),
    Choice(type="choice", instructions="Mood?", criteria={"calm": None, "angry": None, "glad": None}),
    Score(type="score", instructions="Urgency?", criteria=["low", "medium", "high"]),
]

# INT8 is calibrated on the calibration states. Its drift is measured on the probe states, which it hasn't seen.
_CALIBRATION_STATES: list[Any] = [
    "Hello, parcel 48213 was due on 3 May and still hasn't come. Could you ask the courier? Otherwise cancel it!",
    "Здравствуйте! Третий день не могу войти в личный кабинет: код из СМС не приходит. Помогите, пожалуйста.",
    {"service": "checkout", "errors": [17, 240], "log": "TimeoutError: pool exhausted after 30s (db.py:88)"},
]
_CALIBRATION_QUESTIONS: list[Question] = [
    Choice(type="choice", instructions="Which team takes it?", criteria={"shipping": "late parcels", "other": None}),
    Noul(type="noul", instructions="Нужна ли помощь оператора?"),
    Score(type="score", instructions="How severe is the incident?", criteria=["minor", "degraded", "an outage"]),
]
_PROBE_STATES: list[Any] = [
    "The invoice looks a bit higher than last month's, though I may be misreading it.",
    "Спасибо, вроде заработало. Но списание за март я так и не понял.",
    {"plan": "team", "seats": 12, "note": "might renew, waiting for a quote"},
    "well that's just great, another update and my export button is gone",
]


class Samples:
    def __init__(self, builder: PromptBuilder) -> None:
        self._builder = builder

    def subject(self, max_tokens: int = 0) -> Prompt:
        return self._fill(_SUBJECT, max_tokens)

    def neighbour(self, max_tokens: int = 0) -> Prompt:
        return self._fill(_NEIGHBOUR, max_tokens)

    def brief(self) -> Prompt:
        """For a check that callers have to wait for."""
        return self._builder.build(_SUBJECT, _QUESTIONS[1:2])

    def calibration(self) -> list[Prompt]:
        pairs = zip(_CALIBRATION_STATES, _CALIBRATION_QUESTIONS, strict=True)
        return [self._builder.build(state, [question]) for state, question in pairs]

    def probes(self) -> list[Prompt]:
        """Their answers are meant to be uncertain, since rounding can't move a certain one."""
        groups = [_QUESTIONS] if "joint" in self._builder.format.question_modes else [[each] for each in _QUESTIONS]
        return [self._builder.build(state, group) for state in _PROBE_STATES for group in groups]

    def with_other_ending(self, prompt: Prompt) -> Prompt:
        """As long as `prompt`, and equal to it up to its first read position only."""
        kept = prompt.token_ids[: prompt.positions[0] + 1]
        ending = itertools.cycle(reversed(self.neighbour().token_ids))
        return replace(prompt, token_ids=kept + list(itertools.islice(ending, len(prompt.token_ids) - len(kept))))

    def _fill(self, sentence: str, max_tokens: int) -> Prompt:
        """The sentence once, or as often as fits.

        It has three questions in any format, because the attention check needs tokens after a read position.
        """
        twice, thrice = (len(self._builder.build(sentence * n, _QUESTIONS).token_ids) for n in (2, 3))
        repeats = max(1, 2 + (max_tokens - twice) // (thrice - twice))
        return self._builder.build(sentence * repeats, _QUESTIONS)


def with_whole_readout(prompt: Prompt) -> Prompt:
    """For a decision model. Comparing all readout rows is more sensitive than comparing a few options."""
    return replace(prompt, rows=[list(range(MAX_OPTIONS))] * len(prompt.rows))
