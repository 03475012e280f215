"""What a change in --overlay-dir costs callers: `python -m benchmarks.overlay_swap`, on random weights at Fev's size.

One client sends short requests to the default model without pause, while an overlay is replaced again and again.
Flags that this benchmark doesn't know go to the server.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.load import print_table
from tests.support.overlays import publish
from tests.support.package import FULL_WIDTH, build_overlay, build_package
from tests.support.server import PATIENT, REAL, Server, noul_request


def latency(server: Server) -> float:
    started = time.perf_counter()
    server.decide(noul_request())
    return time.perf_counter() - started


def swap(server: Server, overlay: Path, subfolder: Path) -> tuple[float, float]:
    """Seconds until the new version serves, and the slowest request meanwhile."""
    loaded, latencies = server.log.count("Now serving"), []
    publish(overlay, subfolder)
    started = time.perf_counter()
    while server.log.count("Now serving") == loaded:
        assert not server.metric("fev_overlay_failures_total"), server.log
        latencies.append(latency(server))
    return time.perf_counter() - started, max(latencies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--swaps", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        package, folder = build_package(Path(scratch, "package"), FULL_WIDTH, arguments.layers), Path(scratch, "served")
        overlays = [build_overlay(package, Path(scratch, str(n)), seed=n) for n in range(1, arguments.swaps + 1)]
        folder.mkdir()
        flags = ["--model-dir", package, "--overlay-dir", folder, *PATIENT, *flags]
        with Server(REAL, *flags, start_seconds=3600) as server:
            usual = statistics.median(latency(server) for _ in range(5))
            swaps = [swap(server, overlay, folder / "live") for overlay in overlays]
            print(server.log.partition("Ready at")[2].splitlines()[0], "\n")
    header = ["usual request (s)", "until it serves (s)", "slowest request meanwhile (s)"]
    print_table(header, [[usual, *each] for each in swaps])


if __name__ == "__main__":
    main()
