"""Latency for one client, and throughput under load, from a parsed request to its answers."""

import contextlib
import itertools
import logging
import statistics
from collections.abc import Sequence
from typing import Any

from fev4b_vllm.api.schema import DecisionRequest, validate_request
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.tools.settings import CheckSettings
from fev4b_vllm.tools.timing import closed_loop

logger = logging.getLogger(__name__)

_LENGTHS = (128, 512, 2048)  # and the longest that the engine takes
_CLIENTS = 32
_PATIENCE_SECONDS = 30  # the limit for one round of requests, at the warm-up's speed. A CPU could take hours.
_ENOUGH_FOR_P99 = 100  # requests

_WORDS = "My parcel was due on Monday and the card was charged twice so please tell me what happens next".split()  # noqa: SIM905
_QUESTIONS = {"team": {"type": "choice", "criteria": {"billing": None, "delivery": None}}}


class Stopwatch:
    """`rows` and `notes` are filled as it runs, so they keep what was measured if the engine then fails."""

    def __init__(self, decider: Decider, settings: CheckSettings) -> None:
        self._decider, self._settings = decider, settings
        self._info, _ = decider.require_ready()
        self._most_tokens = self._info.tokens_per_second * _PATIENCE_SECONDS
        self.rows: list[dict[str, Any]] = []
        self.notes: list[str] = []

    async def time_lengths(self) -> None:
        longest = self._info.max_prompt_tokens
        shortest, *others = sorted({min(tokens, longest) for tokens in (*_LENGTHS, longest)})
        if too_slow := [tokens for tokens in others if tokens > self._most_tokens]:
            self.notes.append(f"Prompts of {too_slow[0]} tokens or more would take too long to time, and are left out.")
        for tokens in [shortest, *(each for each in others if each not in too_slow)]:
            await self.time_requests([await self._request_of(tokens)])

    async def time_requests(self, requests: Sequence[DecisionRequest]) -> None:
        # Time only requests within the limits: a refusal is quick, and would flatter the figures.
        sized = [(request, tokens) for request in requests if (tokens := await self._tokens_if_taken(request))]
        if refused := len(requests) - len(sized):
            self.notes.append(f"{refused} of {len(requests)} requests are over the server's limits, and are left out.")
        if sized:
            usual_tokens = statistics.fmean(tokens for _, tokens in sized)
            fitting = int(self._most_tokens / usual_tokens)
            crowd = self._settings.concurrency or min(max(fitting, 2), _CLIENTS * self._info.replicas)
            for clients in sorted({1, crowd}):
                logger.info("Timing requests of about %d tokens, %d at a time", usual_tokens, clients)
                self.rows.append(await self._time(sized, clients))

    async def _time(self, sized: Sequence[tuple[DecisionRequest, int]], clients: int) -> dict[str, Any]:
        in_turn, sent_tokens = itertools.cycle(sized), []

        async def call() -> None:
            request, tokens = next(in_turn)
            sent_tokens.append(tokens)
            await self._decider.decide(request)

        run = await closed_loop(call, clients, self._settings.seconds)
        return {
            "tokens": round(statistics.fmean(sent_tokens)),
            "clients": clients,
            "requests": len(run.latencies),
            "p50_ms": run.p50_ms,
            "p99_ms": run.p99_ms if len(run.latencies) >= _ENOUGH_FOR_P99 else None,
            "requests_per_second": run.rate,
            "tokens_per_second": sum(sent_tokens) / run.seconds,
        }

    async def _request_of(self, tokens: int) -> DecisionRequest:
        """The longest request of at most `tokens` tokens, or the shortest possible one if none fits."""

        def request(words: int) -> DecisionRequest:
            state = " ".join(itertools.islice(itertools.cycle(_WORDS), words))
            return validate_request({"state": state, "questions": _QUESTIONS})

        low, high = 1, tokens
        while low < high:
            middle = (low + high + 1) // 2
            fits = (await self._decider.tokenize(request(middle)))["input_tokens"] <= tokens
            low, high = (middle, high) if fits else (low, middle - 1)
        return request(low)

    async def _tokens_if_taken(self, request: DecisionRequest) -> int | None:
        with contextlib.suppress(InvalidRequest):
            counted = await self._decider.tokenize(request)
            if counted["input_tokens"] <= counted["limit"]:
                return counted["input_tokens"]
        return None
