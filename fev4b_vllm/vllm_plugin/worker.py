"""What the checks at start-up, and the `check` command, can ask of a vLLM worker."""

from collections.abc import Callable
from typing import Any

import torch

from fev4b_vllm.vllm_plugin.fev_model import backend_type


class Checks:
    """vLLM mixes this into its worker class."""

    get_model: Callable[[], Any]

    def unloaded_parameters(self) -> list[str]:
        return getattr(self.get_model(), "unloaded", [])  # our own backbone raises on a missing tensor instead

    def scale_adapters(self, adapters: list[int], factor: float) -> None:
        self.get_model().backbone.scale_adapters(adapters, factor)

    def score_directly(self, token_ids: list[int], positions: list[int], fused: bool) -> list[list[float]]:
        """The whole readout at `positions`."""
        model = self.get_model()
        with torch.inference_mode():
            hidden = model.backbone.run_alone(token_ids, backend_type(fused))
            logits: list[list[float]] = model.read_out(hidden[positions]).tolist()
        return logits

    def unquantized_logits(self) -> list[list[float]]:
        """The whole readout for each question of the probes, as the weights gave it before they were quantized."""
        model = self.get_model()
        logits: list[list[float]] = model.read_out(model.backbone.unquantized_states).tolist()
        return logits

    def peak_gpu_bytes(self) -> int:
        """The most that torch's allocator has held. CUDA's own context and kernels come on top."""
        return int(torch.cuda.max_memory_reserved())
