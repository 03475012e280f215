"""The one facade: encode, admit, score, correct, answer."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fev4b_vllm.api.answers import answer, softmax
from fev4b_vllm.api.schema import DecisionRequest, DecisionResponse, Tokenized
from fev4b_vllm.engine.client import EngineProcess
from fev4b_vllm.engine.interface import Engine, EngineInfo, Logits
from fev4b_vllm.engine.requirements import check_requirements
from fev4b_vllm.errors import InferenceError, InvalidRequest, Unavailable
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.model.spec import Model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.serving.admission import Admission
from fev4b_vllm.serving.caller import SOLE_CALLER, Caller
from fev4b_vllm.serving.offload import Offloader
from fev4b_vllm.serving.overlay_dir import OverlayDir
from fev4b_vllm.serving.prior_bias import PriorBiases
from fev4b_vllm.serving.prompt_encoder import PromptEncoder
from fev4b_vllm.serving.registry import ModelRegistry, ServedModel
from fev4b_vllm.serving.watchdog import Watchdog
from fev4b_vllm.settings import EngineSettings, ModelSettings, QueueSettings

Status = Literal["starting", "ready", "stalled", "draining", "stopped"]


@dataclass
class Trace:
    """What one request took, as far as it got. Times are in seconds."""

    chosen: ServedModel | None = None
    tokens: int = 0
    tokenize: float | None = None
    queue: float | None = None
    inference: float | None = None


class Decider:
    """A caller with `limits` is refused if it can't be answered soon. One without waits."""

    def __init__(self, model: Model, settings: ModelSettings, engine: Engine, queue: QueueSettings | None) -> None:
        self.model = model
        self._biases = PriorBiases(model, settings)
        self.registry = ModelRegistry(model, settings, removes_bias=self._biases.enabled)
        self.info: EngineInfo | None = None
        self.admission: Admission | None = None
        self._engine = engine
        self.overlay_dir = OverlayDir.of(settings, model, self.registry, engine)
        self._queue = queue
        self._encoder = PromptEncoder(model, settings)
        self.max_questions = settings.max_questions
        self.check_question_count = self._encoder.check_question_count
        self._offloader = Offloader()
        self._phase: Status = "starting"
        self._watchdog: Watchdog | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._closed_on_purpose = False
        self.peak_gpu_bytes = engine.peak_gpu_bytes
        self.unanswered = 0  # accepted requests
        self._idle = asyncio.Event()
        self.failed = asyncio.Event()

    @classmethod
    def load(cls, settings: ModelSettings, engine: EngineSettings, queue: QueueSettings | None = None) -> "Decider":
        """Download and verify the model. This blocks; `start` then brings up vLLM."""
        check_requirements(engine)
        model = load_model(settings, vet=builder_for)
        return cls(model, settings, EngineProcess(model, engine), queue)

    @property
    def status(self) -> Status:
        return "stalled" if self._phase == "ready" and self._watchdog and self._watchdog.stalled else self._phase

    async def start(self) -> EngineInfo:
        try:
            info = await self._engine.start()
            self.registry.set_numerics(info.numerics)
            if self.overlay_dir:
                await self.overlay_dir.poll(at_once=True)
        except BaseException:
            await self.close()
            raise
        self.info = info
        self.admission = Admission(info)
        self._watchdog = Watchdog(self._engine, info, self.admission, (self._queue or QueueSettings()).stall_timeout)
        self._supervisor = asyncio.create_task(self._supervise(self._watchdog))
        self._phase = "ready"
        return info

    def require_ready(self) -> tuple[EngineInfo, Admission]:
        if self.info is None or self.admission is None or self.status != "ready":
            raise Unavailable(f"The model is not ready: {self.status}.")
        return self.info, self.admission

    async def decide(
        self, request: DecisionRequest, caller: Caller = SOLE_CALLER, trace: Trace | None = None
    ) -> DecisionResponse:
        info, admission = self.require_ready()
        trace = trace or Trace()
        chosen = trace.chosen = self._check(request, caller)
        self.unanswered += 1
        try:
            with chosen.in_use(), admission.place(caller):
                accepted = time.perf_counter()
                async with self._biases.correction(request, caller) as (blanks, correct):
                    received = time.perf_counter()
                    size = sum(map(self._encoder.text_size, [request, *blanks]))
                    encode = partial(self._encode, request, blanks, chosen.adapter, info.max_prompt_tokens)
                    own, of_blanks = await self._offloader.run(caller, size, encode)
                    prompts = [*own, *(prompt for _, each in of_blanks for prompt in each)]
                    trace.tokens, trace.tokenize = _tokens(prompts), time.perf_counter() - received

                    in_order = iter(await self._score(prompts, admission, caller, trace, received - accepted))
                    logits = [next(in_order) for _ in request.questions]
                    blank_logits = [{name: next(in_order) for name in blank.questions} for blank, _ in of_blanks]
                    return _respond(request, chosen, correct(logits, blank_logits), own)
        finally:
            self.unanswered -= 1
            if not self.unanswered:
                self._idle.set()

    async def tokenize(self, request: DecisionRequest, caller: Caller = SOLE_CALLER) -> Tokenized:
        info, _ = self.require_ready()
        self._check(request, caller)
        count = partial(self._encoder.tokenize, request, info.max_prompt_tokens)
        return await self._offloader.run(caller, self._encoder.text_size(request), count)

    async def drain(self) -> None:
        """Refuse new requests, and wait for the accepted ones."""
        if self._phase != "stopped":
            self._phase = "draining"
        while self.unanswered:
            self._idle.clear()
            await self._idle.wait()

    async def close(self) -> None:
        """Stop the engine. Requests that are still unanswered get `Unavailable`."""
        if self._phase != "stopped":
            self._closed_on_purpose = True
        self._phase = "stopped"
        if self._supervisor:
            self._supervisor.cancel()
        await self._engine.close()
        await self.drain()
        self._offloader.close()

    def _check(self, request: DecisionRequest, caller: Caller) -> ServedModel:
        """Refuses what it can without tokenizing, and returns the model that the request chooses."""
        chosen = self.registry.find(request.model, caller.models)
        self.check_question_count(len(request.questions))
        return chosen

    def _encode(
        self, request: DecisionRequest, blanks: list[DecisionRequest], adapter: int, limit: int
    ) -> tuple[list[Prompt], list[tuple[DecisionRequest, list[Prompt]]]]:
        """The request's prompts, and each of the `blanks` that fits, with its own prompts."""
        own, of_blanks = self._encoder.encode(request, adapter, limit), []
        for blank in blanks:
            with suppress(InvalidRequest):  # a blank state can be longer than the caller's
                of_blanks.append((blank, self._encoder.encode(blank, adapter, limit)))
        return own, of_blanks

    async def _score(
        self, prompts: list[Prompt], admission: Admission, caller: Caller, trace: Trace, waited_for_bias: float
    ) -> Logits:
        queued = time.perf_counter()
        try:
            async with admission.turn(caller, trace.tokens, len(prompts)) as replica:
                dispatched = time.perf_counter()
                trace.queue = dispatched - queued + waited_for_bias
                scored = await self._engine.score(prompts, replica)
                trace.inference = time.perf_counter() - dispatched
        except InferenceError:
            if self._closed_on_purpose:
                raise Unavailable("The model was closed before this request was answered.") from None
            raise
        return _checked(prompts, scored)

    async def _supervise(self, watchdog: Watchdog) -> None:
        endings = [asyncio.create_task(self._engine.wait_dead()), asyncio.create_task(watchdog.watch())]
        following = [asyncio.create_task(self.overlay_dir.follow())] if self.overlay_dir else []
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in endings + following:
                task.cancel()
        self._phase = "stopped"
        try:
            await self._engine.close()
        finally:
            self.failed.set()


def _respond(request: DecisionRequest, chosen: ServedModel, logits: Logits, prompts: list[Prompt]) -> DecisionResponse:
    return {
        "model": chosen.name,
        "answers": {
            name: answer(question, softmax(options, chosen.temperature))
            for (name, question), options in zip(request.questions.items(), logits, strict=True)
        },
        "usage": {"input_tokens": _tokens(prompts), "output_tokens": 0, "sequences": len(prompts)},
    }


def _tokens(prompts: list[Prompt]) -> int:
    return sum(len(prompt.token_ids) for prompt in prompts)


def _checked(prompts: list[Prompt], scored: list[Logits]) -> Logits:
    if [list(map(len, logits)) for logits in scored] != [list(map(len, prompt.rows)) for prompt in prompts]:
        raise InferenceError("The engine returned the wrong number of logits.")
    questions = [options for logits in scored for options in logits]
    if not all(math.isfinite(logit) for options in questions for logit in options):
        raise InferenceError("The engine returned NaN or infinity.")
    return questions
