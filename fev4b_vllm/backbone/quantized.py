"""Quantizes a backbone while it loads, so that the device never holds more than one layer in BF16."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.backbone.int8 import Int8Embeddings, Int8Projection
from fev4b_vllm.backbone.model import AllReduce, Backbone, Layer
from fev4b_vllm.backbone.projection import Factors, UpcastProjection
from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.backbone.tags import is_read, tagged
from fev4b_vllm.backbone.weights import Weights

INT8_TOKEN_CHUNK = 2048  # tokens at a time, since the products' sums take twice the memory of BF16


class RecordingProjection(UpcastProjection):
    """Keeps its inputs, from which its INT8 form learns the magnitude of each channel."""

    def __init__(self, weight: Tensor, adapters: Sequence[Factors], head_size: int, dtype: torch.dtype) -> None:
        super().__init__(weight, adapters)
        self._adapters, self._head_size, self._dtype = adapters, head_size, dtype
        self._inputs: list[Tensor] = []

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        self._inputs.append(x)
        return super().forward(x.float(), adapters).to(self._dtype)

    def quantized(self, tokens: int) -> Int8Projection:
        """Calibrates on the first `tokens` inputs. A backbone on meta tensors, built only to be sized, has none."""
        samples = torch.cat(self._inputs)[:tokens] if self._inputs else self.weight
        quantized = Int8Projection(self.weight.data, self._adapters, samples, self._head_size, self._dtype)
        quantized.factors_in = self.factors_in
        return quantized


class Int8Backbone(Backbone):
    """Each layer runs once before it is quantized, on the `calibration` prompts and the tagged `probes`.

    `unquantized_states` then holds the final hidden states at the probes' reads, the baseline for measuring drift.
    """

    token_chunk = INT8_TOKEN_CHUNK

    def __init__(
        self,
        config: BackboneConfig,
        weights: Weights,
        all_reduce: AllReduce = lambda share: share,
        calibration: Sequence[list[int]] = (),
        probes: Sequence[list[int]] = (),
    ) -> None:
        # Tag every calibration token as read, since the last layer runs only on read tokens.
        self._prompts = [tagged(prompt, 0, range(len(prompt))) for prompt in calibration] + list(probes)
        self._calibration_tokens = sum(map(len, calibration))
        super().__init__(config, replace(weights, projection=RecordingProjection), all_reduce)

    def load(self, layers: Iterator[Layer]) -> None:
        quantizing = self._quantizing(layers)
        if self.device.type == "meta":
            list(quantizing)
        else:
            tagged_ids, positions, padding = self.step_of(self._prompts)
            states = self.run(quantizing, tagged_ids, ReferenceBackend(tagged_ids, positions, padding))
            self.unquantized_states = states[is_read(tagged_ids).nonzero()[self._calibration_tokens :, 0]]

    def _quantizing(self, layers: Iterator[Layer]) -> Iterator[Layer]:
        """Each layer is quantized when the next one is asked for."""
        self.embeddings = Int8Embeddings(self.embeddings.table.data)
        for layer in layers:
            yield layer
            self.layers.append(quantize(layer, self._calibration_tokens))


def quantize(model: nn.Module, tokens: int) -> nn.Module:
    for name, module in list(model.named_modules()):
        if isinstance(module, RecordingProjection):
            model.set_submodule(name, module.quantized(tokens))
    return model
