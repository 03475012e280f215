"""Peak memory of `batch` for each format at two sizes, against a fake engine: `python -m benchmarks.batch_memory`."""

import os
import subprocess
import tempfile
import time
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks.load import MIB, print_table
from fev4b_vllm.tools.batch.journal import read_record
from fev4b_vllm.tools.timing import Peak
from tests.support.package import build_package
from tests.support.server import FAKE, FAKE_CLI, Server
from tests.support.tools import EXAMPLES, read_csv, write_table

FORMATS = ("csv", "tsv", "jsonl", "csv.gz", "jsonl.gz", "parquet", "json", "xlsx")
SIZES = (3080, 30800)
NOTE_CHARACTERS = 1000  # in a kept column, so that rows held in memory would show


def main() -> None:
    messages = [row["message"] for row in read_csv(EXAMPLES / "messages.csv")]
    results = []
    with tempfile.TemporaryDirectory() as scratch, Server(FAKE, "--model-dir", build_package(Path(scratch))) as server:
        for suffix in FORMATS:
            peaks = []
            for count in SIZES:
                numbered = zip(range(count), cycle(messages))
                rows = [[number, text, os.urandom(NOTE_CHARACTERS // 2).hex()] for number, text in numbered]
                source = write_table(Path(scratch, f"{count}.{suffix}"), [["id", "state", "note"], *rows])
                peak, seconds = run_batch(source, count, server.url)
                peaks.append(peak / MIB)
            results.append([suffix, *peaks, count / seconds])
    print_table(["input", *(f"peak RSS MiB, {count} rows" for count in SIZES), "rows/s"], results)


def run_batch(source: Path, count: int, url: str) -> tuple[float, float]:
    output = Path(f"{source}-out.csv")
    flags = ["--questions", EXAMPLES / "questions.json", "--output", output, "--url", url]
    started = time.perf_counter()
    with subprocess.Popen([*FAKE_CLI, "batch", source, *flags]) as process:
        watched = psutil.Process(process.pid)
        with Peak(lambda: watched.memory_info().rss, 0.05) as memory:
            while watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
    assert (process.returncode, read_record(output).rows) == (0, count)
    return memory.value, time.perf_counter() - started


if __name__ == "__main__":
    main()
