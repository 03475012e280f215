"""vLLM's async engine behind the `Scorer` interface."""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any

from vllm import PoolingParams
from vllm.inputs.engine import tokens_input
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.engine.child import hardware
from fev4b_vllm.engine.child.arguments import engine_arguments
from fev4b_vllm.engine.child.kinds import kind_of
from fev4b_vllm.engine.child.memory import fit_lengths
from fev4b_vllm.engine.child.proof import Proof
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.engine.child.selfcheck import self_check
from fev4b_vllm.engine.child.warmup import run_largest_step, tokens_per_second, warm_up
from fev4b_vllm.engine.interface import EngineInfo, Logits, Parity, Prompt
from fev4b_vllm.errors import FastPathFailed, StartupError
from fev4b_vllm.model import files
from fev4b_vllm.model.description import Model
from fev4b_vllm.prompt import prompter_for
from fev4b_vllm.settings import EngineSettings
from fev4b_vllm.vllm_plugin.pooler import TASK

logger = logging.getLogger(__name__)

_CPU_LONG_TOKENS = 256  # a slow CPU runs about 12 of Fev's tokens a second
_GPU_LONG_TOKENS = BUCKETS[-1] + 256  # so that the self-check also runs outside the graphs
_NEIGHBOURS_TOKENS = 512  # room in a step for the self-check's two short neighbours


class VllmEngine:
    def __init__(self, model: Model, settings: EngineSettings) -> None:
        if current_platform.is_cpu():
            self._device = hardware.find_cpu(settings)
            hardware.share_the_cpu(settings)
        else:
            self._device = hardware.find_gpu(settings)
        self._model, self._settings = model, settings
        self._kind = kind_of(model, settings, self._device)
        self._lengths = fit_lengths(self._kind.tensor_bytes, self._device, self._kind.max_positions, settings)
        self.tries_fast_path = self._kind.fast_core
        if self.tries_fast_path:
            # vLLM then captures a whole forward pass as one graph, and leaves compiling to us.
            os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
        self._config = engine_arguments(model, self._kind, self._lengths, settings, self._device).create_engine_config()
        self._samples = Samples(prompter_for(model))
        self._request_ids = itertools.count()

    async def start(self) -> EngineInfo:
        try:
            return await self._start()
        except Exception as error:
            if not self.tries_fast_path:
                raise
            finding = str(error) if isinstance(error, StartupError) else f"it crashed: {error!r}."
            raise FastPathFailed(finding) from None

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        if len(prompts) == 1:
            return [await self._score(prompts[0], replica)]
        return await asyncio.gather(*(self._score(prompt, replica) for prompt in prompts))

    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
        # An idle engine would start on the first prompt before the second arrives.
        await self._unless_dead(self._llm.pause_generation(mode="keep", clear_cache=False))
        pending = [await self._submit(str(next(self._request_ids)), prompt, replica) for prompt in prompts]
        await self._unless_dead(self._llm.resume_generation())
        return [await _logits(outputs, prompt) for outputs, prompt in zip(pending, prompts, strict=True)]

    async def score_directly(self, prompt: Prompt, fast: bool) -> Logits:
        token_ids = tagged(prompt.token_ids, prompt.adapter)
        first_rank: Logits = (await self._ask_workers("score_directly", token_ids, prompt.positions, fast))[0]
        return first_rank

    async def scale_adapters(self, adapters: list[int], factor: float) -> None:
        await self._ask_workers("scale_adapters", adapters, factor)

    async def peak_gpu_bytes(self) -> int | None:
        return max(await self._ask_workers("peak_gpu_bytes")) if self._device.is_gpu else None

    async def wait_dead(self) -> None:
        while not self._llm.errored:
            await asyncio.sleep(0.2)

    async def close(self) -> None:
        self._llm.shutdown(timeout=2)  # past that, its processes are only unloading torch

    async def _start(self) -> EngineInfo:
        kind, lengths, replicas = self._kind, self._lengths, self._settings.data_parallel_size
        logger.info("Starting vLLM%s", "" if kind.eager else "; a first start compiles for minutes")
        self._llm = AsyncLLM.from_vllm_config(self._config, disable_log_stats=True)
        if unloaded := min(itertools.chain(*await self._ask_workers("unloaded_parameters")), default=None):
            raise files.damaged(self._model.weights_dir, f"lacks a tensor for {unloaded}")
        parity = await self._compare_cores() if kind.fast_core else None
        speed = sum([await self._check_and_time(replica) for replica in range(replicas)])
        devices = f"{self._settings.workers} x {self._device.name}"
        summary = f"{devices}, {self._settings.quantization or kind.dtype}, {kind.execution}"
        numerics = "+".join(filter(None, [kind.dtype, self._settings.quantization]))
        return EngineInfo(summary, speed, lengths.prompt, replicas, kind.marks_per_step, numerics, parity=parity)

    async def _compare_cores(self) -> Parity:
        logger.info("Checking the fast core against the plain one")
        samples, lengths = self._samples, self._lengths
        subject, other = (with_whole_readout(make(lengths.prompt)) for make in (samples.subject, samples.neighbour))
        subject = replace(subject, adapter=len(self._model.overlays))  # so that its steps mix two adapters
        buckets = self._config.compilation_config.cudagraph_capture_sizes
        replicas = range(self._settings.data_parallel_size)
        found = [await Proof(self, subject, other, buckets, lengths.step, replica).run() for replica in replicas]
        difference, noise = max(each.difference for each in found), max(each.noise for each in found)
        logger.info("The cores agree: logits differ by at most %.1f%% of their spread", 100 * difference)
        if noise:
            logger.warning(
                "Two identical runs of the fast core gave logits that differ by %.2g%% of their spread. They should be "
                "equal, so a kernel may have a race on this card. Please report this; --enforce-eager avoids them.",
                100 * noise,
            )
        return replace(found[0], difference=difference, noise=noise)

    async def _check_and_time(self, replica: int) -> float:
        samples, lengths, on_gpu = self._samples, self._lengths, self._device.is_gpu
        logger.info("Running the self-check")
        long = min(_GPU_LONG_TOKENS if on_gpu else _CPU_LONG_TOKENS, lengths.prompt, lengths.step - _NEIGHBOURS_TOKENS)
        await self_check(self, samples, self._model, long, replica)
        logger.info("Warming up, and measuring the speed")
        if on_gpu:
            await warm_up(self, samples, lengths.prompt, replica)
            if lengths.step > lengths.prompt:
                await run_largest_step(self, samples, lengths, replica)
        return await tokens_per_second(self, samples, lengths.prompt if on_gpu else long, replica)

    async def _ask_workers(self, method: str, *arguments: object) -> Any:
        return await self._unless_dead(self._llm.collective_rpc(method, args=arguments))

    async def _unless_dead(self, call: Awaitable[Any]) -> Any:
        """When its engine dies, vLLM fails the waiting prompts, but leaves other calls waiting for ever."""
        reply, death = asyncio.ensure_future(call), asyncio.create_task(self.wait_dead())
        await asyncio.wait([reply, death], return_when=asyncio.FIRST_COMPLETED)
        death.cancel()
        if not reply.done():
            raise RuntimeError("The engine's process died")
        return reply.result()

    async def _submit(self, request_id: str, prompt: Prompt, replica: int | None) -> Any:
        params = PoolingParams(task=TASK, extra_kwargs={"positions": prompt.positions, "rows": prompt.rows})
        # vLLM holds ids against the vocabulary only if it has a tokenizer, and it has none here.
        token_ids = tagged(prompt.token_ids, prompt.adapter)
        return await self._llm.add_request(request_id, tokens_input(token_ids), params, data_parallel_rank=replica)

    async def _score(self, prompt: Prompt, replica: int | None) -> Logits:
        request_id = str(next(self._request_ids))
        try:
            return await _logits(await self._submit(request_id, prompt, replica), prompt)
        except asyncio.CancelledError:
            await self._llm.abort(request_id)
            raise


async def _logits(outputs: Any, prompt: Prompt) -> Logits:
    flat = (await outputs.get()).outputs.data
    return [logits.tolist() for logits in flat.split([len(rows) for rows in prompt.rows])]
