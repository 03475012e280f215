"""What overlays cost: `python -m benchmarks.overlays [--overlays 8 32]`, on random weights at Fev's width.

A server with the released adapter alone takes turns with servers that also have overlays, whose requests take their
models in turn. All are loaded at once, so a GPU needs 13 GiB for each.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks.load import MIB, Pool, print_table, sized_request
from fev4b_vllm.tools.timing import closed_loop
from tests.support.backbone import empty_backbone
from tests.support.overlays import overlay_flags
from tests.support.package import FULL_WIDTH, build_overlay, build_package
from tests.support.server import PATIENT, REAL, Server, post_bytes

CUDA = torch.cuda.is_available()


async def rate(server: Server, request: dict[str, Any], arguments: argparse.Namespace) -> float:
    """Requests a second."""
    names = [card["name"] for card in server.http.get("/v1/models").json()["models"]]
    messages = itertools.cycle([post_bytes(request | {"model": name}) for name in names])
    pool = Pool(server.port)
    run = await closed_loop(lambda: pool.succeed(next(messages)), arguments.clients, arguments.seconds)
    pool.close()
    return run.rate


def tensor_bytes(layers: int, overlays: int, dtype: torch.dtype) -> int:
    """As they are laid out on a GPU."""
    return sum(each.nbytes for each in empty_backbone(FULL_WIDTH, layers, dtype, overlays=overlays).parameters())


def report(servers: dict[int, Server], arguments: argparse.Namespace) -> None:
    def count_tokens(request: dict[str, Any]) -> int:
        tokens: int = servers[0].http.post("/v1/tokenize", json=request).json()["input_tokens"]
        return tokens

    request = sized_request(arguments.tokens, count_tokens)
    rates: dict[int, list[float]] = {count: [] for count in servers}
    for round_number in range(arguments.rounds):
        # The machine's speed drifts, so each ratio comes from neighbouring runs, in either order.
        for count in sorted(servers, reverse=round_number % 2 == 1):
            rates[count].append(asyncio.run(rate(servers[count], request, arguments)))

    numerics = servers[0].http.get("/v1/models").json()["models"][0]["numerics"]
    dtype, tokens, rows = getattr(torch, numerics), count_tokens(request), []
    for count in servers:
        shares = [own / alone for own, alone in zip(rates[count], rates[0], strict=True)]
        low, median, high = statistics.quantiles(shares, n=4)
        added = (tensor_bytes(32, count, dtype) - tensor_bytes(32, 0, dtype)) / MIB
        speed = tokens * statistics.median(rates[count])
        rows.append([count, speed, f"{median:.1%} ({low:.1%} to {high:.1%})", added, added / max(count, 1)])
    print(f"{arguments.layers} layers in {numerics}, {tokens} tokens, {arguments.clients} clients\n")
    header = ["overlays", "tokens/s", "of one adapter's (quartiles)", "MiB added to 32 layers", "for each overlay"]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--overlays", type=int, nargs="+", default=[8])
    parser.add_argument("--layers", type=int, default=32 if CUDA else 4)
    parser.add_argument("--tokens", type=int, default=125)
    parser.add_argument("--clients", type=int, default=32 if CUDA else 9)
    parser.add_argument("--seconds", type=float, default=2, help="after which a client sends no more requests")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    # Freed memory is kept, as by CUDA's allocator. Otherwise a CPU run mostly times page faults.
    env = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        package = build_package(Path(scratch, "package"), FULL_WIDTH, arguments.layers)
        seeds = range(1, max(arguments.overlays) + 1)
        flags = overlay_flags({f"team-{n}": build_overlay(package, Path(scratch, str(n)), seed=n) for n in seeds})
        common = ("--model-dir", package, "--dtype", arguments.dtype, *PATIENT)
        servers = {
            count: stack.enter_context(Server(REAL, *common, *flags[:count], env=env, start_seconds=3600))
            for count in (0, *arguments.overlays)
        }
        report(servers, arguments)


if __name__ == "__main__":
    main()
