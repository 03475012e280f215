"""The server's own cost, with an engine that costs nothing: `python -m benchmarks.front_end TOKENIZER_JSON`.

The server has one core. The load generator and the fake engine's process share another.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.load import MIB, Pool, print_table, sized_request
from fev4b_vllm.tools.timing import Peak, Run, closed_loop
from tests.support.package import build_package
from tests.support.server import FAKE, FAKE_MOUNTED, ROOT, Server, noul_request, post_bytes

QUESTIONS = json.loads((ROOT / "examples/typed-request.json").read_bytes())["questions"]

PROCESSES = 5  # of each checkout: two of the same code can differ by a few percent

Side = list[Server]

# Tokens, clients, and whether the questions repeat
CASES = [(200, 1, True), (200, 32, True), (200, 1, False), (200, 32, False), (1600, 1, True), (16000, 1, True)]


def numbered(number: int) -> dict[str, Any]:
    return {name: each | {"instructions": f"{number:03} {each['instructions']}"} for name, each in QUESTIONS.items()}


async def run_once(pool: Pool, messages: Iterator[bytes], clients: int, seconds: float) -> Run:
    return await closed_loop(lambda: pool.succeed(next(messages)), clients, seconds)


async def in_turns(
    sides: list[Side], messages: Iterator[bytes], clients: int, rounds: int, seconds: float
) -> list[list[Run]]:
    """Each side's runs. The turns are short, since the machine's speed drifts."""
    pools = [[Pool(server.port) for server in side] for side in sides]
    runs: list[list[Run]] = [[] for _ in sides]
    for number in range(rounds):
        order = range(len(sides))
        for side in reversed(order) if number % 2 else order:
            runs[side].append(await run_once(pools[side][number % len(pools[side])], messages, clients, seconds))
    for pool in itertools.chain(*pools):
        pool.close()
    return runs


async def round_trips(sides: list[Side], arguments: argparse.Namespace) -> None:
    def count_tokens(request: Any) -> int:
        response = sides[0][0].post(request)
        return response.json()["usage"]["input_tokens"] if response.is_success else MIB

    rows = []
    for tokens, clients, repeat in CASES:
        request = sized_request(tokens, count_tokens, numbered(0))
        variants = (request | {"questions": numbered(0 if repeat else number)} for number in range(1000))
        messages = itertools.cycle([post_bytes(variant) for variant in variants])
        runs = await in_turns(sides, messages, clients, PROCESSES + arguments.rounds, arguments.seconds)
        ours, *others = (each[PROCESSES:] for each in runs)  # each process's first round warms it up

        low, middle, high = statistics.quantiles(run.rate for run in ours)
        whole = Run([latency for run in ours for latency in run.latencies], sum(run.seconds for run in ours))
        row = [count_tokens(request), "repeated" if repeat else "new each time", clients]
        row += [f"{middle:,.0f} ({low:,.0f} to {high:,.0f})", whole.p50_ms, whole.p99_ms]
        for theirs in others:
            low, middle, high = statistics.quantiles(a.rate / b.rate for a, b in zip(ours, theirs, strict=True))
            row.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
        rows.append(row)
    header = ["tokens", "questions", "clients", "requests/s (quartiles)", "p50 ms", "p99 ms"]
    print_table(header + ["over the other's (quartiles)"] * (len(sides) - 1), rows)


async def huge_bodies(server: Server) -> None:
    """Bodies this large are tokenized whole and then refused. They show the tokenizer's own memory too."""
    process, pool, rows = psutil.Process(server.process.pid), Pool(server.port), []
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
    parser.add_argument("--beside", type=Path, help="a checkout of another commit, to be measured in turns with this")
    parser.add_argument("--mounted", action="store_true", help="measure create_app, mounted under a stock uvicorn")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=0.06, help="of each run")
    arguments = parser.parse_args()
    first, *_, last = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        build_package(Path(scratch), tokenizer=arguments.tokenizer)
        os.sched_setaffinity(0, {first})
        checkouts = [ROOT, arguments.beside] if arguments.beside else [ROOT]
        commands = [FAKE_MOUNTED if arguments.mounted else FAKE, FAKE]
        sides = [
            [stack.enter_context(Server(command, "--model-dir", scratch, cwd=checkout)) for _ in range(PROCESSES)]
            for command, checkout in zip(commands, checkouts, strict=False)
        ]
        for pid in (0, *(child.pid for server in itertools.chain(*sides) for child in server.children)):
            os.sched_setaffinity(pid, {last})
        uvloop.run(round_trips(sides, arguments))
        for checkout, side in reversed(list(zip(checkouts, sides, strict=True))):
            print(checkout)
            uvloop.run(huge_bodies(side[0]))


if __name__ == "__main__":
    main()
