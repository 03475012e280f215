"""What the stages of `python -m benchmarks.gpu` share."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.sizes import Sizes
from benchmarks.load import print_table
from fev4b_vllm.prompt import Prompt
from tests.support import parity

GIB = 1 << 30

Probabilities = list[list[float]]  # of each question
Times = dict[tuple[int, int], float]  # for each of `Sizes.loads`, the seconds in which that many prompts are answered


@dataclass(frozen=True)
class Round:
    """One model to start and measure. The requests take its adapters in turn."""

    sizes: Sizes
    package: Path
    overlays: list[Path]
    prompts: list[Prompt]  # of `sizes.requests`
    expected: list[Probabilities]


def has_parity(found: Mapping[str, Iterable[Probabilities]], expected: list[Probabilities], int8: bool = False) -> bool:
    """`found` has the answers for each way in which the requests were sent."""
    rows = [[name, *parity.distances(answers, expected)] for name, answers in found.items()]
    mean_limit, max_limit = (limit * (3 if int8 else 1) for limit in (parity.MEAN_LIMIT, parity.MAX_LIMIT))
    print(f"Total variation from transformers + PEFT in FP32 (limits {mean_limit:g} and {max_limit:g}):\n")
    print_table(["prompts", "mean", "max"], rows)
    return all(mean <= mean_limit and worst <= max_limit for _, mean, worst in rows)


def random_prompt(tokens: int, seed: int = 0, options: int = 4) -> Prompt:
    return Prompt(random.Random(seed).choices(range(1000), k=tokens), [tokens - 10], [list(range(options))])


def timed(call: Callable[[], object], seconds: float) -> tuple[float, int]:
    """The median time after a first call, and the most that torch's allocator held. `call` must wait for its result."""
    free_the_gpu()
    call()
    times: list[float] = []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), torch.cuda.max_memory_reserved()


def print_memory_in_use() -> None:
    free, total = torch.cuda.mem_get_info()
    print(f"In use on the card, with CUDA's contexts and the graphs: {(total - free) / GIB:.1f} GiB\n")


def free_the_gpu() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
