"""Peak memory of `batch` at two sizes, against a fake engine: `python -m benchmarks.batch_memory`."""

import csv
import subprocess
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.load import MIB, Peak, print_table
from tests.support.package import build_package
from tests.support.server import FAKE, FAKE_CLI, Server
from tests.support.tools import EXAMPLES, read_csv


def main() -> None:
    messages = [row["message"] for row in read_csv(EXAMPLES / "messages.csv")]
    results = []
    with tempfile.TemporaryDirectory() as scratch, Server(FAKE, "--model-dir", build_package(Path(scratch))) as server:
        for count in (3080, 30800):
            source, output = Path(scratch, f"{count}.csv"), Path(scratch, f"{count}-out.csv")
            with source.open("w", newline="") as stream:
                csv.writer(stream).writerows([("id", "state"), *enumerate(islice(cycle(messages), count))])
            flags = ["--questions", EXAMPLES / "questions.json", "--output", output, "--url", server.url]
            started = time.perf_counter()
            with subprocess.Popen([*FAKE_CLI, "batch", source, *flags]) as process:
                watched = psutil.Process(process.pid)
                with Peak(lambda watched=watched: watched.memory_info().rss, 0.05) as memory:
                    while watched.status() != psutil.STATUS_ZOMBIE:
                        time.sleep(0.05)
            results.append([len(read_csv(output)), memory.value / MIB, count / (time.perf_counter() - started)])
    print_table(["rows written", "peak RSS MiB", "rows/s"], results)


if __name__ == "__main__":
    main()
