"""A request's time outside the model, through real vLLM on a CPU: `python -m benchmarks.host [--beside CHECKOUT]`."""

import argparse
import contextlib
import itertools
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import uvloop

from benchmarks.front_end import QUESTIONS, in_turns
from benchmarks.load import MIB, print_table, sized_request
from fev4b_vllm.tools.timing import Run
from tests.support.package import build_package
from tests.support.server import FAKE, PATIENT, ROOT, Server, post_bytes

TOKENS = 200


@contextlib.contextmanager
def free_model(tokenizer: Path | None) -> Iterator[tuple[Path, dict[str, str]]]:
    """A small package, and the variables with which `FAKE_CLI` runs it on `free_engine.py` in any checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(__file__).with_name("free_engine.py"), scratch)
        # One thread, as vLLM leaves to torch beside a GPU.
        env = {"ENGINE": "free_engine", "PYTHONPATH": scratch, "OMP_NUM_THREADS": "1"}
        yield build_package(Path(scratch, "fev"), tokenizer=tokenizer), env


def cpu_seconds(server: Server) -> list[float]:
    """Of the HTTP process, the engine process, and all that vLLM has started."""
    processes = [psutil.Process(server.process.pid), *server.children]
    front, engine, *others = (sum(process.cpu_times()[:2]) for process in processes)
    return [front, engine, sum(others)]


async def measure(servers: dict[Path, Server], arguments: argparse.Namespace) -> None:
    def count_tokens(request: object) -> int:
        response = servers[ROOT].post(request)
        return response.json()["usage"]["input_tokens"] if response.is_success else MIB

    request = sized_request(TOKENS, count_tokens, QUESTIONS)
    messages = itertools.repeat(post_bytes(request))
    sides, rows, ratios = [[server] for server in servers.values()], [], []
    for clients in (1, 32):
        await in_turns(sides, messages, clients, 5, arguments.seconds)
        before = [cpu_seconds(server) for server in servers.values()]
        runs = await in_turns(sides, messages, clients, arguments.rounds, arguments.seconds)
        for (checkout, server), earlier, own in zip(servers.items(), before, runs, strict=True):
            whole = Run([latency for run in own for latency in run.latencies], sum(run.seconds for run in own))
            spent = [now - then for now, then in zip(cpu_seconds(server), earlier, strict=True)]
            cpu_ms = [1000 * each / len(whole.latencies) for each in spent]
            rows.append([checkout, clients, whole.p50_ms, whole.rate, *cpu_ms, sum(cpu_ms)])
        if arguments.beside:
            pairs = list(zip(*runs, strict=True))
            shares = [a.p50_ms / b.p50_ms for a, b in pairs], [a.rate / b.rate for a, b in pairs]
            ratios.append([clients, *("{1:.2f} ({0:.2f} to {2:.2f})".format(*statistics.quantiles(s)) for s in shares)])

    print(f"{count_tokens(request)} tokens, {len(QUESTIONS)} questions\n")
    processes = ["CPU ms a request: HTTP", "engine process", "vLLM's own processes", "all"]
    print_table(["checkout", "clients", "p50 ms", "requests/s", *processes], rows)
    if ratios:
        print_table(["clients", "p50 over the other's (quartiles)", "requests/s over the other's (quartiles)"], ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, help="checkpoint/tokenizer.json of the Fev package")
    parser.add_argument("--beside", type=Path, help="a checkout of another commit, to be measured in turns with this")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each run")
    arguments = parser.parse_args()
    with free_model(arguments.tokenizer) as (package, env), contextlib.ExitStack() as stack:
        servers = {
            checkout: stack.enter_context(Server(FAKE, "--model-dir", package, *PATIENT, env=env, cwd=checkout))
            for checkout in filter(None, [ROOT, arguments.beside])
        }
        uvloop.run(measure(servers, arguments))


if __name__ == "__main__":
    main()
