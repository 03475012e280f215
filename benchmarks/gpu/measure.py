"""The stages of `python -m benchmarks.gpu`. Each prints as it ends, and frees the GPU for the next."""

import asyncio
import functools
import gc
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
from safetensors.torch import load_file

from benchmarks.gpu.graphed import GraphedBackbone
from benchmarks.load import print_table
from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.engine.child.proof import CORES_MAY_DIFFER, Proof
from fev4b_vllm.engine.interface import Prompt
from fev4b_vllm.errors import FastPathFailed
from tests.support import parity
from tests.support.backbone import load_backbone
from tests.support.package import FULL_WIDTH, MARKER, TEMPERATURE, TINY, build_overlay, build_package
from tests.support.reference import Reference

GIB = 1 << 30

Probabilities = list[list[float]]  # of each question
Times = dict[tuple[int, int], float]  # a step's seconds, by the tokens in a prompt and the prompts in the step


@dataclass(frozen=True)
class Sizes:
    device: str
    width: dict[str, Any]
    layers: int
    step_tokens: int
    requests: Sequence[dict[str, Any]]  # for parity
    lengths: Sequence[int]  # of the prompts that are timed alone. The first is also timed in packed steps.
    packed: Sequence[int]
    seconds: float  # for each timing
    overlays: int  # beside the released adapter, in the second round


REAL = Sizes("cuda", FULL_WIDTH, 32, 16384, parity.REQUESTS, [125, 512, 2000, 16000], [8, 32, 64], 2, 8)
REHEARSAL = Sizes("cpu", TINY, 2, 320, parity.REQUESTS[:3], [70, 170], [2], 0, 2)


def run(sizes: Sizes, profile: bool) -> bool:
    """Whether the numbers were right."""
    started = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        package = build_package(Path(scratch, "package"), sizes.width, sizes.layers, device=sizes.device)
        overlays = [build_overlay(package, Path(scratch, str(n)), seed=n) for n in range(1, sizes.overlays + 1)]
        prompts, expected, in_turn = _oracle(package, [package / "adapter", *overlays], sizes)
        _free_the_gpu()
        print("With the released adapter alone.", end=" ")
        right_alone, times = _ours(package, [], sizes, prompts, expected, profile)
        _free_the_gpu()
        print(f"With {len(overlays)} overlays beside it, which the prompts take in turn.", end=" ")
        right_mixed, mixed_times = _ours(package, overlays, sizes, prompts, in_turn, profile=False)
        shares = [[*step, f"{seconds / mixed_times[step]:.0%}"] for step, seconds in times.items()]
        print_table(["tokens", "prompts a step", "of one adapter's throughput"], shares)
        _free_the_gpu()
        _baseline(package, sizes, times)
    right = right_alone and right_mixed
    print(f"{'PASS' if right else 'FAIL'}, after {time.perf_counter() - started:.0f} s")
    return right


def _oracle(
    package: Path, adapters: list[Path], sizes: Sizes
) -> tuple[list[Prompt], list[Probabilities], list[Probabilities]]:
    """transformers and PEFT in FP32, on torch's operations alone: with the first adapter, and with each in turn."""
    reference = Reference(package, adapters[0], torch.float32, sizes.device)
    marker = reference.tokenizer.token_to_id(MARKER)
    prompts, expected = [], []
    for request in sizes.requests:
        ids = reference.encode(request)
        expected.append(reference.probabilities(request))
        markers = [position for position, token in enumerate(ids) if token == marker]
        prompts.append(Prompt(ids, markers, [list(range(len(options))) for options in expected[-1]]))
    in_turn = []
    for request, adapter in zip(sizes.requests, itertools.cycle(adapters), strict=False):
        reference.load_adapter(adapter)
        in_turn.append(reference.probabilities(request))
    return prompts, expected, in_turn


def _in_turn(prompts: Sequence[Prompt], overlays: int) -> list[Prompt]:
    return [replace(prompt, adapter=index % (1 + overlays)) for index, prompt in enumerate(prompts)]


def _ours(
    package: Path,
    overlays: list[Path],
    sizes: Sizes,
    prompts: list[Prompt],
    expected: list[Probabilities],
    profile: bool,
) -> tuple[bool, Times]:
    backbone = load_backbone(package, torch.bfloat16, sizes.device, overlays)
    readout = load_file(package / "checkpoint/readout.safetensors")["weight"].to(sizes.device)
    started = time.perf_counter()
    engine = GraphedBackbone(backbone, readout, BUCKETS, sizes.step_tokens)
    print(f"Compiled and captured {len(BUCKETS)} graphs in {time.perf_counter() - started:.0f} s\n", flush=True)
    has_parity = _parity(engine, _in_turn(prompts, len(overlays)), expected, sizes.step_tokens)
    is_proven = _proof(engine, sizes, len(overlays))

    rows, times = [], {}
    for tokens, count in [*((tokens, 1) for tokens in sizes.lengths), *((sizes.lengths[0], n) for n in sizes.packed)]:
        step = _in_turn([_random_prompt(tokens, seed) for seed in range(count)], len(overlays))
        seconds, peak = _timed(functools.partial(engine.score, step), sizes.seconds)
        rows.append([tokens, count, 1000 * seconds, count / seconds, count * tokens / seconds, peak / GIB])
        times[tokens, count] = seconds
    print("Ours, from token ids to logits on the host, without vLLM's scheduling or HTTP:\n")
    print_table(["tokens", "prompts a step", "median ms", "requests/s", "tokens/s", "peak GiB"], rows)
    free, total = torch.cuda.mem_get_info()
    print(f"In use on the card, with CUDA's context and the graphs: {(total - free) / GIB:.1f} GiB\n", flush=True)
    for tokens in (sizes.lengths[0], sizes.lengths[-1]) if profile else ():
        _profile(engine, tokens)
    return has_parity and is_proven, times


def _parity(engine: GraphedBackbone, prompts: list[Prompt], expected: list[Probabilities], step_tokens: int) -> bool:
    packed: list[list[Prompt]] = [[]]
    for prompt in prompts:
        if sum(len(each.token_ids) for each in (*packed[-1], prompt)) > step_tokens:
            packed.append([])
        packed[-1].append(prompt)
    rows = []
    for name, steps in {"alone": [[prompt] for prompt in prompts], "packed": packed}.items():
        found = [
            [(torch.tensor(options) / TEMPERATURE).softmax(0).tolist() for options in logits]
            for step in steps
            for logits in engine.score(step)
        ]
        rows.append([name, *parity.distances(found, expected)])
    print(f"Total variation from transformers + PEFT in FP32 (limits {parity.MEAN_LIMIT} and {parity.MAX_LIMIT}):\n")
    print_table(["prompts", "mean", "max"], rows)
    return all(mean <= parity.MEAN_LIMIT and worst <= parity.MAX_LIMIT for _, mean, worst in rows)


def _proof(engine: GraphedBackbone, sizes: Sizes, last_adapter: int) -> bool:
    subject, other = (_random_prompt(sizes.step_tokens, seed, options=255) for seed in (0, 1))
    subject = replace(subject, adapter=last_adapter)
    try:
        largest = asyncio.run(Proof(engine, subject, other, BUCKETS, sizes.step_tokens).run()).difference
    except FastPathFailed as failure:
        print(f"The server would fall back to the plain core: {failure}\n", flush=True)
        return False
    print(f"The start-up proof passes: the cores differ by {largest:.1%} (limit {CORES_MAY_DIFFER:.0%})\n", flush=True)
    return True


def _profile(engine: GraphedBackbone, tokens: int) -> None:
    with torch.profiler.profile() as profiler:
        engine.score([_random_prompt(tokens)])
    print(f"One prompt of {tokens} tokens:\n{profiler.key_averages().table('self_device_time_total', row_limit=20)}")


def _baseline(package: Path, sizes: Sizes, ours: Times) -> None:
    reference = Reference(package, package / "adapter", torch.bfloat16, sizes.device, kernels=True)

    def score(ids: list[int]) -> None:
        (reference.hidden_states(torch.tensor(ids, device=sizes.device))[-1] @ reference.readout.T).tolist()

    rows = []
    for tokens in sizes.lengths:
        seconds, peak = _timed(functools.partial(score, _random_prompt(tokens).token_ids), sizes.seconds)
        rows.append([tokens, 1000 * seconds, 1 / seconds, tokens / seconds, peak / GIB, seconds / ours[tokens, 1]])
    print("The reference's way: transformers in BF16 with fla's delta rule and an FP32 adapter, one at a time:\n")
    print_table(["tokens", "median ms", "requests/s", "tokens/s", "peak GiB", "times our latency"], rows)


def _random_prompt(tokens: int, seed: int = 0, options: int = 4) -> Prompt:
    return Prompt(random.Random(seed).choices(range(1000), k=tokens), [tokens - 10], [list(range(options))])


def _timed(call: Callable[[], object], seconds: float) -> tuple[float, int]:
    """The median time after a first call, and the most that torch's allocator held. `call` must wait for its result."""
    _free_the_gpu()
    call()
    times: list[float] = []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), torch.cuda.max_memory_reserved()


def _free_the_gpu() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
