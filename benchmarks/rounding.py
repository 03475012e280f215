"""How much room the start-up comparison has on trained weights: `python -m benchmarks.rounding [--model HUB_ID]`.

Fev's weights aren't at hand, and random ones hide what trained ones do. So the server's own comparison runs here on
SmolLM2, whose readout is the LM head's rows for 255 letter codes. Two valid BF16 roundings stand for the backends.
Then one of them gets each fault in turn. It exits with 1 if the valid pair is refused, or a fault is not.
"""

import argparse
import asyncio
import functools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks.load import print_table
from fev4b_vllm.api.schema import MAX_OPTIONS, Choice
from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.backbone.projection import upcast_linear
from fev4b_vllm.engine.child.parity import BACKENDS_MAY_DIFFER, ParityCheck, difference
from fev4b_vllm.engine.child.samples import Samples
from fev4b_vllm.engine.interface import Logits, Parity
from fev4b_vllm.errors import FastPathFailed
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.prompt.text import PromptBuilder
from fev4b_vllm.settings import ModelSettings

FAULTS = ["the other mask", "read one token early", "frozen positions", "a layer left out", "prompts joined"]


def _bf16_product(layer: nn.Linear, x: Tensor) -> Tensor:
    """BF16 in and out, with FP32 sums, as on a GPU. torch's own is slow on a CPU without BF16 instructions."""
    return upcast_linear(x.bfloat16().float(), layer.weight).bfloat16().to(x.dtype)


def trained_model(hub_id: str) -> tuple[nn.Module, Tensor, PromptBuilder]:
    """A chat model's backbone, the LM head's rows for its 255 letter codes, and its prompt encoder."""
    described = load_model(ModelSettings(model=hub_id))
    builder = builder_for(described)
    whole = AutoModelForCausalLM.from_pretrained(described.weights_dir, dtype=torch.bfloat16)
    widest = Choice(type="choice", criteria=dict.fromkeys(map(str, range(MAX_OPTIONS))))
    return whole.model, whole.lm_head.weight.data[builder.build("", [widest]).rows[0]].float(), builder


class TwoRoundings:
    """ "Reference" rounds to BF16 after each operation. "Fused" rounds only around the matrix products."""

    def __init__(self, hub_id: str) -> None:
        self._model, self._readout, builder = trained_model(hub_id)
        self._samples = Samples(builder)
        for layer in self._model.modules():
            if isinstance(layer, nn.Linear):
                layer.forward = functools.partial(_bf16_product, layer)
        self._fault: str | None = None
        self._fused_logits: dict[tuple[int, ...], Logits] = {}
        self.pairs: list[tuple[Logits, Logits]] = []  # reference and fused, of each comparison

    def compare(self, largest_bucket: int, fault: str | None = None) -> Parity:
        self._fault, self._fused_logits, self.pairs = fault, {}, []
        longest = largest_bucket + 256
        subject, other = (make(longest) for make in (self._samples.subject, self._samples.neighbour))
        buckets = [bucket for bucket in BUCKETS if bucket <= largest_bucket]
        return asyncio.run(ParityCheck(self, subject, other, buckets, longest).run())

    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
        scored, earlier = [], []
        for prompt in prompts:
            reads = [len(earlier) + position for position in prompt.positions]
            scored.append(self._fused(earlier + prompt.token_ids, reads))
            if self._fault == "prompts joined":
                earlier += prompt.token_ids
        return scored

    async def score_directly(self, prompt: Prompt, fused: bool) -> Logits:
        if fused:
            return self._fused(prompt.token_ids, prompt.positions)
        reference = self._logits(prompt.token_ids, prompt.positions, torch.bfloat16)
        if fused_logits := self._fused_logits.get(tuple(prompt.token_ids)):
            self.pairs.append((reference, fused_logits))
        return reference

    def _fused(self, token_ids: list[int], reads: list[int]) -> Logits:
        logits = self._fused_logits[tuple(token_ids)] = self._logits(token_ids, reads, torch.float32, self._fault)
        return logits

    @torch.inference_mode()
    def _logits(self, token_ids: list[int], reads: list[int], dtype: torch.dtype, fault: str | None = None) -> Logits:
        model, tokens = self._model, len(token_ids)
        stream = model.embed_tokens(torch.tensor([token_ids])).to(dtype)
        positions = torch.arange(tokens)[None] * (fault != "frozen positions")
        rotation = model.rotary_emb(stream, positions)
        mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool) if fault == "the other mask" else None
        for index, layer in enumerate(model.layers):
            if fault != "a layer left out" or index != len(model.layers) // 2:
                stream = layer(stream, attention_mask=mask, position_embeddings=rotation)
        at = torch.tensor(reads) - int(fault == "read one token early")
        return (model.norm(stream[0, at]).bfloat16().float() @ self._readout.T).tolist()


def uncentred_difference(expected: Logits, found: Logits) -> float:
    """As `difference`, but a shift that is common to all logits counts too."""
    errors = torch.tensor(found) - torch.tensor(expected)
    return (errors.square().mean() / torch.tensor(expected).var(1, correction=0).mean()).sqrt().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-style chat model")
    parser.add_argument("--largest-bucket", type=int, default=BUCKETS[-1], help="lower it for a shorter run")
    arguments = parser.parse_args()
    roundings = TwoRoundings(arguments.model)
    roundings.compare(arguments.largest_bucket)
    rows = []
    for name, measure in {"as the server counts": difference, "with the common shift": uncentred_difference}.items():
        found = [measure(*pair) for pair in roundings.pairs]
        rows.append([name, len(found), f"{min(found):.1%}", f"{max(found):.1%}", f"{BACKENDS_MAY_DIFFER:.0%}"])
    print_table(["two valid roundings", "comparisons", "least", "largest", "limit"], rows)

    findings = {}
    for fault in FAULTS:
        try:
            roundings.compare(arguments.largest_bucket, fault)
        except FastPathFailed as failure:
            findings[fault] = str(failure)
    print_table(["fault", "finding"], [[fault, findings.get(fault, "NOT CAUGHT")] for fault in FAULTS])
    return 0 if len(findings) == len(FAULTS) else 1


if __name__ == "__main__":
    sys.exit(main())
