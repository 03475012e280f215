"""Picks the option logits out of a batch on the device, so that nothing else is copied to the host."""

from collections.abc import Callable, Set
from typing import Any

import torch
from vllm.model_executor.layers.pooler import Pooler
from vllm.tasks import PoolingTask
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.pool.metadata import PoolingMetadata

from fev4b_vllm.backbone.layout import most_prompts

TASK: PoolingTask = "token_classify"

_PROFILING_READS = {"positions": [0], "rows": [[0]]}  # vLLM's dummy runs carry none


class OptionPooler(Pooler):
    """Returns one flat FP32 tensor a prompt: the options of its first question, then of its second, ..."""

    def __init__(self, readout: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._readout = readout

    def get_supported_tasks(self) -> Set[PoolingTask]:
        return {TASK}

    def forward(self, hidden_states: torch.Tensor, pooling_metadata: PoolingMetadata) -> list[torch.Tensor]:
        cursor = pooling_metadata.get_pooling_cursor()
        if cursor.is_partial_prefill():
            raise RuntimeError("vLLM split a prompt across steps, which would make its answers wrong")

        positions: list[int] = []
        option_reads: list[int] = []
        option_rows: list[int] = []
        sizes = []
        start = 0
        for params, length in zip(pooling_metadata.pooling_params, cursor.prompt_lens_cpu.tolist(), strict=True):
            reads: dict[str, Any] = params.extra_kwargs or _PROFILING_READS
            for position, rows in zip(reads["positions"], reads["rows"], strict=True):
                option_reads += [len(positions)] * len(rows)
                option_rows += rows
                positions.append(start + position)
            sizes.append(sum(map(len, reads["rows"])))
            start += length

        # One pinned, non-blocking upload: indexing with lists would synchronise with the device.
        indices = torch.tensor(positions + option_reads + option_rows, device="cpu", pin_memory=PIN_MEMORY)
        at, read, row = indices.to(hidden_states.device, non_blocking=True).split(
            [len(positions), len(option_reads), len(option_rows)]
        )
        return list(self._readout(hidden_states[at])[read, row].float().split(sizes))


class SlottedPooler(OptionPooler):
    """For our backbone, whose steps have a fixed number of slots for prompts."""

    def forward(self, hidden_states: torch.Tensor, pooling_metadata: PoolingMetadata) -> list[torch.Tensor]:
        prompts = sum(bool(params.extra_kwargs) for params in pooling_metadata.pooling_params)
        if prompts > most_prompts(len(hidden_states)):
            raise RuntimeError("A step holds more prompts than it has slots, which would mix their answers")
        return super().forward(hidden_states, pooling_metadata)
