"""vLLM's async engine behind the `Engine` protocol."""

import asyncio
import itertools
import logging
from collections.abc import Sequence

from vllm import PoolingParams
from vllm.inputs.engine import tokens_input
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from fev4b_vllm.engine.arguments import GRAPH_SIZES, engine_arguments
from fev4b_vllm.engine.pooler import TASK
from fev4b_vllm.engine.probes import Probes
from fev4b_vllm.engine.protocol import EngineInfo, Logits, Prompt
from fev4b_vllm.engine.selfcheck import self_check
from fev4b_vllm.engine.warmup import warm_up
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.description import Model
from fev4b_vllm.prompt import prompter_for
from fev4b_vllm.settings import EngineSettings

logger = logging.getLogger(__name__)

_CPU_LONG_TOKENS = 512  # a full-length prompt takes minutes on a CPU


class VllmEngine:
    def __init__(self, model: Model, settings: EngineSettings) -> None:
        if current_platform.is_unspecified():
            raise StartupError("vLLM's CUDA build finds no GPU. Check nvidia-smi, or install the `cpu` extra instead.")
        self._model = model
        self._cuda = not current_platform.is_cpu()
        self._arguments = engine_arguments(model, settings, self._cuda)
        self._request_ids = itertools.count()
        logger.info("Starting vLLM%s", "" if self._arguments.enforce_eager else "; a first start compiles for minutes")
        self._llm = AsyncLLM.from_engine_args(self._arguments)

    async def start(self) -> EngineInfo:
        arguments = self._arguments
        max_len, step_tokens = arguments.max_model_len, arguments.max_num_batched_tokens
        replicas = arguments.data_parallel_size
        probes = Probes(prompter_for(self._model))
        # On CUDA, the long probe runs outside the graphs and the short one inside them.
        long = min(GRAPH_SIZES[-1] + 1 if self._cuda else _CPU_LONG_TOKENS, max_len, step_tokens // 2)
        logger.info("Running the self-check and the warm-up")
        speeds = []
        for replica in range(replicas):
            await self_check(self, probes, self._model, long, replica)
            speeds.append(await warm_up(self, probes, max_len if self._cuda else long, replica))
        devices = f"{replicas * arguments.tensor_parallel_size} x {current_platform.get_device_name()}"
        execution = "eager" if arguments.enforce_eager else "compiled"
        device = f"{devices}, {arguments.quantization or arguments.dtype}, {execution}"
        return EngineInfo(device, sum(speeds), step_tokens, replicas)

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        if len(prompts) == 1:
            return [await self._score(prompts[0], replica)]
        return await asyncio.gather(*(self._score(prompt, replica) for prompt in prompts))

    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
        # An idle engine would start on the first prompt before the second arrives.
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        scoring = asyncio.ensure_future(self.score(prompts, replica))
        await asyncio.sleep(0.05)
        await self._llm.resume_generation()
        return await scoring

    async def scale_adapter(self, factor: float) -> None:
        await self._llm.collective_rpc("scale_adapter", args=(factor,))

    async def wait_dead(self) -> None:
        while not self._llm.errored:
            await asyncio.sleep(0.2)

    async def close(self) -> None:
        self._llm.shutdown(timeout=2)  # past that, its processes are only unloading torch

    async def _score(self, prompt: Prompt, replica: int | None) -> Logits:
        request_id = str(next(self._request_ids))
        params = PoolingParams(task=TASK, extra_kwargs={"positions": prompt.positions, "rows": prompt.rows})
        try:
            outputs = await self._llm.add_request(
                request_id, tokens_input(prompt.token_ids), params, data_parallel_rank=replica
            )
            flat = (await outputs.get()).outputs.data
        except asyncio.CancelledError:
            await self._llm.abort(request_id)
            raise
        return [logits.tolist() for logits in flat.split([len(rows) for rows in prompt.rows])]
