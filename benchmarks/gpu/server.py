"""A round on the whole server, with default engine flags, over HTTP."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.gpu.stage import Round, Times, has_parity, print_memory_in_use
from benchmarks.load import Pool, print_table, sized_request
from fev4b_vllm.errors import StartupError
from fev4b_vllm.tools.timing import Run, closed_loop
from tests.support.parity import probabilities
from tests.support.server import PATIENT, REAL, Server, post_bytes


def measure_server(
    this: Round, command: Sequence[str] = REAL, env: Mapping[str, str] | None = None, int8: bool = False
) -> tuple[bool, Times]:
    models = ["fev-4b", *(f"overlay-{folder.name}" for folder in this.overlays)]
    flags = [f"--overlay={name}={folder}" for name, folder in zip(models[1:], this.overlays, strict=True)]
    flags += ["--quantization=int8"] * int8
    with Server(command, "--model-dir", this.package, *flags, *PATIENT, env=env, wait="Listening at") as server:
        _show_the_start(server)
        is_fused = server.metric("fev_fast_path_failed") == 0
        requests = [each | {"model": name} for each, name in zip(this.sizes.requests, itertools.cycle(models))]
        responses = {"alone": list(map(server.decide, requests)), "concurrent": server.decide_at_once(requests)}
        is_right = has_parity({way: map(probabilities, each) for way, each in responses.items()}, this.expected, int8)

        def count_tokens(request: dict[str, Any]) -> int:
            return server.http.post("/v1/tokenize", json=request).json()["input_tokens"]

        rows, times = [], {}
        for wanted, clients in this.sizes.loads:
            request = sized_request(wanted, count_tokens)
            messages = [post_bytes(request | {"model": name}) for name in models]
            run, tokens = asyncio.run(_load(server.port, messages, clients, this.sizes.seconds)), count_tokens(request)
            rows.append([tokens, clients, len(run.latencies), run.p50_ms, run.p99_ms, run.rate, run.rate * tokens])
            times[wanted, clients] = clients / run.rate
        backend = "fused backend" if is_fused else "REFERENCE BACKEND, since the fused one failed"
        print(f"The server over HTTP, on the {backend}:\n")
        print_table(["tokens", "clients", "requests", "p50 ms", "p99 ms", "requests/s", "tokens/s"], rows)
        print_memory_in_use()
    return is_fused and is_right, times


def _show_the_start(server: Server) -> None:
    """Its log has the time of each phase, the margin of the start-up parity check, and the cause of any failure."""
    shown = ""
    while "Ready at" not in shown:
        has_ended, log = server.process.poll() is not None, server.log
        print(log[len(shown) :], end="")
        if has_ended:
            raise StartupError("The server did not start.")
        shown = log
        time.sleep(0.2)
    print()


async def _load(port: int, messages: list[bytes], clients: int, seconds: float) -> Run:
    pool, in_turn = Pool(port), itertools.cycle(messages)
    try:
        await closed_loop(lambda: pool.succeed(next(in_turn)), clients, 0)  # opens the connections
        return await closed_loop(lambda: pool.succeed(next(in_turn)), clients, seconds)
    finally:
        pool.close()
