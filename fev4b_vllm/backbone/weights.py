"""Hands each module its tensors: checked against the config, cut to this rank's share, and on the device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from fev4b_vllm.backbone.projection import ConcatLoraProjection, Factors, PackedBaseProjection, UpcastProjection

Stored = TypeVar("Stored")

_TEXT = "language_model."


class WeightsError(ValueError):
    """The tensors aren't those that the config describes."""


def text_tensors(checkpoint: Iterable[tuple[str, Stored]]) -> dict[str, Stored]:
    """The text backbone's entries under their bare names. The vision tower's are left out."""
    return {name.removeprefix(_TEXT): each for name, each in checkpoint if name.startswith(_TEXT)}


@dataclass(frozen=True)
class Heads:
    """A run of a tensor's rows or columns, which tensor parallelism may cut only between heads."""

    count: int
    size: int = 1

    @property
    def width(self) -> int:
        return self.count * self.size


def unquantized_projection(base: Tensor, adapters: Sequence[Factors], head_size: int, dtype: torch.dtype) -> nn.Module:
    return UpcastProjection(base, adapters) if dtype == torch.float32 else ConcatLoraProjection(base, adapters)


def replaceable_projection(base: Tensor, adapters: Sequence[Factors], head_size: int, dtype: torch.dtype) -> nn.Module:
    """One that `load_adapter` can write to."""
    if dtype == torch.bfloat16 and PackedBaseProjection.suits(base):
        return PackedBaseProjection(base, adapters)
    return unquantized_projection(base, adapters, head_size, dtype)


@dataclass(frozen=True)
class Weights:
    """The text backbone's tensors and each adapter's, under names such as `layers.0.mlp.up_proj.lora_A.weight`."""

    tensors: Mapping[str, Tensor]
    adapters: Sequence[Mapping[str, Tensor]]
    lora_scale: float
    device: torch.device
    dtype: torch.dtype  # of the arithmetic. Matrices are stored in BF16 either way.
    tp_rank: int = 0
    tp_size: int = 1
    projection: Callable[[Tensor, Sequence[Factors], int, torch.dtype], nn.Module] = unquantized_projection
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def whole(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        name = self.prefix + name
        if name not in self.tensors:
            raise WeightsError(f"lacks the tensor {name}")
        if self.tensors[name].shape != shape:
            raise WeightsError(f"holds {name} as {tuple(self.tensors[name].shape)}, where its config needs {shape}")
        self.taken.add(name)
        return self.tensors[name].to(self.device, dtype, copy=True)  # a copy, so that the mapped file can be closed

    def rows(self, name: str, runs: list[Heads], *rest: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """This rank's rows of each run."""
        widths = [run.width for run in runs]
        parts = self.whole(name, sum(widths), *rest, dtype=dtype).split(widths)
        return torch.cat([part[self._share(run)] for part, run in zip(parts, runs, strict=True)])

    def local_width(self, run: Heads) -> int:
        return max(1, run.count // self.tp_size) * run.size

    def column_parallel(self, inputs: int, **outputs: list[Heads]) -> nn.Module:
        """The named linear layers as one, with this rank's share of each one's outputs, side by side."""
        bases = [self.rows(f"{name}.weight", runs, inputs, dtype=torch.bfloat16) for name, runs in outputs.items()]
        return self._adapted(torch.cat(bases), 1, lambda adapter: adapter._column_parallel_factors(inputs, outputs))

    def row_parallel(self, name: str, inputs: Heads, outputs: int) -> nn.Module:
        """A linear layer on this rank's share of the inputs. The ranks' results add up to the whole."""
        base = self.whole(f"{name}.weight", outputs, inputs.width, dtype=torch.bfloat16)
        share = base[:, self._share(inputs)].contiguous()
        return self._adapted(share, inputs.size, lambda adapter: adapter._row_parallel_factors(name, inputs, outputs))

    def require_all_taken(self) -> None:
        if unused := set(self.tensors).union(*self.adapters) - self.taken:
            raise WeightsError(f"holds the tensor {min(unused)}, which its config has no place for")

    def _adapted(self, base: Tensor, head_size: int, cut: Callable[[Self], Factors]) -> nn.Module:
        bare = replace(self, tensors={}, adapters=())  # the projection outlives the mapped files

        def factors_in(tensors: Mapping[str, Tensor]) -> Factors:
            return cut(replace(bare, tensors=tensors))

        # A checkpoint without an adapter gets one empty adapter.
        projection = self.projection(base, list(map(factors_in, self.adapters or [{}])), head_size, self.dtype)
        projection.factors_in = factors_in
        return projection

    def _column_parallel_factors(self, inputs: int, outputs: Mapping[str, list[Heads]]) -> Factors:
        lora_as, lora_bs = [], []
        for name, runs in outputs.items():
            if lora_rank := self._lora_rank(name):
                lora_as.append(self.whole(f"{name}.lora_A.weight", lora_rank, inputs))
                lora_bs.append(self.rows(f"{name}.lora_B.weight", runs, lora_rank))
            else:
                lora_as.append(self._empty(0, inputs))
                lora_bs.append(self._empty(sum(map(self.local_width, runs)), 0))
        return Factors(torch.cat(lora_as), torch.block_diag(*lora_bs) * self.lora_scale)

    def _row_parallel_factors(self, name: str, inputs: Heads, outputs: int) -> Factors:
        lora_a, lora_b = self._empty(0, inputs.width), self._empty(outputs, 0)
        if lora_rank := self._lora_rank(name):
            lora_a = self.whole(f"{name}.lora_A.weight", lora_rank, inputs.width)
            lora_b = self.whole(f"{name}.lora_B.weight", outputs, lora_rank)
        return Factors(lora_a[:, self._share(inputs)], lora_b * self.lora_scale)

    def _share(self, run: Heads) -> slice:
        first = self.tp_rank * run.count // self.tp_size  # with more ranks than heads, adjacent ranks share a head
        return slice(first * run.size, first * run.size + self.local_width(run))

    def _lora_rank(self, name: str) -> int:
        return len(self.tensors.get(f"{self.prefix}{name}.lora_A.weight", ()))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)
