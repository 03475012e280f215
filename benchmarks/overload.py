"""Five times the capacity for a minute, then 20,000 mixed requests: `python -m benchmarks.overload [--vllm]`.

The server has default limits. Its engine is a fake one of fixed speed, or real vLLM with a small random model.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import uvloop
import zstandard

from benchmarks.load import MIB, Connection, Pool, Run, closed_loop, print_table, resident_bytes
from tests.support.package import build_package
from tests.support.server import FAKE, REAL, Server, noul_request, post_bytes

FAKE_SPEED = "20000"


async def overload(server: Server, seconds: float) -> None:
    pool, message = Pool(server.port), post_bytes(noul_request("order late " * 200))
    # More clients could fill the queue, and be refused.
    capacity = max([(await closed_loop(lambda: pool.succeed(message), clients, 5)).rate for clients in (4, 8, 16)])
    idle = await closed_loop(lambda: pool.succeed(message), 1, 1)

    async def timed() -> tuple[int, float, float]:
        sent = time.perf_counter()
        return await pool.exchange(message), sent, time.perf_counter()

    # Open loop: arrivals keep their schedule whatever the server does.
    rng, calls, started = random.Random(0), [], time.perf_counter()
    due, ended = started, started + seconds
    while (due := due + rng.expovariate(5 * capacity)) < ended:
        await asyncio.sleep(due - time.perf_counter())
        calls.append(asyncio.create_task(timed()))
    probes = []
    for _ in range(80):
        probes.append(asyncio.create_task(timed()))
        await asyncio.sleep(0.1)
    outcomes, after = await asyncio.gather(*calls), await asyncio.gather(*probes)
    pool.close()

    goodput = sum(status == 200 and done < ended for status, _, done in outcomes) / seconds
    waits = {
        code: Run([done - sent for status, sent, done in outcomes if status == code], seconds) for code in (200, 429)
    }
    normal = 2 * idle.p50_ms / 1000 + 0.05
    recovery = max((sent - ended for status, sent, done in after if status != 200 or done - sent > normal), default=0)
    header = ["capacity/s", "offered/s", "statuses", "goodput", "p99 of 200, ms", "p99 of 429, ms", "recovery s"]
    statuses = dict(Counter(status for status, _, _ in outcomes))
    row = [capacity, len(calls) / seconds, statuses, f"{goodput / capacity:.0%}", waits[200].p99_ms, waits[429].p99_ms]
    print_table(header, [[*row, recovery + 0.1]])


async def soak(server: Server, total: int) -> None:
    short = json.dumps(noul_request()).encode()
    messages = {
        post_bytes(short): 60,
        post_bytes(zstandard.compress(short), headers="Content-Encoding: zstd\r\n"): 20,
        post_bytes(noul_request("order late " * 1100)): 1,
        post_bytes(noul_request("a b " * 50_000)): 0.5,
        post_bytes(short[:-1]): 10,
        post_bytes(short, headers="Content-Encoding: zstd\r\n"): 5,
    }
    rng, pool, statuses = random.Random(0), Pool(server.port), Counter[object]()

    async def client(count: int) -> None:
        for message in rng.choices(list(messages), list(messages.values()), k=count):
            if rng.random() < 0.85:
                statuses[await pool.exchange(message)] += 1
                continue
            connection = await Connection.open(server.port)
            connection.writer.write(rng.choice([message, message, message[:40], message[:-5]]))
            await asyncio.sleep(rng.random() / 100)
            connection.writer.transport.abort()
            statuses["disconnected"] += 1

    process, rows = psutil.Process(server.process.pid), []
    for part in range(1, 6):
        await asyncio.gather(*(client(total // 5 // 16) for _ in range(16)))
        pool.close()
        await asyncio.sleep(1)
        memory = [process.memory_info().rss / MIB, resident_bytes(process.pid) / MIB]
        descriptors = sum(each.num_fds() for each in (process, *server.children))
        rows.append([part * total // 5, *memory, descriptors, int(server.metric("fev_queue_tokens"))])
    print_table(["requests", "server MiB", "with engine MiB", "descriptors", "queued tokens"], rows)
    print(dict(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="store_true")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--requests", type=int, default=20_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build_package(Path(scratch))
        with Server(REAL if arguments.vllm else FAKE, "--model-dir", scratch, env={"FAKE_SPEED": FAKE_SPEED}) as server:
            uvloop.run(overload(server, arguments.seconds))
            uvloop.run(soak(server, arguments.requests))


if __name__ == "__main__":
    main()
