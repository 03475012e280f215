"""A linear layer with its LoRA updates, unmerged: merging into BF16 weights would round small changes away."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_ALIGNMENT = 64  # columns. A GPU's matrix product works in tiles of this many, and wants rows that start on one.
_UPCAST_ELEMENTS = 1 << 22  # 16 MiB, which stays in a CPU's cache between the copy and the product


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Factors(NamedTuple):
    """One adapter's update to one layer is B(Ax). Its scale is part of B."""

    a: Tensor
    b: Tensor


class Projection(nn.Module):
    """All adapters' factors lie side by side, as if they were those of one adapter of a higher rank."""

    # Takes this layer's share from an adapter's tensors. `Weights` sets it, for a layer of a backbone.
    factors_in: Callable[[Mapping[str, Tensor]], Factors] | None = None

    def __init__(self, adapters: Sequence[Factors], dtype: torch.dtype, spare_rows: int = 0) -> None:
        super().__init__()
        self.lora_a = frozen(pad(torch.cat([each.a for each in adapters]), (0, 0, 0, spare_rows)).to(dtype))
        owners = [index for index, each in enumerate(adapters) for _ in range(len(each.a))] + [-1] * spare_rows
        self.owners = frozen(torch.tensor(owners, dtype=torch.int32, device=self.lora_a.device))  # of each row of A

    def reduce(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """Ax, and zeros in the columns of all but each token's own adapter. None stands for the only adapter."""
        reduced = linear(x, self.lora_a)
        # Not a product with the mask: another adapter's infinity would become NaN.
        return reduced if adapters is None else torch.where(adapters[:, None] == self.owners, reduced, 0)

    def scale_adapters(self, adapters: Collection[int], factor: float) -> None:
        is_chosen = torch.isin(self.owners, self.owners.new_tensor(list(adapters)))
        self.lora_a.data.mul_(torch.where(is_chosen, factor, 1.0)[:, None])

    def load_adapter(self, slot: int, tensors: Mapping[str, Tensor]) -> None:
        """Every adapter has the same rank."""
        assert self.factors_in
        factors = self.factors_in(tensors)
        if rank := len(factors.a):
            self._write(slice(slot * rank, (slot + 1) * rank), factors)

    def _write(self, ranks: slice, factors: Factors) -> None:
        self.lora_a.data[ranks], self.lora_b.data[:, ranks] = factors


class ConcatLoraProjection(Projection):
    """Wx + B(Ax) as [W B][x; Ax]: the update joins the base product's FP32 sum, and the output is written once."""

    def __init__(self, weight: Tensor, adapters: Sequence[Factors]) -> None:
        packed = _onednn_takes(weight)
        lora_b = torch.cat([each.b for each in adapters], dim=1)
        spare = 0 if packed else -lora_b.shape[1] % _ALIGNMENT
        super().__init__(adapters, weight.dtype, spare)
        concatenated = torch.cat([weight, pad(lora_b, (0, spare)).to(weight.dtype)], dim=1)
        self.weight = frozen(_packed(concatenated) if packed else concatenated)

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        x = self._with_reduced(x, adapters) if len(self.lora_a) else x.to(self.lora_a.dtype)
        return _onednn_linear(x, self.weight) if self.weight.is_mkldnn else linear(x, self.weight)

    def _with_reduced(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """[x; Ax]. One copy both rounds x to BF16 and puts it in place."""
        wide = self.lora_a.new_empty(len(x), x.shape[1] + len(self.lora_a))
        wide.as_strided(x.shape, wide.stride()).copy_(x)  # for a slice, Inductor would launch one more kernel
        _fill_reduced(wide, self.lora_a, None if adapters is None else adapters[:, None] != self.owners)
        return wide

    def _write(self, ranks: slice, factors: Factors) -> None:
        lora_b = self.weight.data[:, self.lora_a.shape[1] :]  # which raises if the matrix is packed
        self.lora_a.data[ranks], lora_b[:, ranks] = factors


class PackedBaseProjection(Projection):
    """Wx + B(Ax) on a CPU in BF16, for adapters that may be replaced. Packing B with W again would take seconds."""

    def __init__(self, weight: Tensor, adapters: Sequence[Factors]) -> None:
        super().__init__(adapters, weight.dtype)
        self.weight = frozen(_packed(weight))
        self.lora_b = frozen(torch.cat([each.b for each in adapters], dim=1).to(weight.dtype))

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return _onednn_takes(weight)

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        x = x.to(self.lora_a.dtype)
        output = _onednn_linear(x, self.weight)
        return output.addmm_(self.reduce(x, adapters), self.lora_b.T) if len(self.lora_a) else output


class UpcastProjection(Projection):
    """Wx + B(Ax) in FP32 arithmetic, with the base weights left in BF16."""

    def __init__(self, weight: Tensor, adapters: Sequence[Factors]) -> None:
        super().__init__(adapters, torch.float32)
        self.weight, self.lora_b = frozen(weight), frozen(torch.cat([each.b for each in adapters], dim=1))

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        output = upcast_linear(x, self.weight)
        return output.addmm_(self.reduce(x, adapters), self.lora_b.T) if len(self.lora_a) else output


@torch.library.custom_op("fev4b::fill_reduced", mutates_args=["wide"])  # type: ignore[untyped-decorator]
def _fill_reduced(wide: Tensor, lora_a: Tensor, is_foreign: Tensor | None) -> None:
    """Writes `reduce(x)` beside x in `wide`. It is a custom op because Inductor would otherwise copy x again."""
    x, reduced = wide.split([lora_a.shape[1], len(lora_a)], dim=1)
    torch.mm(x, lora_a.T, out=reduced)
    if is_foreign is not None:
        reduced.masked_fill_(is_foreign, 0)


def upcast_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear(x, weight.float())`, without ever holding all of `weight` in FP32."""
    outputs, inputs = weight.shape
    tokens = x.reshape(-1, inputs)
    output = x.new_empty(len(tokens), outputs)
    # torch's own product is MKL's. It is a tenth faster than oneDNN's with AVX2, but uses no AVX-512 on AMD's CPUs.
    by_onednn = x.is_cpu and torch.backends.cpu.get_cpu_capability() != "AVX2"
    rows = _UPCAST_ELEMENTS // inputs // _ALIGNMENT * _ALIGNMENT
    for narrow, columns in zip(weight.split(rows), output.split(rows, dim=-1), strict=True):
        wide = _scratch(x.device)[: narrow.numel()].view(narrow.shape).copy_(narrow)
        if by_onednn:
            columns.copy_(_onednn_linear(tokens, wide))
        else:
            torch.mm(tokens, wide.T, out=columns)
    return output.view(*x.shape[:-1], outputs)


def _onednn_takes(weight: Tensor) -> bool:
    return bool(weight.is_cpu and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _packed(weight: Tensor) -> Tensor:
    """oneDNN would otherwise rearrange the matrix at each call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    """Reused, because fresh memory costs a page fault for every 4 KiB."""
    with torch.inference_mode(False):  # vLLM calls from inside that mode and outside it
        return torch.empty(_UPCAST_ELEMENTS, dtype=torch.float32, device=device)
