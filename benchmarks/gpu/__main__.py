"""Parity, speed and memory on a GPU, within 8 minutes: `python -m benchmarks.gpu`.

Where vLLM's CUDA build is installed, it measures the whole server. Elsewhere it measures the shipped backbone in CUDA
graphs, for which torch, Triton, transformers, PEFT, psutil and fla-core are enough. It needs no network. The weights
are random, in Fev's shape, and take 9 GB in the temporary folder. The oracle alone holds 16 GiB on the GPU.
"""

import argparse
import functools
import gc
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.sizes import REAL, REHEARSAL
from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.errors import StartupError
from tests.support.card.driver import CUDA_WHEEL, build_driver_for_vllm, variables_for

_TIDY_SECONDS = 20  # to stop the server, and delete the weights


class OutOfTime(KeyboardInterrupt):
    """asyncio's callbacks would swallow any other kind of exception."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", action="store_true", help="measure the backbone alone, even with vLLM at hand")
    parser.add_argument("--profile", action="store_true", help="as --backbone, and list the costliest kernels")
    parser.add_argument("--quantization", choices=["int8"], help="of the server")
    parser.add_argument("--minutes", type=float, default=8, help="after which it stops, with what it has printed")
    parser.add_argument("--rehearse", action="store_true", help="run it all on a CPU, with a tiny model")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Without one, use --rehearse.")
    if arguments.quantization and (arguments.backbone or arguments.profile or not CUDA_WHEEL):
        parser.error("--quantization is measured through the server, which needs vLLM's CUDA build.")
    sys.stdout.reconfigure(line_buffering=True)

    started, seconds = time.monotonic(), max(1, 60 * arguments.minutes - _TIDY_SECONDS)
    signal.signal(signal.SIGALRM, _run_out_of_time)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            verdict = "PASS" if _run(arguments, Path(scratch), started + seconds) else "FAIL"
        except OutOfTime:
            verdict = "\nUNFINISHED (raise --minutes)"
        except StartupError as error:
            verdict = f"\n{error}\nFAIL"
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    print(f"{verdict}, after {time.monotonic() - started:.0f} s")
    return 0 if verdict == "PASS" else 1


def _run_out_of_time(*_: object) -> None:
    raise OutOfTime


def _run(arguments: argparse.Namespace, scratch: Path, deadline: float) -> bool:
    if arguments.rehearse:
        _pretend_a_card(scratch)
    from benchmarks.gpu import measure  # only now, because Triton reads its mode when it is imported

    gc.freeze()  # or each `free_the_gpu` would walk all the imported modules
    server = None
    if CUDA_WHEEL and not (arguments.backbone or arguments.profile):
        from benchmarks.gpu.server import measure_server

        stand_in = _stand_in_server(scratch) if arguments.rehearse else {}
        server = functools.partial(measure_server, int8=bool(arguments.quantization), **stand_in)
    return measure.run(REHEARSAL if arguments.rehearse else REAL, scratch, server, arguments.profile, deadline)


def _pretend_a_card(scratch: Path) -> None:
    from tests.support.card import device, kernels

    # Inductor would reuse CPU code that it made for another vector width, which gives NaN. So only tests share a cache.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("REHEARSAL_CACHE", str(scratch / "inductor"))
    BUCKETS[:] = [32, 96, 160]
    device.show_torch_a_card((9, 0), 80 << 30)
    kernels.as_on_a_gpu((9, 0), backend="inductor")


def _stand_in_server(scratch: Path) -> dict[str, Any]:
    from tests.support.server import FAKE

    env = variables_for({"capability": (9, 0), "gib": 80, "kernels": "quick"}, build_driver_for_vllm(scratch))
    return {"command": [*FAKE, "--max-model-len", "512"], "env": env}


if __name__ == "__main__":
    sys.exit(main())
