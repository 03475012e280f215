"""The server's own cost, with an engine that costs nothing: `python -m benchmarks.front_end TOKENIZER_JSON`.

The server has one core. The load generator and the fake engine's process share another.
"""

import argparse
import asyncio
import itertools
import json
import os
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.load import MIB, Peak, Pool, closed_loop, print_table, sized_request
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.serving.compiler import Compiler
from fev4b_vllm.settings import ModelSettings
from tests.support.package import build_package
from tests.support.server import FAKE, ROOT, Server, noul_request, post_bytes

QUESTIONS = json.loads((ROOT / "examples/typed-request.json").read_bytes())["questions"]


def numbered(number: int) -> dict[str, Any]:
    return {name: each | {"instructions": f"{number:03} {each['instructions']}"} for name, each in QUESTIONS.items()}


async def measure(server: Server, compiler: Compiler, seconds: float) -> None:
    def compile_request(request: Any) -> int:
        return len(compiler.compile(compiler.parse(json.dumps(request).encode()))[0].token_ids)

    process, pool = psutil.Process(server.process.pid), Pool(server.port)
    rows = []
    cases = [(200, clients, repeat) for repeat in (True, False) for clients in (1, 32)]
    for tokens, clients, repeat in [*cases, (1600, 1, True), (16000, 1, True)]:
        request = sized_request(tokens, compile_request, numbered(0))
        variants = (request | {"questions": numbered(0 if repeat else number)} for number in range(1000))
        messages = itertools.cycle([post_bytes(variant) for variant in variants])

        async def call(messages: Iterator[bytes] = messages) -> None:
            await pool.succeed(next(messages))

        await closed_loop(call, clients, 0.5)
        runs = sorted([await closed_loop(call, clients, seconds) for _ in range(5)], key=lambda run: run.rate)
        tracemalloc.start()
        count = compile_request(request)
        heap = tracemalloc.get_traced_memory()[1] / 1024
        tracemalloc.stop()
        spread = f"{runs[0].rate:,.0f} to {runs[-1].rate:,.0f}"
        asked = "repeated" if repeat else "new each time"
        rows.append([count, asked, clients, runs[2].rate, spread, runs[2].p50_ms, runs[2].p99_ms, heap])
    print_table(["tokens", "questions", "clients", "requests/s", "range of 5", "p50 ms", "p99 ms", "heap KiB"], rows)

    # Bodies this large are tokenized whole and then refused. They show the tokenizer's own memory too.
    rows = []
    for size in (MIB // 10, MIB):
        message = post_bytes(noul_request("a b " * (size // 4 - 30)))
        before = process.memory_info().rss
        with Peak(lambda: process.memory_info().rss, 0.002) as memory:
            run = await closed_loop(lambda message=message: pool.exchange(message), 1, 2)
        flood = asyncio.create_task(closed_loop(lambda message=message: pool.exchange(message), 4, 3))
        beside = await closed_loop(lambda: pool.succeed(post_bytes(noul_request())), 1, 3)
        await flood
        rows.append([size // 1024, run.p50_ms, (memory.value - before) / MIB, beside.p50_ms, beside.p99_ms])
    print_table(["body KiB", "p50 ms", "peak RSS growth MiB", "a short request beside four: p50 ms", "p99 ms"], rows)
    pool.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="checkpoint/tokenizer.json of the Fev package")
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    arguments = parser.parse_args()
    first, *_, last = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        settings = ModelSettings.of(model_dir=build_package(Path(scratch), tokenizer=arguments.tokenizer))
        os.sched_setaffinity(0, {first})
        with Server(FAKE, "--model-dir", scratch) as server:
            for pid in (0, *(child.pid for child in server.children)):
                os.sched_setaffinity(pid, {last})
            uvloop.run(measure(server, Compiler(load_model(settings), settings, 16384), arguments.seconds))


if __name__ == "__main__":
    main()
