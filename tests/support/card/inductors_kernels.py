"""`python -m tests.support.card.inductors_kernels PACKAGE [int8]`: Inductor's CUDA code, in Triton's interpreter.

It prints how far the two backends' states are apart, in steps of two lengths that share one compilation.
"""

import sys
from pathlib import Path

import torch

from tests.support.card import compiling, kernels
from tests.support.card.device import show_torch_a_card

CAPABILITY = (8, 6)


def interpret_inductors_kernels():
    """libdevice is NVIDIA's binary, so NumPy stands in for it."""
    import numpy as np
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.interpreter import TensorHandle

    def elementwise(function):
        def apply(x):
            result = function(x.handle.data)
            kind = tl.int1 if result.dtype == bool else x.dtype
            return tl.tensor(TensorHandle(result, kind), tl.block_type(kind, x.shape) if x.shape else kind)

        return apply

    functions = {"rsqrt": lambda x: x**-0.5, "nearbyint": np.rint}
    for name in ("rsqrt", "nearbyint", "exp", "log1p", "sqrt", "sin", "cos"):
        setattr(triton_helpers.libdevice, name, elementwise(functions.get(name) or getattr(np, name)))
    triton_helpers.max2, triton_helpers.min2 = tl.max, tl.min  # it would run their own reductions an element at a time

    run = CachingAutotuner.run

    def with_large_blocks(self, *args, **kwargs):
        """The interpreter's time goes by the number of blocks."""
        sizes = self.configs[0].kwargs
        sizes |= {name: max(size, 64 if "R0" in name else 256) for name, size in sizes.items() if "BLOCK" in name}
        return run(self, *args, **kwargs)

    CachingAutotuner.run = with_large_blocks


def main(package, int8):
    show_torch_a_card(CAPABILITY, 24 << 30)
    kernels.as_on_a_gpu(CAPABILITY, compiling.build_with_inductor)
    compiling.show_inductor_a_card(CAPABILITY, "cpu")
    interpret_inductors_kernels()

    from fev4b_vllm.backbone import weights
    from fev4b_vllm.backbone.fused import FusedBackend
    from fev4b_vllm.backbone.reference import ReferenceBackend
    from fev4b_vllm.backbone.tags import is_read
    from tests.support.backbone import load_backbone, some_read, step

    # The product's BF16 code in FP32, where a small error shows.
    weights.UpcastProjection = lambda base, adapters: weights.ConcatLoraProjection(base.float(), adapters)
    kernels.ATTENTION_DTYPE = torch.float32
    backbone = load_backbone(package, torch.float32, overlays=[package.parent / "overlay"], int8=int8)
    with torch.inference_mode():
        for lengths, tokens in (([70, 49], 128), ([50], 64)):
            prompts = [some_read(list(range(n, n + length)), n % 2) for n, length in enumerate(lengths)]
            inputs = step(prompts, tokens)
            reads = is_read(inputs[0]) & ~inputs[2]
            found, expected = (backbone(*inputs, backend) for backend in (FusedBackend, ReferenceBackend))
            assert found[~reads].isnan().all()
            print(((found - expected).norm(dim=1) / expected.norm(dim=1))[reads].max().item())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int8="int8" in sys.argv)
