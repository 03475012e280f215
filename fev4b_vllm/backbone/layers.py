"""The parts of a Qwen3.5 layer. Norms, convolutions and rotations are computed in FP32, and rounded once."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from fev4b_vllm.backbone.core import Core
from fev4b_vllm.backbone.projection import frozen
from fev4b_vllm.backbone.shape import Shape
from fev4b_vllm.backbone.weights import Heads, Weights


class RMSNorm(nn.Module):
    def __init__(self, scale: Tensor, eps: float) -> None:
        super().__init__()
        self.scale, self.eps = frozen(scale), eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return (x * torch.rsqrt(_sum_of_squares(x) / x.shape[-1] + self.eps)).mul_(self.scale)

    def add_and_normalise(self, stream: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream with `update` added, and that normalised. Together, they are one kernel."""
        stream = stream + update
        return stream, self(stream).to(stream.dtype)


def zero_centred_norm(weights: Weights, name: str, size: int, eps: float) -> RMSNorm:
    return RMSNorm(1 + weights.whole(f"{name}.weight", size), eps)


class MLP(nn.Module):
    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        units = Heads(shape.mlp)
        self.gate_and_up = weights.fan_out(shape.hidden, gate_proj=[units], up_proj=[units])
        self.down = weights.fan_in("down_proj", units, shape.hidden)

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        gate, up = self.gate_and_up(x, adapters).chunk(2, dim=1)
        return self.down(silu(gate).mul_(up), adapters)


class GatedAttention(nn.Module):
    """Grouped-query attention with a sigmoid gate on its output. In Fev it is not causal."""

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        size = self.head_size = shape.head_size
        gated_queries, keys = Heads(shape.query_heads, 2 * size), Heads(shape.kv_heads, size)
        self.widths = [weights.local_width(run) for run in (gated_queries, keys, keys)]
        self.inputs = weights.fan_out(shape.hidden, q_proj=[gated_queries], k_proj=[keys], v_proj=[keys])
        self.query_norm = zero_centred_norm(weights, "q_norm", size, shape.norm_eps)
        self.key_norm = zero_centred_norm(weights, "k_norm", size, shape.norm_eps)
        self.output = weights.fan_in("o_proj", Heads(shape.query_heads, size), shape.hidden)
        # For text, the three axes of Qwen3.5's M-RoPE hold the same position, which makes it plain RoPE.
        exponents = torch.arange(0, shape.rotary_size, 2, dtype=torch.float32, device="cpu") / shape.rotary_size
        self.frequencies = frozen((1 / shape.rotary_base**exponents).to(weights.device))

    def forward(self, x: Tensor, adapters: Tensor | None, core: Core) -> Tensor:
        query, key, value, gate = core.tokenwise(self.before, x, adapters, core.positions)
        return core.tokenwise(self.after, core.attention(query, key, value), gate, adapters)

    def before(self, x: Tensor, adapters: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        gated_query, key, value = self.inputs(x, adapters).split(self.widths, dim=1)
        query, gate = _in_heads(gated_query, 2 * self.head_size).chunk(2, dim=2)
        key, value = _in_heads(key, self.head_size), _in_heads(value, self.head_size)
        angles = positions[:, None, None] * self.frequencies
        query, key = _rotate(self.query_norm(query), angles), _rotate(self.key_norm(key), angles)
        return query.to(x.dtype), key.to(x.dtype), value, gate

    def after(self, attended: Tensor, gate: Tensor, adapters: Tensor | None) -> Tensor:
        return self.output((attended * gate.sigmoid()).flatten(1), adapters)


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

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        keys = Heads(shape.delta_key_heads, shape.delta_key_size)
        values = Heads(shape.delta_value_heads, shape.delta_value_size)
        scalars = Heads(shape.delta_value_heads)
        self.key_size, self.value_size, self.looks_back = keys.size, values.size, shape.conv_taps - 1
        self.widths = [weights.local_width(run) for run in (keys, keys, values, values, scalars, scalars)]
        self.inputs = weights.fan_out(
            shape.hidden,
            in_proj_qkv=[keys, keys, values],
            in_proj_z=[values],
            in_proj_b=[scalars],
            in_proj_a=[scalars],
        )
        kernels = weights.rows("conv1d.weight", [keys, keys, values], 1, shape.conv_taps).split(self.widths[:3])
        self.query_conv, self.key_conv, self.value_conv = map(CausalConvolution, kernels)
        self.decay_rate = frozen(weights.rows("A_log", [scalars]).exp())
        self.step_bias = frozen(weights.rows("dt_bias", [scalars]))
        self.norm = RMSNorm(weights.whole("norm.weight", values.size), shape.norm_eps)
        self.output = weights.fan_in("out_proj", values, shape.hidden)

    def forward(self, x: Tensor, adapters: Tensor | None, core: Core) -> Tensor:
        *inputs, gate = core.tokenwise(self.before, x, adapters, core.positions, looks_back=self.looks_back)
        return core.tokenwise(self.after, core.delta_rule(*inputs), gate, adapters)

    def before(self, x: Tensor, adapters: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        query, key, value, gate, beta, step = self.inputs(x, adapters).split(self.widths, dim=1)
        query = _unit(_in_heads(self.query_conv(query, positions), self.key_size)).to(x.dtype)
        key = _unit(_in_heads(self.key_conv(key, positions), self.key_size)).to(x.dtype)
        value = _in_heads(self.value_conv(value, positions), self.value_size).to(x.dtype)
        log_decay = -self.decay_rate * softplus(step + self.step_bias)
        return query, key, value, log_decay, beta.float().sigmoid(), _in_heads(gate, self.value_size)

    def after(self, recalled: Tensor, gate: Tensor, adapters: Tensor | None) -> Tensor:
        return self.output(self.norm(recalled).mul_(silu(gate.float())).to(gate.dtype).flatten(1), adapters)


def _in_heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(1, (-1, size))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(_sum_of_squares(x) + 1e-6)


def _sum_of_squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()  # one pass over x, and no copy of it
