"""The server under more load than it can take, with default limits: `python -m benchmarks.overload [PART ...]`.

`batch` and `tokenize` time live calls beside bulk work, and exit with status 1 if a target is missed.

`flood` overloads the server while the engine's speed changes, and then sends 20,000 mixed requests. Its engine is a
fake one, or real vLLM with a small random model. The engine has one core, and the front end and the load generator
share another.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import uvloop
import zstandard

from benchmarks import sharing
from benchmarks.load import MIB, Connection, Pool, arrivals, print_table, resident_bytes
from fev4b_vllm.tools.timing import Run, closed_loop
from tests.support.package import build_package
from tests.support.server import FAKE, REAL, Control, Server, noul_request, post_bytes
from tests.support.throttle import engine_cores, throttled

PARTS = ("batch", "tokenize", "flood")
FAKE_SPEED = 6000
SLOWDOWN = 10
MESSAGE = post_bytes(noul_request("order late " * 25))

Slowed = Callable[[], contextlib.AbstractContextManager[None]]


async def capacities(pool: Pool, slowed: Slowed) -> tuple[float, float]:
    """Requests a second at full speed and slowed, from clients that are too few to be refused."""
    full = await closed_loop(lambda: pool.succeed(MESSAGE), 16, 15)
    with slowed():
        slow = await closed_loop(lambda: pool.succeed(MESSAGE), 4, 15)
    return full.rate, slow.rate


async def overload(server: Server, slowed: Slowed, seconds: float) -> None:
    pool = Pool(server.port)
    before = await capacities(pool, slowed)
    idle = await closed_loop(lambda: pool.succeed(MESSAGE), 1, 2)

    offered, started = 5 * before[0], time.perf_counter()
    tasks = await arrivals(pool, MESSAGE, offered, seconds)
    with slowed():
        tasks += await arrivals(pool, MESSAGE, offered, seconds)
    tasks += await arrivals(pool, MESSAGE, offered, seconds)
    ended = time.perf_counter()
    afterwards = await asyncio.gather(*await arrivals(pool, MESSAGE, before[0] / 10, 20))
    calls = await asyncio.gather(*tasks)
    after = await capacities(pool, slowed)  # again, since the machine's speed drifts
    pool.close()

    rows = []
    for number, name in enumerate(["full", f"1/{SLOWDOWN}", "full again"]):
        phase = [each for each in calls if (each.ended - started) // seconds == number]
        outcomes = Counter(each.outcome for each in phase)
        measured = before[number % 2], after[number % 2]
        goodput = outcomes[200] / seconds / (sum(measured) / 2)
        answered, refused = (
            Run([e.ended - e.sent for e in phase if e.outcome == code], seconds) for code in (200, 429)
        )
        capacity = "{:.1f}, {:.1f}".format(*measured)
        rows.append([name, capacity, dict(outcomes), f"{goodput:.0%}", answered.p99_ms, refused.p50_ms, refused.p99_ms])
    header = ["speed", "capacity/s, before and after", "outcomes", "goodput", "200: p99 ms", "429: p50 ms", "p99 ms"]
    print_table(header, rows)
    normal = 2 * idle.p50_ms / 1000 + 0.2
    disturbed = [each.sent - ended for each in afterwards if each.outcome != 200 or each.ended - each.sent > normal]
    print(f"Offered {offered:.0f}/s. Answers were prompt again {max(disturbed, default=0):.1f} s after the overload.\n")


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


def flood(package: Path, arguments: argparse.Namespace) -> None:
    first, *_, last = sorted(os.sched_getaffinity(0))
    control = Control(package.parent / "control")
    env = {"FAKE_SPEED": str(FAKE_SPEED), "FAKE_CONTROL": str(control.folder)}
    os.sched_setaffinity(0, {first})
    with Server(REAL if arguments.vllm else FAKE, "--model-dir", package, env=env) as server:
        fake_engine = [] if arguments.vllm else server.children
        for process in (psutil.Process(), psutil.Process(server.process.pid), *fake_engine):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {last})

        @contextlib.contextmanager
        def slowed() -> Iterator[None]:
            control.set_speed(FAKE_SPEED / SLOWDOWN)
            with throttled(*engine_cores(server), SLOWDOWN) if arguments.vllm else contextlib.nullcontext():
                yield
            control.set_speed(FAKE_SPEED)

        uvloop.run(overload(server, slowed, arguments.seconds))
        uvloop.run(soak(server, arguments.requests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--devices", nargs="+", choices=sharing.DEVICES, default=sharing.USUAL_DEVICES, help="in batch")
    parser.add_argument("--vllm", action="store_true", help="in flood")
    parser.add_argument("--seconds", type=float, default=60, help="of each speed, in flood")
    parser.add_argument("--requests", type=int, default=20_000, help="in flood")
    arguments = parser.parse_args()
    parts, targets = set(arguments.parts or PARTS), sharing.Targets()
    if unknown := parts - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        package = build_package(Path(scratch, "package"))
        if "batch" in parts:
            uvloop.run(sharing.beside_batch(package, arguments.devices, targets))
        if "tokenize" in parts:
            uvloop.run(sharing.beside_tokenize(package, targets))
        if "flood" in parts:
            flood(package, arguments)
    if targets.misses:
        raise SystemExit("\n".join(["Missed targets:", *targets.misses]))


if __name__ == "__main__":
    main()
