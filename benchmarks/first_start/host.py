"""The engine process on a hollow card. vLLM's spawned workers import this module too.

Only torch, Triton and vLLM's view of the hardware are replaced. The variable HOLLOW_CARD names a folder. There, `card`
says what to pretend, and the first worker adds a line to `calls` for each call that it gets.
"""

import functools
import json
import logging
import multiprocessing
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fev4b_vllm.engine.child import host
from fev4b_vllm.engine.child.samples import with_whole_readout
from fev4b_vllm.engine.interface import EngineInfo, HostedEngine, Logits
from fev4b_vllm.errors import FastPathFailed, StartupError
from fev4b_vllm.model.spec import Model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.settings import EngineSettings
from tests.support.card.device import long_imports, show_torch_a_card, show_triton_a_card
from tests.support.card.hollow import Hollow, hollow_graphs, hollow_kernels
from tests.support.card.platform import show_vllm_a_card

FOLDER = Path(os.environ["HOLLOW_CARD"])
CARD = json.loads((FOLDER / "card").read_text())
CAPABILITY = tuple(CARD["capability"])

hollow = Hollow()


class PhaseFromLog(logging.Handler):
    """The engine logs a line as each of its checks begins. The workers file their calls under that line."""

    def emit(self, record: logging.LogRecord) -> None:
        (FOLDER / "next-phase").write_text(record.getMessage().partition(" of overlay-")[0])
        (FOLDER / "next-phase").replace(FOLDER / "phase")  # a worker may be reading it


def record_calls(owner: type, method: str, phase: str | None = None) -> None:
    """`phase` is for vLLM's own start, which logs nothing."""
    from torch._dynamo.utils import counters
    from vllm.distributed import get_world_group

    call: Callable[..., Any] = getattr(owner, method)

    @functools.wraps(call)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        operations, compilations = hollow.operations, counters["stats"]["unique_graphs"]
        hollow.reset_peak()
        result = call(*args, **kwargs)
        line = {
            "phase": phase or (FOLDER / "phase").read_text(),
            "operations": hollow.operations - operations,
            "compilations": counters["stats"]["unique_graphs"] - compilations,
            "peak_bytes": hollow.peak_bytes,
            "graph_bytes": hollow.graph_bytes,
        }
        if get_world_group().rank == 0 and line["operations"]:
            with (FOLDER / "calls").open("a") as calls:
                print(json.dumps(line), file=calls)
        if hollow.peak_bytes > CARD["tensor_bytes"]:  # after the call, so that the line shows all that it needs
            raise torch.OutOfMemoryError(f"The card is out of memory in the phase '{line['phase']}'")
        return result

    setattr(owner, method, recorded)


@long_imports()
def set_up_vllm() -> None:
    show_triton_a_card(CAPABILITY)
    show_vllm_a_card(CAPABILITY, CARD["free_bytes"])
    hollow_kernels(hollow)
    hollow_graphs(hollow)

    from vllm.utils import torch_utils
    from vllm.v1.worker.gpu_worker import Worker

    from fev4b_vllm.vllm_plugin.fev_worker import FevWorker
    from fev4b_vllm.vllm_plugin.worker import Checks
    from tests.support.card.communicator import Communicator

    def not_owned(tensor: torch.Tensor) -> torch.Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            return torch.empty_like(tensor)

    def on_the_hollow_card(worker: Worker) -> None:
        hollow.__enter__()  # for the rest of this worker's life
        init_device(worker)

    def and_then_profile(worker: Worker) -> Any:
        """Here vLLM's engine would ask for the profiling step, if the model had a cache."""
        spec = get_kv_cache_spec(worker)
        worker.determine_available_memory()
        return spec

    init_device, Worker.init_device = Worker.init_device, on_the_hollow_card
    if CARD["profiling_step"]:
        get_kv_cache_spec, Worker.get_kv_cache_spec = Worker.get_kv_cache_spec, and_then_profile
    torch_utils.weak_ref_tensor = not_owned
    Communicator.all_reduce = lambda self, share: share.clone()

    record_calls(Worker, "load_model", "Loading the weights")
    record_calls(Worker, "determine_available_memory", "vLLM's profiling step")
    record_calls(Worker, "compile_or_warm_up_model", "vLLM's warm-ups and captures")
    record_calls(FevWorker, "execute_model")
    record_calls(FevWorker, "load_adapter")
    record_calls(Checks, "score_directly")
    record_calls(Checks, "scale_adapters")


def hollow_engine(model: Model, settings: EngineSettings) -> HostedEngine:
    from fev4b_vllm.engine.child.vllm_engine import VllmEngine

    class HollowEngine(VllmEngine):
        """Runs every step of the checks. Hollow logits would fail the first, so the checks get made-up ones."""

        gains = dict.fromkeys(range(model.slots), 1.0)

        async def start(self) -> EngineInfo:
            try:
                return await super().start()
            except FastPathFailed as failure:  # a fallback would hide it
                raise StartupError(f"The fast path failed: {failure}") from None

        async def load_adapter(self, slot: int, weights: bytes) -> str | None:
            logging.getLogger("fev4b_vllm").info("Loading an overlay")
            return await super().load_adapter(slot, weights)

        async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
            await super().score(prompts, replica)
            return list(map(self._made_up, prompts))

        async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
            await super().score_in_one_step(prompts, replica)
            return list(map(self._made_up, prompts))

        async def score_directly(self, prompt: Prompt, fused: bool) -> Logits:
            await super().score_directly(prompt, fused)
            return self._made_up(prompt)

        async def scale_adapters(self, adapters: list[int], factor: float) -> None:
            await super().scale_adapters(adapters, factor)
            self.gains |= {adapter: self.gains[adapter] * factor for adapter in adapters}

        async def unquantized_logits(self) -> Logits:
            await super().unquantized_logits()
            return [row for probe in self._samples.probes() for row in self._made_up(with_whole_readout(probe))]

        def _made_up(self, prompt: Prompt) -> Logits:
            drawing = random.Random(hash((*prompt.token_ids, self.gains[prompt.adapter])))
            return [[drawing.random() for _ in rows] for rows in prompt.rows]

    logging.getLogger("fev4b_vllm").addHandler(PhaseFromLog())
    return HollowEngine(model, settings)


show_torch_a_card(CAPABILITY, CARD["free_bytes"])
if not multiprocessing.current_process().name.startswith("SpawnProcess"):  # that one only asks torch for the cards
    set_up_vllm()

if __name__ == "__main__":
    host.main(hollow_engine)
