"""vLLM's scheduler and a single worker in this process, behind the calls of vLLM's `AsyncMPClient`.

That saves a process, with its start and its memory, and spares each request two sockets and six threads.
"""

import asyncio
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.executor import Executor

from fev4b_vllm.settings import EngineSettings

# A step blocks the event loop. After it, the loop needs three turns to send the replies, read the socket, and add or
# abort the prompts that it finds there. The fourth turn is a margin.
_TURNS_BETWEEN_STEPS = 4

# Less than a GPU takes for a token, and about what the host takes to answer a caller and read its next request.
_GATHERING_SECONDS_PER_TOKEN = 4e-6


def runs_locally(settings: EngineSettings) -> bool:
    return settings.workers == 1 and settings.distributed_executor_backend is None


class LocalClient(InprocClient):  # type: ignore[misc]
    """The engine runs steps only while `get_output_async` is awaited."""

    def __init__(self, config: VllmConfig) -> None:
        torch.set_num_threads(min(torch.get_num_threads(), available_cpu_count()))  # torch ignores a container's quota
        super().__init__(config, Executor.get_class(config), log_stats=False)
        self._added = asyncio.Event()

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        self.add_request(request)
        self._added.set()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self.abort_requests(request_ids)

    async def get_output_async(self) -> EngineCoreOutputs:
        await self._let_callers_in()
        while not self._has_work():
            self._added.clear()
            await self._added.wait()
        return self.get_output()

    async def collective_rpc_async(self, method: str, args: tuple[object, ...]) -> list[Any]:
        replies: list[Any] = self.collective_rpc(method, args=args)
        return replies

    async def pause_scheduler_async(self, mode: str, clear_cache: bool) -> None:
        """Adding a request never yields, so no step can start between two of them."""

    async def resume_scheduler_async(self) -> None:
        pass

    def _has_work(self) -> bool:
        # Not `has_requests`, which asks for an empty step to forget finished prompts. The next real step does that too.
        return bool(self.engine_core.batch_queue or self.engine_core.scheduler.has_unfinished_requests())

    async def _let_callers_in(self) -> None:
        """Waits briefly, since async scheduling closes the next batch as soon as the GPU begins a step.

        Callers that were just answered would miss that batch, and smaller steps cost more than the overlap saves.
        """
        running = sum(step.total_num_scheduled_tokens for _, step, _ in self.engine_core.batch_queue or ())
        if running:
            await asyncio.sleep(running * _GATHERING_SECONDS_PER_TOKEN)
        for _ in range(_TURNS_BETWEEN_STEPS):
            await asyncio.sleep(0)
