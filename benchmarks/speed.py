"""Three ways to run Fev, side by side: `python -m benchmarks.speed [--model-dir PACKAGE] [engine flags]`.

(a) transformers and PEFT, as the reference server runs them: BF16, the unmerged FP32 adapter, one request at a time
(b) our engine without HTTP, given token ids
(c) our server, over HTTP
"""

import argparse
import asyncio
import functools
import itertools
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.load import MIB, Pool, print_table, resident_bytes, sized_request
from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.cli.flags import add_flags, given, read_flags
from fev4b_vllm.engine.client import EngineProcess
from fev4b_vllm.model.files import weight_shapes
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.model.spec import Model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.tools.timing import Peak, Run, closed_loop
from tests.support.package import FULL_WIDTH, build_package
from tests.support.server import PATIENT, REAL, Server, post_bytes

CUDA = torch.cuda.is_available()

Case = tuple[dict[str, Any], Prompt]
System = tuple[int, Callable[[Case], Awaitable[object]]]  # the process to weigh, and one request


@asynccontextmanager
async def transformers_baseline(model: Model, arguments: argparse.Namespace) -> AsyncIterator[System]:
    from tests.support.reference import Reference

    package = model.weights_dir.parent
    reference = Reference(package, package / "adapter", torch.bfloat16, "cuda" if CUDA else "cpu", kernels=CUDA)
    one_at_a_time = asyncio.Lock()

    async def call(case: Case) -> None:
        async with one_at_a_time:
            await asyncio.sleep(0)  # the other clients join the line
            reference.probabilities(case[0])

    yield os.getpid(), call


@asynccontextmanager
async def bare_engine(model: Model, arguments: argparse.Namespace) -> AsyncIterator[System]:
    engine = EngineProcess(model, read_flags(EngineSettings, arguments))
    try:
        await engine.start()
        yield os.getpid(), lambda case: engine.score([case[1]])
    finally:
        await engine.close()


@asynccontextmanager
async def http_server(model: Model, arguments: argparse.Namespace) -> AsyncIterator[System]:
    flags = list(PATIENT)
    for name, value in given(EngineSettings, arguments).items():
        flag = name.replace("_", "-")
        flags.append(f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}")
    with Server(REAL, "--model-dir", model.weights_dir.parent, *flags, start_seconds=3600) as server:
        pool = Pool(server.port)

        async def call(case: Case) -> None:
            await pool.succeed(post_bytes(case[0]))

        yield server.process.pid, call
        pool.close()


SYSTEMS = {"a": transformers_baseline, "b": bare_engine, "c": http_server}


def gpu_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) * MIB


def host_system(name: str, model: Model, arguments: argparse.Namespace, pipe: Connection) -> None:
    """Keeps one system loaded, and times each (case, clients, seconds) that it is sent."""

    async def run() -> None:
        async with SYSTEMS[name](model, arguments) as (pid, call):
            pipe.send("loaded")
            while job := await asyncio.to_thread(pipe.recv):
                case, clients, seconds = job
                with Peak(gpu_bytes if CUDA else lambda: resident_bytes(pid), 0.5) as memory:
                    timed = await closed_loop(functools.partial(call, case), clients, seconds)
                pipe.send((timed, memory.value))

    asyncio.run(run())


@contextmanager
def loaded(name: str, model: Model, arguments: argparse.Namespace) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=host_system, args=(name, model, arguments, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
        ours.send(None)
    finally:
        ours.close()
        process.join()


def measure(model: Model, cases: list[Case], arguments: argparse.Namespace) -> dict[str, dict[Any, tuple[Run, float]]]:
    results: dict[str, dict[Any, tuple[Run, float]]] = {name: {} for name in arguments.systems}
    # A shared CPU's speed drifts, so there the systems take turns in each row. A GPU may hold only one.
    for group in arguments.systems if CUDA else [arguments.systems]:
        with ExitStack() as stack:
            pipes = {name: stack.enter_context(loaded(name, model, arguments)) for name in group}
            for (index, case), clients, name in itertools.product(
                enumerate(cases), ["first", *arguments.clients], group
            ):
                pipes[name].send((case, 1, 0) if clients == "first" else (case, clients, arguments.seconds))
                results[name][index, clients] = pipes[name].recv()
    return results


def matrix_rate() -> float:
    """The best FLOP/s of one device on a product in the shape of Fev's MLP. On some CPUs, that is in FP32."""
    return max(map(_matrix_rate_in, (torch.bfloat16, torch.float32)))


def _matrix_rate_in(dtype: torch.dtype) -> float:
    device = "cuda" if CUDA else "cpu"
    x, weight = (torch.randn(rows, 2560, device=device).to(dtype) for rows in (8192 if CUDA else 2048, 9216))
    best = 0.0
    for _ in range(10):
        started = time.perf_counter()
        repeats = 50 if CUDA else 1
        for _ in range(repeats):
            product = torch.nn.functional.linear(x, weight)
        product[0, 0].item()
        best = max(best, repeats * 2 * len(x) * weight.numel() / (time.perf_counter() - started))
    return best


def request_flops(shapes: dict[str, list[int]], tokens: int) -> float:
    """The linear layers, and attention's two products."""
    matrices = {name: shape for name, shape in shapes.items() if ".layers." in name and len(shape) == 2}
    attention_width = sum(shape[1] for name, shape in matrices.items() if "self_attn.o_proj" in name)
    return tokens * (2 * sum(rows * columns for rows, columns in matrices.values()) + 4 * attention_width * tokens)


def report(model: Model, arguments: argparse.Namespace) -> None:
    builder = builder_for(model)

    def compiled(request: dict[str, Any]) -> Prompt:
        return builder.build(request["state"], list(validate_request(request).questions.values()))

    requests = [sized_request(tokens, lambda each: len(compiled(each).token_ids)) for tokens in arguments.tokens]
    cases = [(request, compiled(request)) for request in requests]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # which frees the device again
        peak_rate = process.submit(matrix_rate).result()
    results = measure(model, cases, arguments)

    shapes = weight_shapes(model.weights_dir)
    settings = read_flags(EngineSettings, arguments)
    devices = settings.tensor_parallel_size * settings.data_parallel_size if CUDA else 1
    rows = []
    for index, (_, prompt) in enumerate(cases):
        tokens = len(prompt.token_ids)
        for clients in arguments.clients:
            for name, runs in results.items():
                run, memory = runs[index, clients]
                share = run.rate * request_flops(shapes, tokens) / peak_rate / (1 if name == "a" else devices)
                ratios = [
                    run.rate / results[other][index, clients][0].rate if other in results else "" for other in "ab"
                ]
                timing = [len(run.latencies), run.p50_ms, run.p99_ms, run.rate, run.rate * tokens]
                rows.append([tokens, clients, name, *timing, memory / 2**30, f"{share:.0%}", *ratios])
    device = torch.cuda.get_device_name() if CUDA else f"{len(os.sched_getaffinity(0))} CPU cores"
    print(f"{device}, measured matrix rate {peak_rate / 1e9:,.0f} GFLOP/s\n")
    header = ["tokens", "clients", "system", "requests", "p50 ms", "p99 ms", "requests/s", "tokens/s", "peak GiB"]
    print_table([*header, "of matrix rate", "x (a)", "x (b)"], rows)
    for other in "ab" if results.keys() == SYSTEMS.keys() else "":
        cells = itertools.product(range(len(cases)), arguments.clients)
        ratio = statistics.geometric_mean(results["c"][cell][0].rate / results[other][cell][0].rate for cell in cells)
        print(f"Over all rows, (c) has {ratio:.2f} times the throughput of ({other}).")
    if "c" in results:
        first, usual = (results["c"][0, key][0].p50_ms for key in ("first", arguments.clients[0]))
        print(f"The server's first request took {first:.1f} ms, against a p50 of {usual:.1f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model-dir", type=Path, help="a Fev package (default: random weights in Fev's shape)")
    parser.add_argument("--layers", type=int, default=32 if CUDA else 4, help="of the random model")
    parser.add_argument("--tokens", type=int, nargs="+", default=[125, 512, 2000] + [16000] * CUDA)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--seconds", type=float, default=10, help="after which a client sends no more requests")
    parser.add_argument("--systems", default="abc")
    add_flags(parser, EngineSettings)
    arguments = parser.parse_args()
    # All three keep freed memory, as CUDA's allocator does. Otherwise a CPU run mostly times page faults.
    os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    with tempfile.TemporaryDirectory() as scratch:
        package = arguments.model_dir or build_package(Path(scratch), FULL_WIDTH, arguments.layers)
        report(load_model(ModelSettings.of(model_dir=package)), arguments)


if __name__ == "__main__":
    main()
