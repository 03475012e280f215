"""A round on the shipped backbone in CUDA graphs, for a machine without vLLM."""

import asyncio
import functools
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from safetensors.torch import load_file

from benchmarks.gpu.graphed import GraphedBackbone
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.stage import GIB, Probabilities, Round, Times, has_parity, print_memory_in_use, random_prompt, timed
from benchmarks.load import print_table
from fev4b_vllm.backbone.fused import FusedBackend
from fev4b_vllm.backbone.layout import BUCKETS, TUNING_TOKENS
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.engine.child.parity import ParityCheck
from fev4b_vllm.errors import FastPathFailed
from fev4b_vllm.prompt import Prompt
from tests.support.backbone import load_backbone
from tests.support.package import TEMPERATURE


def measure_backbone(this: Round, profile: bool = False) -> tuple[bool, Times]:
    sizes, overlays = this.sizes, len(this.overlays)
    backbone = load_backbone(this.package, torch.bfloat16, sizes.device, this.overlays)
    readout = load_file(this.package / "checkpoint/readout.safetensors")["weight"].to(sizes.device)
    started = time.perf_counter()
    _tune_and_profile(backbone, sizes)
    engine = GraphedBackbone(backbone, readout, BUCKETS, sizes.step_tokens)
    print(f"Compiled and captured {len(BUCKETS)} graphs in {time.perf_counter() - started:.0f} s\n")
    is_right = has_parity(_answers(engine, _in_turn(this.prompts, overlays), sizes.step_tokens), this.expected)
    backends_agree = _parity_check(engine, sizes, overlays)

    rows, times = [], {}
    for tokens, count in sizes.loads:
        step = _in_turn([random_prompt(tokens, seed) for seed in range(count)], overlays)
        seconds, peak = timed(functools.partial(engine.score, step), sizes.seconds)
        rows.append([tokens, count, 1000 * seconds, count / seconds, count * tokens / seconds, peak / GIB])
        times[tokens, count] = seconds
    print("The backbone, from token ids to logits on the host, without vLLM's scheduling or HTTP:\n")
    print_table(["tokens", "prompts a step", "median ms", "requests/s", "tokens/s", "peak GiB"], rows)
    print_memory_in_use()
    for tokens in (sizes.lengths[0], sizes.lengths[-1]) if profile else ():
        _profile(engine, tokens)
    return is_right and backends_agree, times


@torch.inference_mode()
def _tune_and_profile(backbone: Backbone, sizes: Sizes) -> None:
    """The server's first prompt, and then the inputs of vLLM's profiling step: every token is at position 0."""
    backbone.run_alone([0] * min(TUNING_TOKENS, sizes.step_tokens), FusedBackend)
    zeros = backbone.step_of([[0]] * sizes.step_tokens)
    seconds, peak = timed(lambda: backbone(*zeros, FusedBackend)[0, 0].item(), seconds=0)
    print(f"vLLM's profiling step of {sizes.step_tokens} tokens takes {seconds:.2f} s and {peak / GIB:.1f} GiB")


def _in_turn(prompts: Sequence[Prompt], overlays: int) -> list[Prompt]:
    return [replace(prompt, adapter=index % (1 + overlays)) for index, prompt in enumerate(prompts)]


def _answers(engine: GraphedBackbone, prompts: list[Prompt], step_tokens: int) -> dict[str, list[Probabilities]]:
    packed: list[list[Prompt]] = [[]]
    for prompt in prompts:
        if sum(len(each.token_ids) for each in (*packed[-1], prompt)) > step_tokens:
            packed.append([])
        packed[-1].append(prompt)
    return {
        name: [
            [(torch.tensor(options) / TEMPERATURE).softmax(0).tolist() for options in logits]
            for step in steps
            for logits in engine.score(step)
        ]
        for name, steps in {"alone": [[prompt] for prompt in prompts], "packed": packed}.items()
    }


def _parity_check(engine: GraphedBackbone, sizes: Sizes, last_adapter: int) -> bool:
    subject, other = (random_prompt(sizes.step_tokens, seed, options=255) for seed in (0, 1))
    subject = replace(subject, adapter=last_adapter)
    try:
        found = asyncio.run(ParityCheck(engine, subject, other, BUCKETS, sizes.step_tokens).run())
    except FastPathFailed as failure:
        print(f"The server would fall back to the reference backend: {failure}\n")
        return False
    print(
        f"The start-up parity check passes: the backends differ by {found.difference:.1%} (limit {found.limit:.0%}), "
        f"and identical runs by {found.noise:.3%}\n"
    )
    return True


def _profile(engine: GraphedBackbone, tokens: int) -> None:
    with torch.profiler.profile() as profiler:
        engine.score([random_prompt(tokens)])
    print(f"One prompt of {tokens} tokens:\n{profiler.key_averages().table('self_device_time_total', row_limit=20)}")
