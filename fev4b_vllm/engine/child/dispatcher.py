"""Hands prompts to vLLM's scheduler, and each one's logits back to its caller.

It stands in for `AsyncLLM`, whose rendering, copying and streaming of requests we have no use for.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Sequence
from typing import Any

from torch import Tensor
from vllm import PoolingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import EngineCoreClient

from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.engine.interface import Logits
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.vllm_plugin.pooler import TASK

logger = logging.getLogger(__name__)

_DIED = "vLLM's engine died"


class Dispatcher:
    def __init__(self, client: EngineCoreClient, max_prompt_tokens: int, takes_tags: bool) -> None:
        self._client = client
        self._max_prompt_tokens = max_prompt_tokens
        self._takes_tags = takes_tags  # False for a chat model: vLLM's own layers can't take tagged ids
        self._request_ids = map(str, itertools.count())
        self._unanswered: dict[str, asyncio.Future[Tensor | None]] = {}
        self._receiver = asyncio.create_task(self._receive())

    async def score(self, prompts: Sequence[Prompt], replica: int | None, in_one_step: bool = False) -> list[Logits]:
        if self._receiver.done():
            raise RuntimeError(_DIED)
        requests = [self._request(prompt, replica) for prompt in prompts]
        outputs = {request.request_id: asyncio.get_running_loop().create_future() for request in requests}
        self._unanswered |= outputs
        try:
            if in_one_step:  # an idle engine would start on the first prompt before the second arrives
                await self._unless_dead(self._client.pause_scheduler_async(mode="keep", clear_cache=False))
            for request in requests:
                await self._client.add_request_async(request)
            if in_one_step:
                await self._unless_dead(self._client.resume_scheduler_async())
            return [_logits(await output, prompt) for output, prompt in zip(outputs.values(), prompts, strict=True)]
        finally:
            if abandoned := [request_id for request_id in outputs if self._unanswered.pop(request_id, None)]:
                await self._client.abort_requests_async(abandoned)

    async def ask_workers(self, method: str, *arguments: object) -> Any:
        return await self._unless_dead(self._client.collective_rpc_async(method, args=arguments))

    async def wait_dead(self) -> None:
        await asyncio.wait([self._receiver])

    def close(self) -> None:
        self._receiver.cancel()
        self._client.shutdown(timeout=2)  # past that, its processes are only unloading torch

    def _request(self, prompt: Prompt, replica: int | None) -> EngineCoreRequest:
        if not 0 < len(prompt.token_ids) <= self._max_prompt_tokens:  # the scheduler would hold it for ever
            raise ValueError(f"A prompt has {len(prompt.token_ids)} tokens, and the limit is {self._max_prompt_tokens}")
        return EngineCoreRequest(
            request_id=next(self._request_ids),
            prompt_token_ids=tagged_ids(prompt) if self._takes_tags else prompt.token_ids,
            pooling_params=PoolingParams(task=TASK, extra_kwargs={"positions": prompt.positions, "rows": prompt.rows}),
            data_parallel_rank=replica,
            arrival_time=time.time(),
            mm_features=None,
            sampling_params=None,
            lora_request=None,
            cache_salt=None,
        )

    async def _receive(self) -> None:
        """Ends when the engine dies."""
        try:
            while True:
                for output in (await self._client.get_output_async()).outputs:
                    self._answer(output.request_id, output.pooling_output)
        except Exception:
            logger.exception(_DIED)  # vLLM sees only token ids, so its message can't quote a caller
        finally:
            for request_id in list(self._unanswered):
                self._answer(request_id, None)

    def _answer(self, request_id: str, output: Tensor | None) -> None:
        if (waiting := self._unanswered.pop(request_id, None)) and not waiting.cancelled():
            waiting.set_result(output)

    async def _unless_dead(self, call: Awaitable[Any]) -> Any:
        """When its engine dies, vLLM leaves such a call waiting for ever."""
        reply = asyncio.ensure_future(call)
        await asyncio.wait([reply, self._receiver], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise RuntimeError(_DIED)
        return reply.result()


def tagged_ids(prompt: Prompt) -> list[int]:
    """The ids as our backbone takes them."""
    return tagged(prompt.token_ids, prompt.adapter, prompt.positions)


def _logits(output: Tensor | None, prompt: Prompt) -> Logits:
    if output is None:
        raise RuntimeError("vLLM dropped a prompt, or its engine died")
    flat = output.tolist()
    bounds = list(itertools.accumulate(map(len, prompt.rows), initial=0))
    if len(flat) != bounds[-1]:
        raise RuntimeError("vLLM returned the wrong number of logits")
    return [flat[start:end] for start, end in itertools.pairwise(bounds)]
