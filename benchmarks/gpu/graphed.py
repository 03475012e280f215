"""The shipped backbone in CUDA graphs, without vLLM: padded to buckets and replayed as vLLM does it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fev4b_vllm.backbone.fused import FusedBackend
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.engine.interface import Logits
from fev4b_vllm.prompt import Prompt


class GraphedBackbone:
    @torch.inference_mode()
    def __init__(self, backbone: Backbone, readout: Tensor, buckets: Sequence[int], step_tokens: int) -> None:
        self.backbone, self._readout = backbone, readout.float()
        self._ids, self._positions, self._padding = backbone.step_of([[0] * step_tokens])
        self._positions[:], self._padding[:] = 0, True
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for bucket in sorted(buckets, reverse=True):  # the smaller ones reuse the memory of the first
            self._forward(bucket)  # compiles and tunes, which a capture forbids
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                self.graphs[bucket] = graph, self._forward(bucket)

    @torch.inference_mode()
    def score(self, prompts: Sequence[Prompt]) -> list[Logits]:
        """From token ids on the host to logits on the host. The padding keeps what earlier steps left in it."""
        ids, positions, reads = [], [], []
        for prompt in prompts:
            reads += [len(ids) + position for position in prompt.positions]
            ids += tagged(prompt.token_ids, prompt.adapter, prompt.positions)
            positions += range(len(prompt.token_ids))
        tokens = len(ids)
        self._ids[:tokens] = torch.tensor(ids)
        self._positions[:tokens] = torch.tensor(positions)
        self._padding[:tokens], self._padding[tokens:] = False, True
        at = torch.tensor(reads, device=self._ids.device)

        if bucket := min((size for size in self.graphs if size >= tokens), default=None):
            graph, hidden = self.graphs[bucket]
            graph.replay()
        else:
            hidden = self._forward(tokens)
        logits = iter((hidden[at].float() @ self._readout.T).tolist())
        return [[_options(next(logits), rows) for rows in prompt.rows] for prompt in prompts]

    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
        return self.score(prompts)

    async def score_directly(self, prompt: Prompt, fused: bool) -> Logits:
        with torch.inference_mode():
            tagged_ids = tagged(prompt.token_ids, prompt.adapter, prompt.positions)
            hidden = self.backbone.run_alone(tagged_ids, FusedBackend if fused else ReferenceBackend)
            logits: Logits = (hidden[prompt.positions].float() @ self._readout.T).tolist()
        return logits

    def _forward(self, tokens: int) -> Tensor:
        return self.backbone(self._ids[:tokens], self._positions[:tokens], self._padding[:tokens], FusedBackend)


def _options(logits: list[float], rows: list[int]) -> list[float]:
    return [logits[row] for row in rows]
