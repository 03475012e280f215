"""vLLM behind the `Scorer` interface."""

import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from vllm.logger import configure_logging_if_needed
from vllm.platforms import current_platform
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor

from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.engine.child import hardware
from fev4b_vllm.engine.child.arguments import engine_arguments
from fev4b_vllm.engine.child.dispatcher import Dispatcher, tagged_ids
from fev4b_vllm.engine.child.drift import measure_drift
from fev4b_vllm.engine.child.families import family_of
from fev4b_vllm.engine.child.local_client import LocalClient, runs_locally
from fev4b_vllm.engine.child.memory import fit_lengths
from fev4b_vllm.engine.child.parity import ParityCheck
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.engine.child.selfcheck import fault_of_new_adapter, self_check
from fev4b_vllm.engine.child.warmup import run_largest_step, tokens_per_second, warm_up
from fev4b_vllm.engine.interface import Drift, EngineInfo, Logits, Parity
from fev4b_vllm.errors import FastPathFailed, StartupError, TooLossy
from fev4b_vllm.model import files
from fev4b_vllm.model.spec import DecisionModel, Model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import EngineSettings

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
        self._family = family_of(model, settings, self._device)
        self._lengths = fit_lengths(self._family.tensor_bytes, self._device, self._family.default_length, settings)
        self.tries_fast_path = self._family.fused_backend
        if self.tries_fast_path:
            # vLLM then captures a whole forward pass as one graph, and leaves compiling to us.
            os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
        arguments = engine_arguments(model, self._family, self._lengths, settings, self._device)
        self._config = arguments.create_engine_config()
        self._samples = Samples(builder_for(model))

    async def start(self) -> EngineInfo:
        try:
            return await self._start()
        except Exception as error:
            if not self.tries_fast_path or isinstance(error, TooLossy):
                raise
            if isinstance(error, StartupError):
                raise FastPathFailed(str(error)) from None
            logger.exception("vLLM failed to start")  # safe to log: no caller's text has arrived yet
            raise FastPathFailed(f"it crashed: {error!r}.") from None

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        return await self._vllm.score(prompts, replica)

    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
        return await self._vllm.score(prompts, replica, in_one_step=True)

    async def score_directly(self, prompt: Prompt, fused: bool) -> Logits:
        ids = tagged_ids(prompt)
        replies: list[Logits] = await self._vllm.ask_workers("score_directly", ids, prompt.positions, fused)
        return replies[0]

    async def unquantized_logits(self) -> Logits:
        replies: list[Logits] = await self._vllm.ask_workers("unquantized_logits")
        return replies[0]

    async def scale_adapters(self, adapters: list[int], factor: float) -> None:
        await self._vllm.ask_workers("scale_adapters", adapters, factor)

    async def load_adapter(self, slot: int, weights: bytes) -> str | None:
        await self._vllm.ask_workers("load_adapter", slot, weights)
        fused, replicas = self._family.fused_backend, self._settings.data_parallel_size
        return await fault_of_new_adapter(self, self._samples, self._model, slot, fused, replicas, self._drift)

    async def peak_gpu_bytes(self) -> int | None:
        return max(await self._vllm.ask_workers("peak_gpu_bytes")) if self._device.is_gpu else None

    async def wait_dead(self) -> None:
        await self._vllm.wait_dead()

    async def close(self) -> None:
        self._vllm.close()

    async def _start(self) -> EngineInfo:
        family, lengths, replicas = self._family, self._lengths, self._settings.data_parallel_size
        logger.info("Starting vLLM%s", "" if family.eager else "; a first start compiles for minutes")
        self._vllm = Dispatcher(self._start_vllm(), lengths.prompt, takes_tags=isinstance(self._model, DecisionModel))
        if unloaded := min(itertools.chain(*await self._vllm.ask_workers("unloaded_parameters")), default=None):
            raise files.damaged(self._model.weights_dir, f"lacks a tensor for {unloaded}")
        # The parity limit grows with the reference backend's drift. The fused backend's drift would include its faults.
        drift = await self._measure_drift(fused=False) if self._settings.quantization == "int8" else None
        parity = await self._check_parity(drift or Drift()) if family.fused_backend else None
        if drift and family.fused_backend:
            drift = await self._measure_drift(fused=True)
        self._drift = drift
        speed = sum([await self._check_and_time(replica) for replica in range(replicas)])
        devices = f"{self._settings.workers} x {self._device.name}"
        summary = f"{devices}, {self._settings.quantization or family.dtype}, {family.execution}"
        numerics = "+".join(filter(None, [family.dtype, self._settings.quantization]))
        ticks = family.ticks_per_step
        return EngineInfo(summary, speed, lengths.prompt, replicas, ticks, numerics, parity=parity, drift=drift)

    def _start_vllm(self) -> EngineCoreClient:
        configure_logging_if_needed(self._config.logging_config)
        if runs_locally(self._settings):
            return LocalClient(self._config)
        return EngineCoreClient.make_async_mp_client(self._config, Executor.get_class(self._config), log_stats=False)

    async def _measure_drift(self, fused: bool) -> Drift:
        logger.info("Measuring what INT8 does to the answers")

        async def score(probe: Prompt) -> Logits:
            return (await self.score_in_one_step([probe], 0))[0] if fused else await self.score_directly(probe, fused)

        unquantized = await self.unquantized_logits()
        try:
            drift = await measure_drift(score, self._samples.probes(), unquantized, self._model.variants[0].temperature)
        except TooLossy:
            if fused:
                raise FastPathFailed("INT8 changes the answers too much, but only on the fused backend.") from None
            raise
        logger.info("On the %s backend, INT8 %s", "fused" if fused else "reference", drift)
        return drift

    async def _check_parity(self, drift: Drift) -> Parity:
        logger.info("Checking the fused backend against the reference backend")
        samples, lengths = self._samples, self._lengths
        subject, other = (with_whole_readout(make(lengths.prompt)) for make in (samples.subject, samples.neighbour))
        subject = replace(subject, adapter=self._model.slots - 1)  # so that its steps mix two adapters
        buckets = self._config.compilation_config.cudagraph_capture_sizes
        check = ParityCheck(self, subject, other, buckets, lengths.step, drift=drift.logits)
        found = [await replace(check, replica=replica).run() for replica in range(self._settings.data_parallel_size)]
        difference, noise = max(each.difference for each in found), max(each.noise for each in found)
        logger.info("The backends agree: logits differ by at most %.1f%% of their spread", 100 * difference)
        if noise:
            logger.warning(
                "Two identical runs of the fused backend gave logits that differ by %.2g%% of their spread. "
                "They should be equal, so a kernel may have a race on this card. Please report this. "
                "--enforce-eager avoids these kernels.",
                100 * noise,
            )
        return replace(found[0], difference=difference, noise=noise)

    async def _check_and_time(self, replica: int) -> float:
        samples, lengths, on_gpu = self._samples, self._lengths, self._device.is_gpu
        logger.info("Running the self-check")
        long = min(_GPU_LONG_TOKENS if on_gpu else _CPU_LONG_TOKENS, lengths.prompt, lengths.step - _NEIGHBOURS_TOKENS)
        await self_check(self, samples, self._model, long, replica, self._drift)
        logger.info("Warming up, and measuring the speed")
        if on_gpu:
            await warm_up(self, samples, lengths.prompt, replica)
            if lengths.step > lengths.prompt:
                await run_largest_step(self, samples, lengths, replica)
        return await tokens_per_second(self, samples, lengths.prompt if on_gpu else long, replica)
