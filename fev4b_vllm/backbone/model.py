"""Qwen3.5's text backbone as Fev uses it: noncausal attention, unmerged adapters, and no state between steps."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from fev4b_vllm.backbone.backend import Backend
from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.backbone.layers import MLP, Activations, GatedAttention, GatedDeltaNet, zero_centred_norm
from fev4b_vllm.backbone.projection import Projection, frozen
from fev4b_vllm.backbone.tags import adapters_of, ids_of
from fev4b_vllm.backbone.weights import Weights

AllReduce = Callable[[Tensor], Tensor]


class Layer(nn.Module):
    def __init__(self, index: int, config: BackboneConfig, weights: Weights) -> None:
        super().__init__()
        mixer_norm = zero_centred_norm(weights, "input_layernorm", config.hidden_size, config.rms_norm_eps)
        mlp_norm = zero_centred_norm(weights, "post_attention_layernorm", config.hidden_size, config.rms_norm_eps)
        self.mixer = (
            GatedAttention(config, weights.under("self_attn"), mixer_norm, index == len(config.layer_types) - 1)
            if config.layer_types[index] == "full_attention"
            else GatedDeltaNet(config, weights.under("linear_attn"), mixer_norm)
        )
        self.mlp = MLP(config, weights.under("mlp"), mlp_norm)

    def forward(self, activations: Activations, backend: Backend, all_reduce: AllReduce) -> Activations:
        for block in (self.mixer, self.mlp):
            activations = block(activations, backend)
            activations = activations._replace(hidden_states=all_reduce(activations.hidden_states))
        return activations


class Embeddings(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = frozen(table)

    def forward(self, token_ids: Tensor) -> Tensor:
        return embedding(token_ids, self.table)


class Backbone(nn.Module):
    """Under tensor parallelism, each rank holds a share of every layer, and `all_reduce` sums over the ranks."""

    token_chunk = math.inf

    def __init__(self, config: BackboneConfig, weights: Weights, all_reduce: AllReduce = lambda share: share) -> None:
        super().__init__()
        self.dtype, self.device = weights.dtype, weights.device
        self.all_reduce = all_reduce
        self.has_several_adapters = len(weights.adapters) > 1
        self.ends_at_reads = config.layer_types[-1] == "full_attention"
        self.embeddings: nn.Module = Embeddings(
            weights.whole("embed_tokens.weight", config.vocab_size, config.hidden_size, dtype=torch.bfloat16)
        )
        self.norm = zero_centred_norm(weights, "norm", config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList()
        self.load(Layer(index, config, weights.under(f"layers.{index}")) for index in range(len(config.layer_types)))
        weights.require_all_taken()

    def load(self, layers: Iterator[Layer]) -> None:
        """A layer's tensors are copied to the device only when the iterator yields that layer."""
        self.layers.extend(layers)

    def forward(self, tagged_ids: Tensor, positions: Tensor, padding: Tensor, backend_type: type[Backend]) -> Tensor:
        """The final hidden state of each token that is tagged as read, and NaN for every other.

        Prompts lie end to end, each with positions from 0, and then padding.
        """
        return self.run(self.layers, tagged_ids, backend_type(tagged_ids, positions, padding, self.token_chunk))

    def run(self, layers: Iterable[Layer], tagged_ids: Tensor, backend: Backend) -> Tensor:
        activations = Activations(*backend.call(self.embed, tagged_ids))
        for layer in layers:
            activations = layer(activations, backend, self.all_reduce)
        residual, hidden_states, _ = activations if self.ends_at_reads else backend.at_reads(*activations)
        return backend.call(self.finish, residual, hidden_states, backend.read_slots)

    def embed(self, tagged_ids: Tensor) -> tuple[Any, ...]:
        hidden_states = self.embeddings(ids_of(tagged_ids)).to(self.dtype)
        adapters = adapters_of(tagged_ids) if self.has_several_adapters else None
        return torch.zeros_like(hidden_states), hidden_states, adapters

    def finish(self, residual: Tensor, hidden_states: Tensor, slots: Tensor) -> Tensor:
        """Scatters the read states back to their tokens' rows. Other rows get NaN, as does a read without a slot."""
        _, hidden = self.norm.add_and_normalise(residual, hidden_states)
        has_slot = (slots >= 0) & (slots < len(hidden))
        return torch.where(has_slot[:, None], hidden.to(self.dtype)[slots * has_slot], math.nan)

    def run_alone(self, tagged_ids: list[int], backend_type: type[Backend]) -> Tensor:
        """One prompt, with no neighbour and no padding."""
        return self.forward(*self.step_of([tagged_ids]), backend_type)

    def step_of(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        # Match vLLM's inputs (not inference tensors, int32 ids), or the fused backend would compile again.
        with torch.inference_mode(False):
            ids = torch.tensor([token for each in prompts for token in each], dtype=torch.int32, device=self.device)
            positions = torch.cat([torch.arange(len(each), device=self.device) for each in prompts])
            return ids, positions, torch.zeros_like(ids, dtype=torch.bool)

    def scale_adapters(self, adapters: Collection[int], factor: float) -> None:
        """In place, so that CUDA graphs see it. A power of two can be undone exactly."""
        for projection in self._projections():
            projection.scale_adapters(adapters, factor)

    def load_adapter(self, slot: int, tensors: Mapping[str, Tensor]) -> None:
        """Overwrites one adapter. On a GPU that happens in place, so no graph has to be captured again."""
        for projection in self._projections():
            projection.load_adapter(slot, tensors)

    def _projections(self) -> list[Projection]:
        return [module for module in self.modules() if isinstance(module, Projection)]
