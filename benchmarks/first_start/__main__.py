"""Whether Fev starts on a GPU of a given size, without a GPU: `python -m benchmarks.first_start --card-gib 15`.

It runs the server's engine on vLLM's official wheel (the `cuda` extra), at Fev's full shape, on tensors that hold no
data. It prints the memory and the operations of each phase, and exits with 1 if the start fails. The reference backend,
which serves after a fallback, is `--enforce-eager`.
"""

import argparse
import asyncio
import itertools
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.load import print_table
from fev4b_vllm.cli.flags import add_flags, read_flags
from fev4b_vllm.engine.child.memory import GIB, RESERVE_BYTES
from fev4b_vllm.engine.client import EngineProcess
from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import adapter
from fev4b_vllm.model.checkpoint import describe_decider
from fev4b_vllm.model.files import read_json
from fev4b_vllm.model.schemas import AdapterConfig
from fev4b_vllm.model.spec import Adapter, DecisionModel, Model, OverlayBase
from fev4b_vllm.settings import MAX_OVERLAYS, EngineSettings
from tests.support.card.driver import CUDA_WHEEL, build_driver_for_vllm
from tests.support.package import FULL_WIDTH, WIDTH_27B, build_package
from tests.support.v13 import make_v13

CONTEXT_BYTES = GIB // 2  # what CUDA takes of a card before any tensor. Assumed, as RESERVE_BYTES is.
CAPABILITY = (8, 6)  # of the A10G and the RTX 30 series
SIZES = {"4b": (FULL_WIDTH, 32), "27b": (WIDTH_27B, 64)}  # the width, and the layers


def hollow_model(folder: Path, name: str, overlays: int, size: str) -> Model:
    """Described without the usual check of its files, which would hash 8 GB of zeros."""
    build_package(folder, *SIZES[size], hollow=True)
    if name == "v1.3":
        make_v13(folder / "checkpoint")
        return describe_decider(folder / "checkpoint", name)
    path, names = folder / "adapter" / adapter.WEIGHTS, ["fev-4b", *(f"overlay-{n}" for n in range(overlays))]
    adapters = [Adapter(name, path=path, origin="released") for name in names]
    base = OverlayBase("", read_json(folder / "adapter" / adapter.CONFIG, AdapterConfig), {}, {}, 0)
    return replace(describe_decider(folder / "checkpoint", "fev-4b"), adapters=adapters, overlay_base=base)


async def start(model: Model, settings: EngineSettings) -> EngineInfo:
    engine = EngineProcess(model, settings, "benchmarks.first_start.host")
    try:
        info = await engine.start()
        if isinstance(model, DecisionModel) and model.spare_slots:
            fault = await engine.load_adapter(model.slots - 1, model.adapters[0].path.read_bytes())
            assert fault is None, fault
        return info
    finally:
        await engine.close()


def print_phases(calls: list[dict[str, Any]]) -> None:
    rows = []
    for phase, grouped in itertools.groupby(calls, key=lambda call: call["phase"]):
        of_phase = list(grouped)
        counts = [f"{sum(call[name] for call in of_phase):,}" for name in ("operations", "compilations")]
        sizes = [f"{max(call[name] for call in of_phase) / GIB:.2f}" for name in ("peak_bytes", "graph_bytes")]
        rows.append([phase, len(of_phase), *counts, *sizes])
    print_table(["phase", "calls", "operations", "compilations", "peak GiB", "of that, kept by graphs"], rows)
    peak, besides = max(call["peak_bytes"] for call in calls), CONTEXT_BYTES + RESERVE_BYTES
    print(
        f"Tensors take up to {peak / GIB:.2f} GiB. With {besides / GIB:.1f} GiB assumed for CUDA's context, kernels "
        f"and workspaces, that is {(peak + besides) / GIB:.2f} GiB."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--card-gib", type=float, required=True, help="the card's memory: about 15 if sold as 16 GB, and 22 as 24 GB"
    )
    parser.add_argument("--model", choices=["fev", "v1.3"], default="fev", help="v1.3 is pplx-decider; no overlays")
    parser.add_argument("--size", choices=SIZES, default="4b", help="27b is the shape of pplx-decider's larger model")
    parser.add_argument("--overlays", type=int, default=0, choices=range(MAX_OVERLAYS + 1), metavar="N")
    parser.add_argument(
        "--max-overlays", type=int, metavar="N", help="reserve room as --overlay-dir does, and then load an overlay"
    )
    parser.add_argument(
        "--profiling-step",
        action="store_true",
        help="add this step of vLLM's, which it skips for a model with no cache",
    )
    add_flags(parser, EngineSettings)
    arguments = parser.parse_args()
    if not CUDA_WHEEL:
        parser.error("This needs vLLM's official wheel. Run it with `uv run --extra cuda`.")

    with tempfile.TemporaryDirectory() as scratch:
        folder, free = Path(scratch), int(arguments.card_gib * GIB) - CONTEXT_BYTES
        card = {"capability": CAPABILITY, "free_bytes": free, "tensor_bytes": free - RESERVE_BYTES}
        (folder / "card").write_text(json.dumps(card | {"profiling_step": arguments.profiling_step}))
        (folder / "calls").touch()
        # The stand-in driver also hides any real GPU.
        os.environ |= {"HOLLOW_CARD": scratch, "LD_LIBRARY_PATH": str(build_driver_for_vllm(folder))}
        try:
            settings = read_flags(EngineSettings, arguments)
            model = hollow_model(folder / "model", arguments.model, arguments.overlays, arguments.size)
            model = replace(model, spare_slots=arguments.max_overlays + 1 if arguments.max_overlays else 0)
            info = asyncio.run(start(model, settings))
            verdict = f"PASS: it starts with {info.device}, for prompts of up to {info.max_prompt_tokens} tokens."
        except StartupError as error:
            verdict = f"FAIL: {error}"
        if calls := list(map(json.loads, (folder / "calls").read_text().splitlines())):
            print_phases(calls)
            if calls[-1]["peak_bytes"] > card["tensor_bytes"]:
                verdict = f"FAIL: it runs out of memory in this phase: {calls[-1]['phase']}."
    print(f"On a card of {arguments.card_gib:g} GiB, {verdict}")
    return 0 if verdict.startswith("PASS") else 1


if __name__ == "__main__":
    sys.exit(main())
