"""What a step asks of a GPU, counted without one: `python -m benchmarks.launches [--quantization int8]`.

The fused backend's kernels are built for a card, and its step runs at Fev's full shape on tensors that hold no data.
The bytes are those of the tensors that each launch is given, so they include what a kernel skips or finds in a cache.
It fails if a new length makes a function compile again, or a kernel needs more shared memory than the card has.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.load import print_table
from tests.support.card import compiling
from tests.support.card.device import SHARED_MEMORY, show_torch_a_card, show_triton_a_card
from tests.support.package import FULL_WIDTH

VOCABULARY = FULL_WIDTH["vocab_size"]

# The first pattern that matches a kernel's name says which part it belongs to.
PARTS = {
    "LoRA's A, in BF16": "fill_reduced",
    "INT8 products": "_int_mm$",
    "BF16 products": "(add)?mm$",
    "the delta rule": "chunk_",
    "attention": "_flash",
    "all else": "",
}


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, kernel: str, arguments: Iterable[Any]) -> None:
        part = next(part for part, pattern in PARTS.items() if re.match(pattern, kernel))
        tensors = {id(each): each for each in arguments if isinstance(each, torch.Tensor)}.values()
        self.counts[part] += 1
        self.bytes[part] += sum(each.nbytes for each in tensors if VOCABULARY not in each.shape)  # not the embeddings

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if not operation.is_view and "empty" not in name and name != "_reinterpret_tensor":
            self.add(name, tree_leaves((args, kwargs, result)))
            if name == "fill_reduced" and args[2] is not None:
                self.add("masked_fill_", args[2:])
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--overlays", type=int, default=0)
    parser.add_argument("--capability", choices=["{}.{}".format(*each) for each in SHARED_MEMORY], default="9.0")
    arguments = parser.parse_args()
    capability = tuple(map(int, arguments.capability.split(".")))
    launches = Launches()
    show_torch_a_card(capability, 24 << 30)
    show_triton_a_card(capability)
    compiling.show_inductor_a_card(capability, "meta")
    compiling.build_in_place_of_launching(launches.add)

    from fev4b_vllm.backbone import fused
    from fev4b_vllm.backbone.layout import BUCKETS, TUNING_TOKENS
    from tests.support.backbone import empty_backbone, step
    from tests.support.card.kernels import compile_with

    fused.host_cu_seqlens = lambda positions, padding: [0, len(positions)]  # meta tensors have no values
    compile_with(compiling.build_with_inductor)
    backbone = empty_backbone(FULL_WIDTH, 32, overlays=arguments.overlays, int8=bool(arguments.quantization))
    rows = []
    with torch.inference_mode():
        for tokens in (TUNING_TOKENS, BUCKETS[-1]):  # as the server begins
            backbone(*step([[0] * tokens], device="meta"), fused.FusedBackend)
        for tokens in arguments.tokens:
            inputs = step([[0] * tokens], device="meta")
            launches.counts.clear()
            launches.bytes.clear()
            with torch.compiler.set_stance("fail_on_recompile"), launches:
                backbone(*inputs, fused.FusedBackend)
            parts = [part for part in PARTS if launches.counts[part]]
            rows += [[tokens, part, launches.counts[part], launches.bytes[part] / 1e9] for part in parts]
            rows.append([tokens, "total", launches.counts.total(), launches.bytes.total() / 1e9])
    print_table(["tokens", "part", "launches", "GB"], rows)
    if max(compiling.shared_memory.values()) > SHARED_MEMORY[capability]:
        raise SystemExit(f"A kernel needs too much shared memory: {compiling.shared_memory}")


if __name__ == "__main__":
    main()
