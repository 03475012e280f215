"""A chat model's lean: how much it favours an answer before it has read anything. Nouls and choices lose it."""

import asyncio
import hashlib
import statistics
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_core import to_json

from fev4b_vllm.api.schema import Choice, DecisionRequest, Noul, Question
from fev4b_vllm.engine.interface import Logits
from fev4b_vllm.settings import ModelSettings

# With the empty state alone, 11 of 60 trial nouls still gave nearly every message one answer. With these, 2 did.
BLANK_STATES = ("", "...", "Can you help me with something?")
_KEPT = 4096  # sets of questions

NamedLogits = dict[str, list[float]]  # by question


class PriorBiases:
    """The mean logits for the blank states, by set of questions: in joint mode, each changes the next one's lean."""

    def __init__(self, settings: ModelSettings) -> None:
        self._corrects_choices = not settings.keep_choice_lean
        self._separate = settings.question_mode == "separate"
        self._known: OrderedDict[bytes, Logits] = OrderedDict()
        self._being_learnt: dict[bytes, asyncio.Event] = {}

    def corrects(self, question: Question) -> bool:
        """Never a score: in trials, that made it worse."""
        if isinstance(question, Choice):
            return self._corrects_choices and len(question.criteria) > 1
        return isinstance(question, Noul)

    def blank_requests(self, request: DecisionRequest) -> list[DecisionRequest]:
        """One for each sequence, so that the limit on a request's total doesn't apply to them."""
        groups = [request.questions]
        if self._separate:
            groups = [{name: question} for name, question in request.questions.items() if self.corrects(question)]
        return [
            request.model_copy(update={"state": state, "questions": questions})
            for state in BLANK_STATES
            for questions in groups
        ]

    @asynccontextmanager
    async def recall(self, request: DecisionRequest) -> AsyncIterator[Logits | None]:
        """With None, the caller is to `learn` it. Others with the same questions wait for that, but only once."""
        key = _key(request)
        if key in self._being_learnt:
            await self._being_learnt[key].wait()
        if key in self._known:
            self._known.move_to_end(key)
            yield self._known[key]
            return
        attempt = self._being_learnt.setdefault(key, asyncio.Event())
        try:
            yield None
        finally:
            attempt.set()
            if self._being_learnt.get(key) is attempt:
                del self._being_learnt[key]

    def learn(self, request: DecisionRequest, blanks: list[NamedLogits]) -> Logits:
        """From those `blank_requests` that fit. If several learn it at once, the earliest result serves all."""
        mean = []
        for name, question in request.questions.items():
            by_state = [blank[name] for blank in blanks if name in blank and self.corrects(question)]
            mean.append(list(map(statistics.fmean, zip(*by_state, strict=True))))
        lean = self._known.setdefault(_key(request), mean)
        if len(self._known) > _KEPT:
            self._known.popitem(last=False)
        return lean


def without_bias(logits: Logits, lean: Logits) -> Logits:
    """A question that isn't corrected has an empty lean."""
    return [
        [logit - blank for logit, blank in zip(options, blanks, strict=True)] if blanks else options
        for options, blanks in zip(logits, lean, strict=True)
    ]


def _key(request: DecisionRequest) -> bytes:
    return hashlib.sha256(to_json([vars(question) for question in request.questions.values()])).digest()
