"""Linear layers with 8-bit weights and inputs, by one recipe on every device. docs/int8.md explains each step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad

from fev4b_vllm.backbone.projection import Factors, Projection, frozen

_ROTATION = 128  # channels that are mixed with each other
_EMBEDDING_GROUP = 32  # channels that share a scale
_PIECE_ELEMENTS = 1 << 20  # of a matrix, in FP32 at one time
_ZERO = 128  # in an unsigned byte
_TINY = 1e-30  # the least scale, so that a row of zeros isn't divided by zero
_CUBLAS_ROWS = 32  # cuBLAS refuses 16 tokens or fewer, and needs an aligned number of outputs


class Int8Projection(Projection):
    """`samples` are typical inputs. They come in heads of `head_size` channels, or 1 if they have no heads."""

    def __init__(
        self, weight: Tensor, adapters: Sequence[Factors], samples: Tensor, head_size: int, dtype: torch.dtype
    ) -> None:
        super().__init__(adapters, dtype)
        self.lora_b = frozen(torch.cat([each.b for each in adapters], dim=1).to(dtype))
        self.head_size = head_size
        self.hadamard = frozen(_hadamard(math.gcd(weight.shape[1], _ROTATION)).to(weight.device, dtype))
        pieces = weight.split(_piece_rows(weight))

        # A few input channels are far larger than the rest. Move half of that imbalance into the weights.
        column_squares = sum(piece.float().square().sum(0) for piece in pieces)
        self.smoothing = frozen((_floored(column_squares) / _floored(samples.float().square().mean(0))) ** 0.25)

        integers, scales = zip(*(_quantize_rows(self._for_rotated_input(piece)) for piece in pieces), strict=True)
        # The adapters take the rotated input too, before it is quantized, so that no other copy of it is needed.
        self.lora_a = frozen(self._for_rotated_input(torch.cat([each.a for each in adapters])).to(dtype))
        self.product = product_for(weight)(torch.cat(integers), torch.cat(scales))

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        dtype = self.lora_a.dtype
        x = self._rotate((x * self.smoothing).to(dtype))
        scale = _scale(x)  # each token has its own, so that no other token affects it
        output = self.product((x / scale).round_()).mul_(scale)
        if not len(self.lora_a):
            return output.to(dtype)
        if torch.compiler.is_compiling():  # Inductor joins a sum to the next kernel, but not an addmm
            return (output + linear(self.reduce(x, adapters), self.lora_b)).to(dtype)
        return output.to(dtype).addmm_(self.reduce(x, adapters), self.lora_b.T)

    def _write(self, ranks: slice, factors: Factors) -> None:
        super()._write(ranks, factors._replace(a=self._for_rotated_input(factors.a)))

    def _for_rotated_input(self, weight: Tensor) -> Tensor:
        inverse = 1 / (self.smoothing * len(self.hadamard))  # a rotation of both sides multiplies a product by its size
        return self._rotate(weight * inverse)

    def _rotate(self, x: Tensor) -> Tensor:
        """Spreads each large value over a block of channels. Heads differ in magnitude, so each block mixes heads."""
        if self.head_size > 1:
            x = x.unflatten(1, (-1, self.head_size)).mT.flatten(1)
        return linear(x.unflatten(1, (-1, len(self.hadamard))), self.hadamard.to(x.dtype)).flatten(1)


class OneDnnProduct(nn.Module):
    """The exact sums of a product of integers, times each output's scale. For a CPU."""

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = frozen(torch.ops.onednn.qlinear_prepack(integers, None)), frozen(scales)
        self.zero_points = frozen(torch.zeros_like(scales, dtype=torch.int64))

    def forward(self, rounded: Tensor) -> Tensor:
        inputs = rounded.add_(_ZERO).to(torch.uint8), 1.0, _ZERO  # without VNNI, signed inputs are far slower
        weights = self.weight, self.scales, self.zero_points
        return torch.ops.onednn.qlinear_pointwise(*inputs, *weights, None, 1.0, 0, torch.float32, "none", [], "")


class CublasProduct(nn.Module):
    """The same result as `OneDnnProduct`, on a GPU."""

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = frozen(pad(integers, (0, 0, 0, -len(integers) % _CUBLAS_ROWS))), frozen(scales)

    def forward(self, rounded: Tensor) -> Tensor:
        tokens, signed = len(rounded), rounded.to(torch.int8)
        if tokens < _CUBLAS_ROWS:
            signed = pad(signed, (0, 0, 0, _CUBLAS_ROWS - tokens))
        return torch._int_mm(signed, self.weight.T)[:tokens, : len(self.scales)] * self.scales


def product_for(weight: Tensor) -> type[nn.Module]:
    return OneDnnProduct if weight.is_cpu else CublasProduct


class Int8Embeddings(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        groups = table.view(-1, math.gcd(table.shape[1], _EMBEDDING_GROUP))
        integers = torch.empty_like(groups, dtype=torch.int8)
        scales = groups.new_empty(len(groups), 1, dtype=torch.float32)
        rows = _piece_rows(groups)
        for piece, rounded, scale in zip(groups.split(rows), integers.split(rows), scales.split(rows), strict=True):
            rounded.copy_((piece / scale.copy_(_scale(piece))).round_())
        self.table, self.scales = frozen(integers.view(table.shape)), frozen(scales.view(len(table), -1))

    def forward(self, token_ids: Tensor) -> Tensor:
        scales = embedding(token_ids, self.scales)
        return (embedding(token_ids, self.table).unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def _piece_rows(matrix: Tensor) -> int:
    """A meta tensor is one piece: it takes no memory, and each operation on it is slow."""
    return len(matrix) if matrix.is_meta else int(_PIECE_ELEMENTS // matrix.shape[1])


def _quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Without VNNI, a CPU adds adjacent products in 16 bits, so the sum of two adjacent weights must fit INT8."""
    scale = torch.maximum(_scale(weight), _scale(weight[:, ::2] + weight[:, 1::2]))
    return (weight / scale).round_().to(torch.int8), scale[:, 0]


def _scale(x: Tensor) -> Tensor:
    largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    return (largest.float() / 127).clamp(min=_TINY)


def _floored(squares: Tensor) -> Tensor:
    """Raises the smallest values, since a channel that is small in the samples may be large in another prompt."""
    return (squares + 0.3 * squares.median()).clamp(min=1e-12)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix
