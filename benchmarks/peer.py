"""This server beside llama.cpp on a CPU, on random weights in Fev's shape: `python -m benchmarks.peer`.

The server is called over HTTP, with its adapter. llama.cpp is called in this process, is causal and has no adapter.
It needs `gguf`, and a llama.cpp that is built for this CPU:
CMAKE_ARGS=-DGGML_NATIVE=ON uv pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp_model import Prefill, write_gguf
from benchmarks.load import print_table, sized_request
from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import ModelSettings
from tests.support.package import FULL_WIDTH, build_package, text_config
from tests.support.server import PATIENT, ROOT, Server

WIDTH = FULL_WIDTH | {"vocab_size": 1024}  # or llama.cpp would pay for an LM head, which Fev doesn't have

System = Callable[[dict[str, Any]], object]  # answers one request


def timed(
    systems: dict[str, System], requests: list[dict[str, Any]], rounds: int
) -> dict[tuple[int, str], list[float]]:
    """They take turns, since a shared CPU's speed drifts."""
    seconds: dict[tuple[int, str], list[float]] = {}
    for system in systems.values():
        system(requests[0])
    for _, (index, request), (name, system) in itertools.product(range(rounds), enumerate(requests), systems.items()):
        started = time.perf_counter()
        system(request)
        seconds.setdefault((index, name), []).append(time.perf_counter() - started)
    return seconds


def report(seconds: dict[tuple[int, str], list[float]], lengths: list[int]) -> None:
    rows = []
    for (index, name), own in seconds.items():
        peers = [each for (at, other), each in seconds.items() if at == index and other.startswith("llama.cpp")]
        ratios = [theirs / ours for theirs, ours in zip(min(peers, key=statistics.median), own, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([lengths[index], name, lengths[index] / statistics.median(own), spread])
    print_table(["tokens", "system", "tokens/s", "times llama.cpp's fastest (range)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, nargs="+", default=[125, 512])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precisions", nargs="+", default=["BF16", "Q8_0", "Q4_0"], help="of llama.cpp")
    parser.add_argument("--beside", type=Path, help="a checkout of another commit, whose default takes turns too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        package = build_package(Path(scratch, "fev"), WIDTH, arguments.layers)
        builder = builder_for(load_model(ModelSettings(model_dir=package)))

        def token_ids(request: dict[str, Any]) -> list[int]:
            return builder.build(request["state"], list(validate_request(request).questions.values())).token_ids

        def prefill(model: Prefill, request: dict[str, Any]) -> float:
            return model(token_ids(request))

        systems: dict[str, System] = {}
        servers = {"default": (ROOT, []), "int8": (ROOT, ["--quantization", "int8"])}
        servers |= {str(arguments.beside): (arguments.beside, [])} if arguments.beside else {}
        for name, (checkout, flags) in servers.items():
            started = time.perf_counter()
            server = Server([sys.executable, checkout / "server.py"], "--model-dir", package, *PATIENT, *flags)
            systems[name] = stack.enter_context(server).decide
            print(f"{name} started in {time.perf_counter() - started:.0f} s", flush=True)
        for precision in arguments.precisions:
            write_gguf(path := Path(scratch, precision), text_config(WIDTH, arguments.layers), precision)
            systems[f"llama.cpp {precision}"] = functools.partial(prefill, Prefill(path, len(os.sched_getaffinity(0))))
        requests = [sized_request(tokens, lambda each: len(token_ids(each))) for tokens in arguments.tokens]
        report(timed(systems, requests, arguments.rounds), [len(token_ids(each)) for each in requests])


if __name__ == "__main__":
    main()
