"""The fused backend's kernels without a GPU. Each case has its own process, since Triton reads its mode at import."""

import re
import subprocess
import sys

import pytest
import torch

from tests.support.card.device import SHARED_MEMORY, show_torch_a_card
from tests.support.card.kernels import as_on_a_gpu
from tests.support.package import TINY, build_overlay, build_package
from tests.support.server import ROOT

pytestmark = pytest.mark.slow


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("flags", "most"),
    [("--capability 8.6", 499), ("--capability 9.0 --overlays 8 --quantization int8", 1050)],
    ids=["bf16", "int8"],
)
def test_the_kernels_compile_once_for_all_lengths_and_are_few(flags, most):
    report = python("-m", "benchmarks.launches", *flags.split(), "--tokens", "32", "125", "128", "4096", "16384")
    launches = dict(re.findall(r"^\| 128 \| (.+?) \| ([\d,]+) \|", report, re.MULTILINE))
    assert launches["the delta rule"] == "96" and ("INT8 products" in launches) == ("int8" in flags)
    assert 400 < int(launches["total"].replace(",", "")) <= most


@pytest.mark.parametrize(("flags", "limit"), [([], 1e-5), (["int8"], 0.03)], ids=["bf16", "int8"])
def test_inductors_cuda_kernels_in_tritons_interpreter(tmp_path, flags, limit):
    """With Fev's head size, and its two value heads to a key head, so that the same kernels are joined."""
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    package = build_package(tmp_path / "fev", TINY | heads)
    build_overlay(package, tmp_path / "overlay")
    errors = list(map(float, python("-m", "tests.support.card.inductors_kernels", package, *flags).split()))
    print(errors)
    assert len(errors) == 2 and max(errors) < limit


def compare_delta_rules(capability):
    """In FP32, at the real head size, with prompts that end before, on and after the edge of a chunk."""
    show_torch_a_card(capability, 24 << 30)
    as_on_a_gpu(capability)
    from fev4b_vllm.backbone.fused import FusedBackend
    from fev4b_vllm.backbone.reference import ReferenceBackend
    from tests.support.backbone import step

    torch.manual_seed(0)
    layout = step([[0] * length for length in (63, 4, 64, 130)], 288)
    query, key = torch.nn.functional.normalize(torch.randn(2, 288, 1, 128), dim=-1)
    value, log_decay, beta = (
        torch.randn(288, 3, 128),
        -torch.rand(288, 3) * torch.tensor([0.01, 1, 20]),
        torch.rand(288, 3),
    )
    expected = ReferenceBackend(*layout).delta_rule(query, key, value, log_decay, beta)
    backend = FusedBackend(*layout)
    gates = backend.gates(log_decay, beta, backend.positions)
    found = backend.delta_rule(query, key, value, *gates)
    value[63:67] = value[261:] = torch.nan
    beside_nan = backend.delta_rule(query, key, value, *gates)
    others = [*range(63), *range(67, 261)]
    print(
        ((found - expected).abs().max() / expected.abs().max()).item(), torch.equal(found[others], beside_nan[others])
    )


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids=str)
def test_the_delta_rule_in_tritons_interpreter(capability):
    script = f"from {__name__} import compare_delta_rules; compare_delta_rules({capability})"
    error, untouched_by_neighbours = python("-c", script).split()
    print("largest relative error:", error)
    assert float(error) < 1e-4 and untouched_by_neighbours == "True"


@pytest.mark.parametrize(("plugin", "warns"), [("", True), ("import fev4b_vllm.vllm_plugin.fev_model", False)])
def test_flas_advice_to_upgrade_triton_is_not_passed_on(plugin, warns):
    script = [
        "import logging, sys; logging.basicConfig(stream=sys.stdout)",
        plugin,
        "from tests.support.card import device",
        "device.show_torch_a_card((9, 0), 1 << 30); device.show_triton_a_card((9, 0))",
        "import fev4b_vllm.backbone.fused",
    ]
    assert ("upgrading Triton" in python("-c", "\n".join(script))) == warns
