"""Qwen3.5's text backbone as Fev uses it: noncausal attention, unmerged adapters, and no state between steps."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from fev4b_vllm.backbone.core import Core
from fev4b_vllm.backbone.layers import MLP, GatedAttention, GatedDeltaNet, zero_centred_norm
from fev4b_vllm.backbone.projection import Projection, frozen
from fev4b_vllm.backbone.shape import Shape
from fev4b_vllm.backbone.tags import untagged
from fev4b_vllm.backbone.weights import Weights

AllReduce = Callable[[Tensor], Tensor]


class Layer(nn.Module):
    def __init__(self, kind: str, shape: Shape, weights: Weights) -> None:
        super().__init__()
        self.mixer_norm = zero_centred_norm(weights, "input_layernorm", shape.hidden, shape.norm_eps)
        self.mixer = (
            GatedAttention(shape, weights.under("self_attn"))
            if kind == "full_attention"
            else GatedDeltaNet(shape, weights.under("linear_attn"))
        )
        self.mlp_norm = zero_centred_norm(weights, "post_attention_layernorm", shape.hidden, shape.norm_eps)
        self.mlp = MLP(shape, weights.under("mlp"))

    def forward(
        self, stream: Tensor, update: Tensor, adapters: Tensor | None, core: Core, all_reduce: AllReduce
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream, and the update that is still to be added to it."""
        stream, x = core.tokenwise(self.mixer_norm.add_and_normalise, stream, update)
        update = all_reduce(self.mixer(x, adapters, core))
        stream, x = core.tokenwise(self.mlp_norm.add_and_normalise, stream, update)
        return stream, all_reduce(core.tokenwise(self.mlp.forward, x, adapters))


class Backbone(nn.Module):
    """Under tensor parallelism, each rank holds a share of every layer, and `all_reduce` sums over the ranks."""

    def __init__(self, shape: Shape, weights: Weights, all_reduce: AllReduce = lambda share: share) -> None:
        super().__init__()
        self.dtype = weights.dtype
        self.all_reduce = all_reduce
        self.has_several_adapters = len(weights.adapters) > 1
        table = weights.whole("embed_tokens.weight", shape.vocabulary, shape.hidden, dtype=torch.bfloat16)
        self.embeddings = frozen(table)
        self.layers = nn.ModuleList(
            Layer(kind, shape, weights.under(f"layers.{index}")) for index, kind in enumerate(shape.layer_types)
        )
        self.norm = zero_centred_norm(weights, "norm", shape.hidden, shape.norm_eps)
        weights.require_all_taken()

    def forward(self, token_ids: Tensor, positions: Tensor, padding: Tensor, core_type: type[Core]) -> Tensor:
        """The final hidden state of each token. Prompts lie end to end, each with positions from 0, then padding."""
        core = core_type(positions, padding)
        token_ids, adapters = untagged(token_ids) if self.has_several_adapters else (token_ids, None)
        update = embedding(token_ids, self.embeddings).to(self.dtype)
        stream = torch.zeros_like(update)
        for layer in self.layers:
            stream, update = layer(stream, update, adapters, core, self.all_reduce)
        _, hidden = core.tokenwise(self.norm.add_and_normalise, stream, update)
        return hidden

    def run_alone(self, token_ids: list[int], core_type: type[Core]) -> Tensor:
        """One prompt, with no neighbour and no padding."""
        # In vLLM's dtype for ids. Another one would make the fast core compile its functions again.
        ids = torch.tensor(token_ids, dtype=torch.int32, device=self.embeddings.device)
        positions = torch.arange(len(ids), device=ids.device)
        return self.forward(ids, positions, torch.zeros_like(ids, dtype=torch.bool), core_type)

    def scale_adapters(self, adapters: Collection[int], factor: float) -> None:
        """In place, so that CUDA graphs see it. A power of two can be undone exactly."""
        for module in self.modules():
            if isinstance(module, Projection):
                module.scale_adapters(adapters, factor)
