"""The stages of `python -m benchmarks.gpu`, in order. Each prints as it ends, and frees the GPU for the next."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton

from benchmarks.gpu.backbone import measure_backbone
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.stage import GIB, Round, Times, free_the_gpu, random_prompt, timed
from benchmarks.load import print_table
from fev4b_vllm.errors import StartupError
from fev4b_vllm.prompt import Prompt
from tests.support.package import MARKER, TEMPERATURE, build_overlay, build_package
from tests.support.reference import Reference

Measure = Callable[[Round], tuple[bool, Times]]  # whether the numbers were right, and the times


def run(sizes: Sizes, scratch: Path, server: Measure | None, profile: bool, deadline: float) -> bool:
    """Whether the numbers were right. Without `server`, it measures the backbone. `deadline` is `time.monotonic`'s."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    package = build_package(scratch / "package", sizes.width, sizes.layers, device=sizes.device)
    overlays = [build_overlay(package, scratch / str(n), TEMPERATURE, seed=n) for n in range(1, sizes.overlays + 1)]
    alone, mixed = _rounds(sizes, package, overlays)
    free_the_gpu()

    print("With the released adapter alone.")
    started = time.monotonic()
    try:
        right_alone, times = server(alone) if server else measure_backbone(alone, profile)
    except StartupError as error:
        print(f"\n{error} The backbone alone is measured in its place.")
        measure_backbone(alone)
        return False
    round_seconds = time.monotonic() - started
    free_the_gpu()
    _baseline(package, sizes, times)
    free_the_gpu()

    if time.monotonic() + round_seconds > deadline:
        print("The round with overlays is LEFT OUT, since it wouldn't end in time. Raise --minutes to get it.\n")
        return right_alone
    print(f"With {len(overlays)} overlays beside it, which the prompts take in turn.")
    right_mixed, mixed_times = (server or measure_backbone)(mixed)
    shares = [[*load, f"{seconds / mixed_times[load]:.0%}"] for load, seconds in times.items()]
    print_table(["tokens", "prompts at once", "of one adapter's throughput"], shares)
    return right_alone and right_mixed


def _rounds(sizes: Sizes, package: Path, overlays: list[Path]) -> tuple[Round, Round]:
    """With what transformers and PEFT answer in FP32, on torch's operations alone."""
    reference = Reference(package, package / "adapter", torch.float32, sizes.device)
    marker = reference.tokenizer.token_to_id(MARKER)
    prompts, expected = [], []
    for request in sizes.requests:
        ids = reference.encode(request)
        expected.append(reference.probabilities(request))
        markers = [position for position, token in enumerate(ids) if token == marker]
        prompts.append(Prompt(ids, markers, [list(range(len(options))) for options in expected[-1]]))
    in_turn = []
    for request, adapter in zip(sizes.requests, itertools.cycle([package / "adapter", *overlays]), strict=False):
        reference.load_adapter(adapter)
        in_turn.append(reference.probabilities(request))
    return Round(sizes, package, [], prompts, expected), Round(sizes, package, overlays, prompts, in_turn)


def _baseline(package: Path, sizes: Sizes, ours: Times) -> None:
    reference = Reference(package, package / "adapter", torch.bfloat16, sizes.device, kernels=True)

    def score(ids: list[int]) -> None:
        (reference.hidden_states(torch.tensor(ids, device=sizes.device))[-1] @ reference.readout.T).tolist()

    rows = []
    for tokens in sizes.lengths:
        seconds, peak = timed(functools.partial(score, random_prompt(tokens).token_ids), sizes.seconds)
        rows.append([tokens, 1000 * seconds, 1 / seconds, tokens / seconds, peak / GIB, seconds / ours[tokens, 1]])
    print("The reference's way, without HTTP: transformers in BF16 with fla and an FP32 adapter, one at a time:\n")
    print_table(["tokens", "median ms", "requests/s", "tokens/s", "peak GiB", "times our latency"], rows)
