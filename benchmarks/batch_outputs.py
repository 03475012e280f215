"""Time and peak memory of `batch` for each kind of output: `python -m benchmarks.batch_outputs [ROWS ...]`.

A stand-in for the model answers at once, so the figures are `batch`'s own cost.
"""

import asyncio
import contextlib
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.tools.batch.run import batch
from fev4b_vllm.tools.settings import BatchSettings, InputSettings
from fev4b_vllm.tools.source import Source
from fev4b_vllm.tools.timing import Peak
from tests.support.other_server import answer_to
from tests.support.tools import EXAMPLES, QUESTIONS, write_table

SIZES = (2_000, 200_000)
BY_ID = {"id_column": "id"}
RUNS = [  # in order: a second run into an output goes on from the first
    ("CSV to CSV", "in.csv", "plain.csv", {}),
    ("the same, with nothing left to ask", "in.csv", "plain.csv", {}),
    ("CSV to Parquet", "in.csv", "a.parquet", {}),
    ("Parquet to Parquet", "in.parquet", "b.parquet", {}),
    ("CSV to CSV, --id-column", "in.csv", "by-id.csv", BY_ID),
    ("the same, shuffled, with 1% more rows", "grown.csv", "by-id.csv", BY_ID),
    ("CSV to CSV, --limit 20", "in.csv", "first.csv", {"limit": 20}),
]


class Instant:
    identity = Identity("instant", "")

    def __init__(self) -> None:
        self.asked = 0
        self._answers = {name: answer_to("", question) for name, question in QUESTIONS.items()}

    async def decide(self, request, failed_before=False):
        self.asked += 1
        await asyncio.sleep(0)
        return {"model": "instant", "answers": self._answers}

    async def confirm(self) -> None:
        pass


def measure(path: Path, output: Path, flags: dict) -> tuple[int, float, float, float]:
    settings, target, process = BatchSettings(output=output, **flags), Instant(), psutil.Process()
    started, cpu = time.perf_counter(), time.process_time()
    with Peak(lambda: process.memory_info().rss, 0.05) as memory:
        reading = InputSettings(questions=[EXAMPLES / "questions.json"])
        source = Source(path, reading, settings.limit)
        record = asyncio.run(batch(source, settings, lambda models: contextlib.nullcontext([target]), 16))
    assert (record.rows, record.errors) == (source.count, 0)
    return target.asked, time.perf_counter() - started, time.process_time() - cpu, memory.value / 2**20


def write_inputs(folder: Path, count: int) -> None:
    chance, header = random.Random(0), ["id", "state", "note"]
    rows = [[n, chance.randbytes(50).hex(), chance.randbytes(100).hex()] for n in range(count + count // 100)]
    for name in ("in.csv", "in.parquet"):
        write_table(folder / name, [header, *rows[:count]])
    write_table(folder / "grown.csv", [header, *chance.sample(rows, len(rows))])


def main() -> None:
    from benchmarks.load import print_table  # here, so that it adds nothing to the measured processes

    results = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for count in map(int, sys.argv[1:] or SIZES):
            with tempfile.TemporaryDirectory() as scratch:
                write_inputs(folder := Path(scratch), count)
                for name, source, output, flags in RUNS:
                    figures = fresh_process.submit(measure, folder / source, folder / output, flags).result()
                    results.append([name, count, *figures])
    print_table(["run", "rows", "asked", "seconds", "CPU seconds", "peak RSS MiB"], results)


if __name__ == "__main__":
    main()
