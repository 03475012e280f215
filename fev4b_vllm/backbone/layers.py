"""The parts of a Qwen3.5 layer. Norms, convolutions and rotations are computed in FP32, and rounded once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from fev4b_vllm.backbone.backend import Backend
from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.backbone.projection import frozen
from fev4b_vllm.backbone.weights import Heads, Weights

Tensors = tuple[Tensor, ...]


class Activations(NamedTuple):
    """What passes between blocks. As in vLLM, the next block adds the two, in the same kernel as its own norm."""

    residual: Tensor
    hidden_states: Tensor
    adapters: Tensor | None  # of each token. None stands for the only adapter.


class RMSNorm(nn.Module):
    def __init__(self, scale: Tensor, eps: float) -> None:
        super().__init__()
        self.scale, self.eps = frozen(scale), eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return (x * torch.rsqrt(_sum_of_squares(x) / x.shape[-1] + self.eps)).mul_(self.scale)

    def add_and_normalise(self, residual: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual with `hidden_states` added, and that normalised, in FP32."""
        residual = residual + hidden_states
        return residual, self(residual)


def zero_centred_norm(weights: Weights, name: str, size: int, eps: float) -> RMSNorm:
    return RMSNorm(1 + weights.whole(f"{name}.weight", size), eps)


class MLP(nn.Module):
    def __init__(self, config: BackboneConfig, weights: Weights, norm: RMSNorm) -> None:
        super().__init__()
        units = Heads(config.intermediate_size)
        self.norm = norm
        self.gate_up_proj = weights.column_parallel(config.hidden_size, gate_proj=[units], up_proj=[units])
        self.down_proj = weights.row_parallel("down_proj", units, config.hidden_size)

    def forward(self, activations: Activations, backend: Backend) -> Activations:
        return Activations(*backend.tokenwise(self.whole, *activations), activations.adapters)

    def whole(self, residual: Tensor, hidden_states: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        residual, x = self.norm.add_and_normalise(residual, hidden_states)
        gate, up = self.gate_up_proj(x, adapters).chunk(2, dim=1)
        return residual, self.down_proj(silu(gate).mul_(up), adapters)


class GatedAttention(nn.Module):
    """Grouped-query attention with a sigmoid gate on its output. In Fev it is not causal.

    Nothing attends to the last layer's results. So that layer computes queries and outputs for the read tokens only.
    """

    def __init__(self, config: BackboneConfig, weights: Weights, norm: RMSNorm, is_last: bool) -> None:
        super().__init__()
        size = self.head_size = config.head_dim
        gated_queries, keys = Heads(config.num_attention_heads, 2 * size), Heads(config.num_key_value_heads, size)
        self.norm, self.is_last = norm, is_last
        self.widths = [weights.local_width(gated_queries), 2 * weights.local_width(keys)]
        hidden = config.hidden_size
        if is_last:
            self.q_proj = weights.column_parallel(hidden, q_proj=[gated_queries])
            self.kv_proj = weights.column_parallel(hidden, k_proj=[keys], v_proj=[keys])
        else:
            self.qkv_proj = weights.column_parallel(hidden, q_proj=[gated_queries], k_proj=[keys], v_proj=[keys])
        self.query_norm = zero_centred_norm(weights, "q_norm", size, config.rms_norm_eps)
        self.key_norm = zero_centred_norm(weights, "k_norm", size, config.rms_norm_eps)
        self.output = weights.row_parallel("o_proj", Heads(config.num_attention_heads, size), hidden)
        # For text, the three axes of Qwen3.5's M-RoPE hold the same position, which makes it plain RoPE.
        rotary_dim = int(config.head_dim * config.rope_parameters.partial_rotary_factor)
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
        self.frequencies = frozen((1 / config.rope_parameters.rope_theta**exponents).to(weights.device))

    def forward(self, activations: Activations, backend: Backend) -> Activations:
        adapters = activations.adapters
        if self.is_last:
            key, value = backend.tokenwise(self.kv_only, *activations, backend.positions)
            *at_reads, positions = backend.at_reads(*activations, backend.positions)
            residual, query, gate = backend.tokenwise(self.q_only, *at_reads, positions)
            adapters = at_reads[-1]
        else:
            residual, query, gate, key, value = backend.tokenwise(self.before, *activations, backend.positions)
        attended = backend.attention(query, key, value, at_reads=self.is_last)
        return Activations(residual, backend.tokenwise(self.after, attended, gate, adapters), adapters)

    def before(self, residual: Tensor, hidden_states: Tensor, adapters: Tensor | None, positions: Tensor) -> Tensors:
        residual, x = self.norm.add_and_normalise(residual, hidden_states)
        gated_query, key_value = self.qkv_proj(x, adapters).split(self.widths, dim=1)
        return residual, *self._query_and_gate(gated_query, positions), *self._key_and_value(key_value, positions)

    def kv_only(self, residual: Tensor, hidden_states: Tensor, adapters: Tensor | None, positions: Tensor) -> Tensors:
        _, x = self.norm.add_and_normalise(residual, hidden_states)
        return self._key_and_value(self.kv_proj(x, adapters), positions)

    def q_only(self, residual: Tensor, hidden_states: Tensor, adapters: Tensor | None, positions: Tensor) -> Tensors:
        residual, x = self.norm.add_and_normalise(residual, hidden_states)
        return residual, *self._query_and_gate(self.q_proj(x, adapters), positions)

    def after(self, attended: Tensor, gate: Tensor, adapters: Tensor | None) -> Tensor:
        return self.output((attended * gate.sigmoid()).flatten(1), adapters)

    def _query_and_gate(self, projected: Tensor, positions: Tensor) -> Tensors:
        query, gate = _in_heads(projected, 2 * self.head_size).chunk(2, dim=2)
        return _rotate(self.query_norm(query), positions[:, None, None] * self.frequencies).to(query.dtype), gate

    def _key_and_value(self, projected: Tensor, positions: Tensor) -> Tensors:
        key, value = _in_heads(projected, self.head_size).chunk(2, dim=1)
        return _rotate(self.key_norm(key), positions[:, None, None] * self.frequencies).to(key.dtype), value


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    pairs = angles.shape[-1]
    real, imaginary, unrotated = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin, unrotated], dim=-1)


class CausalConvolution(nn.Module):
    """For each channel, a weighted sum over a token and the few before it in its prompt, and then SiLU."""

    def __init__(self, kernel: Tensor) -> None:
        super().__init__()
        self.taps = frozen(kernel[:, 0].T.flip(0).contiguous())  # row j weighs the token j places back

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        rows = pad(x, (0, 0, 1, 0)).float()  # row 0 is zeros, and stands for the tokens before a prompt
        own_row = torch.arange(1, len(rows), device=x.device)
        total = rows[1:] * self.taps[0]
        for back in range(1, len(self.taps)):
            earlier_row = torch.where(positions >= back, own_row - back, 0).clamp(min=0)
            total.addcmul_(rows.index_select(0, earlier_row), self.taps[back])
        return silu(total, inplace=True)


class GatedDeltaNet(nn.Module):
    """A short causal convolution, the gated delta rule, and a gated norm."""

    def __init__(self, config: BackboneConfig, weights: Weights, norm: RMSNorm) -> None:
        super().__init__()
        self.norm = norm
        keys = Heads(config.linear_num_key_heads, config.linear_key_head_dim)
        values = Heads(config.linear_num_value_heads, config.linear_value_head_dim)
        scalars = Heads(config.linear_num_value_heads)
        self.key_size, self.value_size, self.looks_back = keys.size, values.size, config.linear_conv_kernel_dim - 1
        self.widths = [2 * weights.local_width(keys), *map(weights.local_width, (values, values, scalars, scalars))]
        self.in_proj = weights.column_parallel(
            config.hidden_size,
            in_proj_qkv=[keys, keys, values],
            in_proj_z=[values],
            in_proj_b=[scalars],
            in_proj_a=[scalars],
        )
        kernels = weights.rows("conv1d.weight", [keys, keys, values], 1, config.linear_conv_kernel_dim)
        self.query_key_conv, self.value_conv = map(CausalConvolution, kernels.split(self.widths[:2]))
        self.decay_rate = frozen(weights.rows("A_log", [scalars]).exp())
        self.step_bias = frozen(weights.rows("dt_bias", [scalars]))
        self.output_norm = RMSNorm(weights.whole("norm.weight", values.size), config.rms_norm_eps)
        self.output = weights.row_parallel("out_proj", values, config.hidden_size)

    def forward(self, activations: Activations, backend: Backend) -> Activations:
        back = max(self.looks_back, backend.gates_look_back)
        residual, gate, *inputs = backend.tokenwise(
            self.before, *activations, backend.positions, backend.gates, looks_back=back
        )
        hidden_states = backend.tokenwise(self.after, backend.delta_rule(*inputs), gate, activations.adapters)
        return Activations(residual, hidden_states, activations.adapters)

    def before(
        self,
        residual: Tensor,
        hidden_states: Tensor,
        adapters: Tensor | None,
        positions: Tensor,
        gates: Callable[..., Tensors],
    ) -> Tensors:
        residual, x = self.norm.add_and_normalise(residual, hidden_states)
        query_key, value, gate, beta, step = self.in_proj(x, adapters).split(self.widths, dim=1)
        query_key = _unit(_in_heads(self.query_key_conv(query_key, positions), self.key_size)).to(gate.dtype)
        query, key = query_key.unflatten(1, (2, -1)).transpose(0, 1).contiguous()
        value = _in_heads(self.value_conv(value, positions), self.value_size).to(gate.dtype)
        log_decay, beta = gates(-self.decay_rate * softplus(step + self.step_bias), beta.float().sigmoid(), positions)
        return residual, _in_heads(gate, self.value_size), query, key, value, log_decay, beta

    def after(self, recalled: Tensor, gate: Tensor, adapters: Tensor | None) -> Tensor:
        return self.output(self.output_norm(recalled).mul_(silu(gate.float())).flatten(1), adapters)


def _in_heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(1, (-1, size))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(_sum_of_squares(x) + 1e-6)


def _sum_of_squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()  # one pass over x, and no copy of it
