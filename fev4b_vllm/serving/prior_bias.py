"""Contextual calibration (Zhao et al. 2021): removes what a chat model favours before it has read any state."""

import asyncio
import hashlib
import statistics
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from pydantic_core import to_json

from fev4b_vllm.api.schema import Choice, DecisionRequest, Noul, Question
from fev4b_vllm.engine.interface import Logits
from fev4b_vllm.model.spec import ChatModel, Model
from fev4b_vllm.serving.caller import Caller, Flow
from fev4b_vllm.settings import ModelSettings

# With the empty state alone, 11 of 60 trial nouls still gave nearly every message one answer. With these, 2 did.
BLANK_STATES = ("", "...", "Can you help me with something?")
_KEPT = 4096  # sets of questions

NamedLogits = dict[str, list[float]]  # by question
Correct = Callable[[Logits, list[NamedLogits]], Logits]  # takes the logits of a request, and those of its blanks


class PriorBiases:
    """The mean logits for the blank states, by set of questions: in joint mode, each changes the next one's bias."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self.enabled = isinstance(model, ChatModel) and not settings.keep_lean  # decision models come calibrated
        self._corrects_choices = not settings.keep_choice_lean
        self._separate = model.prompt_format.question_mode(settings) == "separate"
        self._known: OrderedDict[bytes, Logits] = OrderedDict()
        self._being_learnt: dict[tuple[bytes, Flow], asyncio.Event] = {}

    @asynccontextmanager
    async def correction(
        self, request: DecisionRequest, caller: Caller
    ) -> AsyncIterator[tuple[list[DecisionRequest], Correct]]:
        """Gives the blank requests to score along with this one, if its bias isn't known yet, and the correction.

        While one request measures a bias, others of its flow with the same questions wait for it, but only once.
        Other flows measure it themselves, because that request's turn may come long after theirs.
        """
        if not (self.enabled and any(map(self._corrects, request.questions.values()))):
            yield [], lambda logits, _: logits
            return
        key = hashlib.sha256(to_json([vars(question) for question in request.questions.values()])).digest()
        if earlier := self._being_learnt.get((key, caller.flow)):
            try:
                await asyncio.wait_for(earlier.wait(), caller.seconds_left())
            except TimeoutError:
                raise caller.too_late() from None
        if known := self._known.get(key):
            self._known.move_to_end(key)
            yield [], lambda logits, _: _subtract(logits, known)
            return
        attempt = self._being_learnt.setdefault((key, caller.flow), asyncio.Event())
        try:
            blanks = self._blank_requests(request)
            yield blanks, lambda logits, of_blanks: _subtract(logits, self._learn(key, request, of_blanks))
        finally:
            attempt.set()
            if self._being_learnt.get((key, caller.flow)) is attempt:
                del self._being_learnt[key, caller.flow]

    def _corrects(self, question: Question) -> bool:
        """Never a score: in trials, that made it worse."""
        if isinstance(question, Choice):
            return self._corrects_choices and len(question.criteria) > 1
        return isinstance(question, Noul)

    def _blank_requests(self, request: DecisionRequest) -> list[DecisionRequest]:
        """One for each sequence, so that the limit on a request's total doesn't apply to them."""
        groups = [request.questions]
        if self._separate:
            groups = [{name: question} for name, question in request.questions.items() if self._corrects(question)]
        return [
            request.model_copy(update={"state": state, "questions": questions})
            for state in BLANK_STATES
            for questions in groups
        ]

    def _learn(self, key: bytes, request: DecisionRequest, blanks: list[NamedLogits]) -> Logits:
        """If several requests measure a bias at once, the earliest result serves them all."""
        mean = []
        for name, question in request.questions.items():
            by_state = [blank[name] for blank in blanks if name in blank and self._corrects(question)]
            mean.append(list(map(statistics.fmean, zip(*by_state, strict=True))))
        bias = self._known.setdefault(key, mean)
        if len(self._known) > _KEPT:
            self._known.popitem(last=False)
        return bias


def _subtract(logits: Logits, bias: Logits) -> Logits:
    """A question that isn't corrected has an empty bias."""
    return [
        [logit - blank for logit, blank in zip(options, blanks, strict=True)] if blanks else options
        for options, blanks in zip(logits, bias, strict=True)
    ]
