"""A part of `benchmarks.overload`: live calls beside the real `batch` command, and beside callers of /v1/tokenize."""

import asyncio
import contextlib
import json
import math
import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.load import Call, Pool, arrivals, print_table, sized_request
from fev4b_vllm.tools.timing import Run
from tests.support.server import FAKE, FAKE_CLI, ROOT, Server, noul_request, post_bytes

KEYS = {name: f"{name}-{'0' * 16}" for name in ("live", "a", "b", "c")}
SECONDS = 15  # the least for each measurement

# For each of three jobs: the size of its rows beside the others', and its --concurrency for each replica
JOBS = {"a": (1, 16), "b": (1.5, 32), "c": (0.75, 64)}


@dataclass(frozen=True)
class Timing:
    """See `FakeDevice`."""

    speed: float  # of each replica
    floor: float
    replicas: int = 1
    overlaps: bool = False
    host: float = 0.001


@dataclass(frozen=True)
class Device:
    timing: Timing
    calls_per_second: float
    row_tokens: tuple[int, ...]


DEVICES = {
    "gpu": Device(Timing(40_000, 0.004, overlaps=True), 20, (150, 1000, 8000)),
    "two-gpus": Device(Timing(20_000, 0.007, replicas=2), 20, (150, 4000)),
    "cpu": Device(Timing(500, 0.05), 1, (150, 600)),
    "two-cpus": Device(Timing(500, 0.05, replicas=2), 1, (600,)),
    "small-gpu": Device(Timing(8000, 0.03, overlaps=True), 4, (150, 4000)),
}
USUAL_DEVICES = [name for name in DEVICES if name != "small-gpu"]  # far from the targets, as the docs say


def message(key: str, request: Any) -> bytes:
    return post_bytes(request, headers=f"Authorization: Bearer {KEYS[key]}\r\n")


@dataclass
class Targets:
    misses: list[str] = field(default_factory=list)

    def check(self, is_met: bool, figure: str, what: str) -> str:
        """Returns the figure, for a table."""
        if not is_met:
            self.misses.append(f"{what}: {figure}")
        return figure if is_met else f"{figure} MISS"


@dataclass
class Bench:
    server: Server
    folder: Path
    timing: Timing

    @classmethod
    @contextlib.contextmanager
    def start(cls, package: Path, timing: Timing) -> Iterator["Bench"]:
        keys = package.parent / "keys"
        keys.write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        env = {"ENGINE": "benchmarks.timed_engine", "FAKE_DEVICE": json.dumps(asdict(timing))}
        with Server(FAKE, "--model-dir", package, "--api-key-file", keys, "--log-format", "json", env=env) as server:
            server.http.headers["authorization"] = f"Bearer {KEYS['live']}"
            yield cls(server, package.parent, timing)

    @contextlib.contextmanager
    def job(self, key: str, row_tokens: float, concurrency: int, seconds: float) -> Iterator[subprocess.Popen[bytes]]:
        """Runs `batch`, with more rows than the engine can answer in that time."""
        request = sized_request(int(row_tokens), self._count_tokens)
        source = self.folder / f"{time.time_ns()}.jsonl"
        rows = math.ceil((seconds + 30) * self.timing.speed * self.timing.replicas / row_tokens)
        source.write_text(f"{json.dumps(request)}\n" * rows)
        command = [*FAKE_CLI, "batch", str(source), "--output", f"{source}-out.jsonl", "--url", self.server.url]
        command += ["--concurrency", str(concurrency * self.timing.replicas)]
        env, asked = os.environ | {"FEV_API_KEY": KEYS[key]}, f'"key_name": "{key}"'
        before = self.server.log.count(asked)
        with subprocess.Popen(command, env=env, cwd=ROOT) as process:
            try:
                while self.server.log.count(asked) == before and process.poll() is None:
                    time.sleep(0.1)
                yield process
            finally:
                process.kill()

    def answers(self, start: float, end: float) -> list[tuple[float, str, int]]:
        """From the server's log: the time, the key and the tokens of each."""
        lines = (json.loads(line) for line in self.server.log.split("\n")[:-1] if '"status": 200' in line)
        found = ((datetime.fromisoformat(line["time"]).timestamp(), line["key_name"], line["tokens"]) for line in lines)
        return [answer for answer in found if start <= answer[0] <= end]

    def share_of_capacity(self, start: float, end: float) -> float:
        """From one bulk answer to another, so that no row counts in part. The capacity is the device's peak speed."""
        answers = self.answers(start, end)
        bulk_times = [when for when, key, _ in answers if key != "live"]
        if len(set(bulk_times)) < 2:
            return 0
        first, last = bulk_times[0] + 0.005, bulk_times[-1] + 0.005  # a step's answers take a moment
        tokens = sum(tokens for when, _, tokens in answers if first < when <= last)
        return tokens / (last - first) / (self.timing.speed * self.timing.replicas)

    def _count_tokens(self, request: Any) -> int:
        return int(self.server.http.post("/v1/tokenize", json=request).json()["input_tokens"])


async def live_calls(server: Server, request: Any, per_second: float, seconds: float) -> list[Call]:
    pool = Pool(server.port)
    calls = await asyncio.gather(*await arrivals(pool, message("live", request), per_second, seconds))
    pool.close()
    return calls


def latencies(calls: list[Call]) -> Run:
    return Run([call.ended - call.sent for call in calls if call.outcome == 200] or [math.inf], 1)


def unanswered(calls: list[Call], targets: Targets, case: str) -> str:
    count = sum(call.outcome != 200 for call in calls)
    return targets.check(not count, f"{count} of {len(calls)}", f"{case}: live calls without an answer")


async def beside_one_job(bench: Bench, device: Device, row_tokens: int, targets: Targets, case: str) -> list[Any]:
    row_seconds = math.hypot(row_tokens / device.timing.speed, device.timing.floor)
    seconds = max(SECONDS, 40 / device.calls_per_second)
    # The default of 16 short rows at a time can't saturate a GPU, even with no one else there.
    concurrency = max(16, math.ceil(0.25 * device.timing.speed / row_tokens))
    with bench.job("a", row_tokens, concurrency, 1.5 * seconds):
        started = time.time()
        await asyncio.sleep(seconds / 2)
        shared = time.time()
        first = await asyncio.to_thread(bench.server.post, noul_request())  # it finds the job's steps still large
        resumed = time.time()
        beside = await live_calls(bench.server, noul_request(), device.calls_per_second, seconds)
        ended = time.time()
    await asyncio.sleep(1 + 2 * row_seconds)
    alone = latencies(await live_calls(bench.server, noul_request(), device.calls_per_second, seconds))

    rise, limit = latencies(beside).p99_ms - alone.p99_ms, max(100, 2000 * row_seconds)
    busy = bench.share_of_capacity(resumed, ended)
    return [
        unanswered(beside, targets, case),
        alone.p99_ms,
        targets.check(rise <= limit, f"{rise:,.0f} ({limit:,.0f})", f"{case}: the rise of p99 in ms, and its limit"),
        1000 * first.elapsed.total_seconds() if first.is_success else first.status_code,
        f"{bench.share_of_capacity(started, shared):.1%}",
        targets.check(busy > 0.9, f"{busy:.1%}", f"{case}: share of the capacity"),
    ]


async def three_jobs(bench: Bench, row_tokens: int, targets: Targets, case: str) -> str:
    seconds = max(SECONDS, 60 * row_tokens / bench.timing.speed / bench.timing.replicas)
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(bench.job(key, size * row_tokens, concurrency, seconds))
            for key, (size, concurrency) in JOBS.items()
        ]
        started = time.time()
        await asyncio.sleep(seconds)
        gave_up = sum(job.poll() is not None for job in jobs)
    tokens = Counter[str]()
    for _, key, count in bench.answers(started, started + seconds):
        tokens[key] += count
    shares = [tokens[key] / tokens.total() for key in JOBS]
    figure = ", ".join(f"{share:.1%}" for share in shares) + (f"; {gave_up} gave up" if gave_up else "")
    is_even = all(abs(3 * share - 1) <= 0.1 for share in shares)
    return targets.check(is_even and not gave_up, figure, f"{case}: three jobs' shares")


async def beside_batch(package: Path, devices: list[str], targets: Targets) -> None:
    rows = []
    for name in devices:
        for row_tokens in (device := DEVICES[name]).row_tokens:
            case = f"{name}, rows of {row_tokens} tokens"
            with Bench.start(package, device.timing) as bench:
                figures = await beside_one_job(bench, device, row_tokens, targets, case)
                rows.append([name, row_tokens, *figures, await three_jobs(bench, row_tokens, targets, case)])
    live = ["live calls refused or late", "their p99 alone, ms", "its rise (limit), ms", "the first call, ms"]
    print_table(["device", "row, tokens", *live, "capacity used: job alone", "with live calls", "three jobs"], rows)


async def beside_tokenize(package: Path, targets: Targets) -> None:
    """The callers have the same key as the live calls, which are long enough to need the tokenizer's thread."""

    async def count_for_ever(pool: Pool, counted: bytes) -> None:
        while True:
            if await pool.exchange(counted) == 429:
                await asyncio.sleep(1)  # as Retry-After asks

    rows, request = [], noul_request("order late " * 900)
    with Bench.start(package, DEVICES["gpu"].timing) as bench:
        alone = latencies(await live_calls(bench.server, request, 4, SECONDS))
        for kib in (4, 100, 1000):
            counted = message("live", noul_request("a b " * 256 * kib)).replace(b"/v1/systemone", b"/v1/tokenize", 1)
            pool = Pool(bench.server.port)
            flood = [asyncio.create_task(count_for_ever(pool, counted)) for _ in range(100)]
            calls = await live_calls(bench.server, request, 4, SECONDS)
            for task in flood:
                task.cancel()
            await asyncio.wait(flood)
            pool.close()
            beside = latencies(calls)
            refused = unanswered(calls, targets, f"beside /v1/tokenize with {kib} KiB")
            rows.append([kib, refused, alone.p50_ms, beside.p50_ms, beside.p99_ms])
    header = ["100 callers of /v1/tokenize, KiB each", "live calls refused or late", "p50 alone, ms", "p50", "p99"]
    print_table(header, rows)
