"""Parity, speed and memory of the shipped backbone in CUDA graphs: `python -m benchmarks.gpu`.

It needs no vLLM and no network: torch, Triton, transformers, PEFT, psutil and fla-core are enough. The weights are
random, in Fev's shape, and take 9 GB in the temporary folder. The oracle alone holds 16 GiB on the GPU.
"""

import argparse
import os
import sys
import tempfile

import torch

from fev4b_vllm.backbone.layout import BUCKETS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="run it all on a CPU, with a tiny model")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take most of a step")
    arguments = parser.parse_args()
    if arguments.rehearse:
        with tempfile.TemporaryDirectory() as cache:
            # Inductor would reuse CPU code that it made for another vector width, which gives NaN.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            return 0 if _rehearse(arguments.profile) else 1
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU. Without one, use --rehearse.")
    from benchmarks.gpu import measure

    return 0 if measure.run(measure.REAL, arguments.profile) else 1


def _rehearse(profile: bool) -> bool:
    from tests.support.card import device, kernels

    BUCKETS[:] = [32, 96, 160]
    device.show_torch_a_card((9, 0), 80 << 30)
    kernels.as_on_a_gpu((9, 0), backend="inductor")
    from benchmarks.gpu import measure  # only now, because Triton reads its mode when it is imported

    return measure.run(measure.REHEARSAL, profile)


if __name__ == "__main__":
    sys.exit(main())
