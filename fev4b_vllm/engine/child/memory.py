"""Finds the longest prompt and step that fit into the free memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from fev4b_vllm.engine.child.hardware import Device
from fev4b_vllm.errors import Setting, StartupError, joined
from fev4b_vllm.settings import MIN_STEP_TOKENS, EngineSettings

logger = logging.getLogger(__name__)

GIB = 1 << 30

# What a worker takes besides tensors: on a GPU, loaded kernels, workspaces and graphs; on a CPU, Python and torch.
RESERVE_BYTES = GIB


@dataclass(frozen=True)
class Lengths:
    prompt: int
    step: int


def fit_lengths(
    tensor_bytes: Callable[[int], int], device: Device, default_length: int, settings: EngineSettings
) -> Lengths:
    """`tensor_bytes(n)` is what one worker needs for steps of n tokens. A length that the user set is never lowered."""

    def needed(step: int) -> int:
        return tensor_bytes(step) + RESERVE_BYTES

    prompt = settings.max_model_len or default_length
    step = settings.max_num_batched_tokens or max(prompt, MIN_STEP_TOKENS)
    if step < prompt:
        raise StartupError(Setting("max_num_batched_tokens"), f" must hold a whole prompt: at least {prompt}.")
    if needed(step) <= device.free_bytes:
        return Lengths(prompt, step)

    free = f"the {device.name} has {device.free_bytes / GIB:.1f} GiB free"
    fitting = [each for each in range(MIN_STEP_TOKENS, step, 1024) if needed(each) <= device.free_bytes]
    if not fitting:
        more_gpus = "a larger GPU, or several with ", Setting("tensor_parallel_size")
        halving = "" if settings.quantization else (" ", Setting("quantization"), " nearly halves the weights.")
        need = f"Too little memory: this model needs at least {needed(MIN_STEP_TOKENS) / GIB:.1f} GiB, and {free}. "
        remedy = "End other programs, or use ", more_gpus if device.is_gpu else "a smaller model", "."
        raise StartupError(need, remedy, halving)
    shortage = f"{step} tokens need {needed(step) / GIB:.1f} GiB, and {free}"
    if settings.max_model_len or settings.max_num_batched_tokens:
        lengths = {"max_model_len": prompt, "max_num_batched_tokens": settings.max_num_batched_tokens or 0}
        too_long = joined(" and ", [Setting(name) for name, tokens in lengths.items() if tokens > fitting[-1]])
        raise StartupError(f"Too little memory: {shortage}. Lower ", too_long, f" to {fitting[-1]}.")
    logger.warning("Prompts are limited to %d tokens: %s", fitting[-1], shortage)
    return Lengths(fitting[-1], fitting[-1])
