"""What INT8 does to a trained model's answers: `python -m benchmarks.int8 REQUESTS.jsonl [--model HUB_ID]`.

Fev's weights aren't at hand, and random ones have no outliers, so they would make any recipe look good. So the
server's own INT8 layers, calibrated on its own samples, replace those of a Llama-style chat model. Each request's first
question, which must be a choice, is asked. It exits with 1 if the server would refuse its own recipe on this model.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.load import print_table
from benchmarks.rounding import trained_model
from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.backbone.int8 import Int8Embeddings, Int8Projection
from fev4b_vllm.backbone.projection import Factors, UpcastProjection
from fev4b_vllm.backbone.quantized import RecordingProjection
from fev4b_vllm.engine.child.drift import drift_between, is_gross
from fev4b_vllm.engine.child.samples import Samples
from fev4b_vllm.engine.interface import Drift, Logits
from fev4b_vllm.prompt import Prompt


class PlainInt8(Int8Projection):
    """With neither smoothing nor rotation."""

    def __init__(self, weight: Tensor, adapters: Sequence[Factors]) -> None:
        columns = weight.float().norm(dim=0, keepdim=True)  # inputs of this size need no smoothing
        super().__init__(weight, adapters, columns, 1, torch.float32)

    def _rotate(self, x: Tensor) -> Tensor:
        return x * len(self.hadamard) ** 0.5


class Joined:
    """Takes the place of linear layers that share their input, with one projection, as our backbone does."""

    def __init__(self, layers: Sequence[nn.Linear], head_size: int = 1) -> None:
        self.weight, self.head_size = torch.cat([each.weight.data for each in layers]), head_size
        self.adapters = [Factors(torch.empty(0, self.weight.shape[1]), torch.empty(len(self.weight), 0))]
        self.projection: nn.Module = UpcastProjection(self.weight, self.adapters)
        self._widths = [each.out_features for each in layers]
        for index, layer in enumerate(layers):
            layer.weight, layer.forward = None, lambda x, index=index: self._part(x, index)

    def _part(self, x: Tensor, index: int) -> Tensor:
        if index == 0:
            self._parts = self.projection(x[0], None).float()[None].split(self._widths, dim=2)
        return self._parts[index]


class TrainedModel:
    def __init__(self, hub_id: str) -> None:
        self._model, self._readout, self.builder = trained_model(hub_id)
        self._embed, self._joined = self._model.embed_tokens, []
        for layer in self._model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            self._joined += [
                Joined([attention.q_proj, attention.k_proj, attention.v_proj]),
                Joined([attention.o_proj], attention.head_dim),
                Joined([mlp.gate_proj, mlp.up_proj]),
                Joined([mlp.down_proj]),
            ]

    def quantize(self, dtype: torch.dtype) -> None:
        self._embed, calibration = self._model.embed_tokens, Samples(self.builder).calibration()
        self._replace(lambda each: RecordingProjection(each.weight, each.adapters, each.head_size, dtype))
        self.logits(calibration)
        self._replace(lambda each: each.projection.quantized(sum(len(prompt.token_ids) for prompt in calibration)))
        self._embed = Int8Embeddings(self._model.embed_tokens.weight.data)

    def quantize_plainly(self) -> None:
        self._replace(lambda each: PlainInt8(each.weight, each.adapters))

    @torch.no_grad()
    def logits(self, prompts: Sequence[Prompt]) -> Logits:
        logits = []
        for prompt in prompts:
            embedded = self._embed(torch.tensor(prompt.token_ids)).float()[None]
            hidden = self._model(inputs_embeds=embedded, use_cache=False).last_hidden_state
            logits += (hidden[0, prompt.positions] @ self._readout.T).tolist()
        return logits

    def _replace(self, projection: Callable[[Joined], nn.Module]) -> None:
        for each in self._joined:
            each.projection = projection(each)


def drifts(model: TrainedModel, requests: Sequence[Prompt]) -> dict[tuple[str, str], Drift]:
    """For each recipe, on the requests and on the probes of the server's start."""
    recipes = {
        "ours": lambda: model.quantize(torch.float32),
        "ours, with BF16 around it": lambda: model.quantize(torch.bfloat16),
        "plain": model.quantize_plainly,
    }
    prompts = {"requests": requests, "the start's samples": Samples(model.builder).probes()}
    exact = {name: model.logits(each) for name, each in prompts.items()}
    found = {}
    for recipe, quantize in recipes.items():
        quantize()
        for name, each in prompts.items():
            options = [len(rows) for prompt in each for rows in prompt.rows]
            found[recipe, name] = drift_between(exact[name], model.logits(each), options, temperature=1)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("requests", type=Path, help="lines of JSON, each with a state and questions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--limit", type=int, default=48, help="of requests")
    arguments = parser.parse_args()
    model, prompts = TrainedModel(arguments.model), []
    for row in map(json.loads, itertools.islice(arguments.requests.read_text().splitlines(), arguments.limit)):
        request = validate_request({"state": row["state"], "questions": row["questions"]})
        prompts.append(model.builder.build(request.state, list(request.questions.values())[:1]))
    found = drifts(model, prompts)
    rows = [
        [*case, drift.questions, f"{drift.mean:.3f}", f"{drift.largest:.3f}", f"{drift.logits:.1%}", is_gross(drift)]
        for case, drift in found.items()
    ]
    print_table(["recipe", "on", "questions", "mean distance", "largest", "logits", "gross"], rows)
    return int(any(is_gross(drift) for (recipe, _), drift in found.items() if recipe != "plain"))


if __name__ == "__main__":
    sys.exit(main())
