"""GPU memory in the real shapes, from meta tensors, beside the server's own estimate: `python -m benchmarks.memory`."""

from benchmarks.load import print_table
from fev4b_vllm.backbone.fast import FastCore
from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.engine.child.hardware import Device
from fev4b_vllm.engine.child.memory import GIB, RESERVE_BYTES
from fev4b_vllm.settings import EngineSettings
from tests.support.backbone import meta_backbone
from tests.support.footprint import measured_step_bytes
from tests.support.full_size import full_size_kind
from tests.support.package import FULL_WIDTH


def main() -> None:
    rows = []
    for ranks, tokens in [(1, 16384), (1, 8192), (1, 4096), (1, 1024), (2, 16384)]:
        backbone = meta_backbone(FULL_WIDTH, 32, ranks=ranks)
        weights = sum(parameter.nbytes for parameter in backbone.parameters())
        step, graphs = (measured_step_bytes(backbone, each, FastCore) for each in (tokens, min(tokens, BUCKETS[-1])))
        kind = full_size_kind(EngineSettings(tensor_parallel_size=ranks), Device("card", 0, (8, 6)))
        sizes = [weights, step, graphs, weights + step + graphs, kind.tensor_bytes(tokens) + RESERVE_BYTES]
        rows.append([ranks, tokens, *(size / GIB for size in sizes)])
    print_table(["GPUs", "tokens", "weights", "step", "graphs", "peak", "asked for at start"], rows)


if __name__ == "__main__":
    main()
