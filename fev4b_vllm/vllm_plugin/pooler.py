"""Picks the option logits out of a batch on the device, so that nothing else is copied to the host."""

from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor
from vllm.model_executor.layers.pooler import Pooler
from vllm.tasks import PoolingTask
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.pool.metadata import PoolingMetadata

from fev4b_vllm.backbone.layout import most_prompts

TASK: PoolingTask = "token_classify"
SPLIT_PROMPT = "vLLM split a prompt across steps, which would make its answers wrong"

Reads = dict[str, Any] | None  # a prompt's `positions` and `rows`. vLLM's dummy runs carry none

_PROFILING_READS = {"positions": [0], "rows": [[0]]}


class OptionPooler(Pooler):
    """Returns one flat FP32 tensor a prompt: the options of its first question, then of its second, ..."""

    def __init__(self, readout: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._readout = readout

    def get_supported_tasks(self) -> Set[PoolingTask]:
        return {TASK}

    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> list[Tensor]:
        cursor = pooling_metadata.get_pooling_cursor()
        if cursor.is_partial_prefill():
            raise RuntimeError(SPLIT_PROMPT)
        reads = [params.extra_kwargs for params in pooling_metadata.pooling_params]
        return self.read(hidden_states, cursor.prompt_lens_cpu.tolist(), reads)

    def read(self, hidden_states: Tensor, lengths: Sequence[int], reads: Sequence[Reads]) -> list[Tensor]:
        positions: list[int] = []
        option_reads: list[int] = []
        option_rows: list[int] = []
        sizes = []
        start = 0
        for given, length in zip(reads, lengths, strict=True):
            own: dict[str, Any] = given or _PROFILING_READS
            for position, rows in zip(own["positions"], own["rows"], strict=True):
                option_reads += [len(positions)] * len(rows)
                option_rows += rows
                positions.append(start + position)
            sizes.append(sum(map(len, own["rows"])))
            start += length

        # One pinned, non-blocking upload: indexing with lists would synchronise with the device.
        indices = async_tensor_h2d(np.array(positions + option_reads + option_rows, np.int64), hidden_states.device)
        at, read, row = indices.split_with_sizes([len(positions), len(option_reads), len(option_rows)])
        return list(self._readout(hidden_states.index_select(0, at))[read, row].float().split_with_sizes(sizes))


class SlottedPooler(OptionPooler):
    """For our backbone, whose steps have a fixed number of slots for prompts."""

    def read(self, hidden_states: Tensor, lengths: Sequence[int], reads: Sequence[Reads]) -> list[Tensor]:
        if sum(map(bool, reads)) > most_prompts(len(hidden_states)):
            raise RuntimeError("A step holds more prompts than it has slots, which would mix their answers")
        return super().read(hidden_states, lengths, reads)
