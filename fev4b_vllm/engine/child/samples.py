"""Prompts for the checks and the warm-up."""

import itertools
from dataclasses import replace

from fev4b_vllm.api.schema import MAX_OPTIONS, Choice, Noul, Question, Score
from fev4b_vllm.engine.interface import Prompt
from fev4b_vllm.prompt.text import Prompter

# The subject leaves open what the neighbour states, so a leak between them has something to change.
_SUBJECT = "I wrote to you last week. "
_NEIGHBOUR = "Emergency! I was charged twice. Refund me right now, I am furious! "
_QUESTIONS: list[Question] = [
    Noul(type="noul", instructions="Is it about money?"),
    Choice(type="choice", instructions="Mood?", criteria={"calm": None, "angry": None, "glad": None}),
    Score(type="score", instructions="Urgency?", criteria=["low", "medium", "high"]),
]


class Samples:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter

    def subject(self, max_tokens: int = 0) -> Prompt:
        return self._fill(_SUBJECT, max_tokens)

    def neighbour(self, max_tokens: int = 0) -> Prompt:
        return self._fill(_NEIGHBOUR, max_tokens)

    def with_other_ending(self, prompt: Prompt) -> Prompt:
        """As long as `prompt`, and equal to it up to its first read position only."""
        kept = prompt.token_ids[: prompt.positions[0] + 1]
        ending = itertools.cycle(reversed(self.neighbour().token_ids))
        return replace(prompt, token_ids=kept + list(itertools.islice(ending, len(prompt.token_ids) - len(kept))))

    def _fill(self, sentence: str, max_tokens: int) -> Prompt:
        """The sentence once, or as often as fits."""
        twice, thrice = (len(self._prompter.compile(sentence * n, _QUESTIONS).token_ids) for n in (2, 3))
        repeats = max(1, 2 + (max_tokens - twice) // (thrice - twice))
        return self._prompter.compile(sentence * repeats, _QUESTIONS)


def with_whole_readout(prompt: Prompt) -> Prompt:
    """For a decision model. All its rows show more than a question's few options do."""
    return replace(prompt, rows=[list(range(MAX_OPTIONS))] * len(prompt.rows))
