"""INT8: the products against Python's integers, the recipe against NumPy, and the backbone against transformers."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.linalg import hadamard

from fev4b_vllm.backbone import fused, int8
from fev4b_vllm.backbone.int8 import CublasProduct, Int8Embeddings, Int8Projection, OneDnnProduct
from fev4b_vllm.backbone.projection import Factors
from fev4b_vllm.backbone.quantized import Int8Backbone
from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.backbone.tags import is_read, tagged
from fev4b_vllm.backbone.weights import Weights
from fev4b_vllm.engine.child.drift import drift_between, is_gross, measure_drift
from fev4b_vllm.engine.child.parity import BACKENDS_MAY_DIFFER, ParityCheck
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.engine.child.selfcheck import self_check
from fev4b_vllm.errors import TooLossy
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import ModelSettings
from tests.backbone.test_overlays import Engine
from tests.backbone.test_reference import random_ids, worst_error
from tests.support.backbone import (
    CALIBRATION,
    all_read,
    load_backbone,
    on_each_tp_rank,
    read_package,
    some_read,
    step,
)
from tests.support.card import kernels
from tests.support.card.graphs import emulate_graphs
from tests.support.overlays import build_overlays
from tests.support.package import TINY, build_package
from tests.support.reference import Reference
from tests.support.server import ROOT

LIMIT = 0.08  # of a token's final state. Without its adapter, or with another's, it is off by several times that.


def no_adapter(weight):
    return [Factors(torch.empty(0, weight.shape[1]), torch.empty(len(weight), 0))]


def wrong_sums(quantize=int8._quantize_rows):
    """On the values that come nearest to overflowing 16 bits, and on random ones. FP32 holds all these sums."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(37, 1024, generator=generator)
    weight[0], weight[1], weight[2, ::2], weight[2, 1::2] = 1, -1, 64.5, 62.5
    integers, _ = quantize(weight)
    x = torch.randint(-127, 128, (5, 1024), generator=generator)
    x[0], x[1] = 127, -127
    exact = (x @ integers.long().T).float()
    products = (product(integers, torch.ones(37)) for product in (OneDnnProduct, CublasProduct))
    return [int((product(x.float()) != exact).sum()) for product in products]


def test_both_products_are_exact():
    assert wrong_sums() == [0, 0]


@pytest.mark.slow
def test_they_are_exact_without_vnni_only_because_pairs_are_limited():
    script = (
        f"from {__name__} import *; unlimited = lambda w: ((w / int8._scale(w)).round().to(torch.int8), None); "
        "print(*wrong_sums(), wrong_sums(unlimited)[0] > 0)"
    )
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    found = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=ROOT, text=True).split()
    assert found[:2] == ["0", "0"] and (found[2] == "True" or os.uname().machine != "x86_64")


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from([(64, 1), (384, 1), (512, 128), (96, 16)]))
def test_the_recipe_is_the_documented_one(seed, sizes):
    (width, head), rng = sizes, np.random.default_rng(seed)
    weight = torch.tensor(rng.standard_normal((24, width))).bfloat16()
    x, samples = rng.standard_normal((2, 50, width)) * rng.lognormal(size=width)
    w, block = weight.double().numpy(), np.gcd(width, 128)

    def floored(squares):
        return squares + 0.3 * np.sort(squares)[(width - 1) // 2]

    smoothing = (floored((w**2).sum(0)) / floored((samples**2).mean(0))) ** 0.25
    order = np.arange(width).reshape(-1, head).T.ravel()
    rotation = np.kron(np.eye(width // block), hadamard(block)) / block**0.5
    xs, ws = (x * smoothing)[:, order] @ rotation, (w / smoothing)[:, order] @ rotation
    x_step = abs(xs).max(1, keepdims=True) / 127
    w_step = np.maximum(abs(ws).max(1), abs(ws[:, ::2] + ws[:, 1::2]).max(1))[:, None] / 127
    expected = (np.round(xs / x_step) * x_step) @ (np.round(ws / w_step) * w_step).T

    ours = Int8Projection(weight, no_adapter(weight), torch.tensor(samples), head, torch.float32)
    found = ours(torch.tensor(x).float(), None).numpy()
    # In FP32, a value now and then rounds the other way.
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected - x @ w.T)


@pytest.mark.parametrize("outliers", ["known channels", "one head", "unforeseen"])
def test_outliers_cost_little(outliers):
    generator = torch.Generator().manual_seed(0)
    x, samples = torch.randn(2, 200, 2048, generator=generator)
    weight = torch.randn(256, 2048, generator=generator)
    if outliers == "known channels":
        x[:, :3], samples[:, :3], weight[:, :3] = 300 * x[:, :3], 300 * samples[:, :3], weight[:, :3] / 300
    elif outliers == "one head":
        x[:, :128] *= 30
    else:
        x[:, 5] = 30
    weight = weight.bfloat16()
    exact, ours = x @ weight.float().T, Int8Projection(weight, no_adapter(weight), samples, 128, torch.float32)
    plain = ((x / int8._scale(x)).round() * int8._scale(x)) @ weight.float().T
    errors = [(found - exact).norm() / exact.norm() for found in (ours(x, None), plain)]
    assert errors[0] < 0.025 < errors[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_far_below_an_int8_step_arrives_in_full(dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight, a, b = (torch.randn(size, generator=generator) for size in [(256, 512), (256, 512), (8, 512), (256, 8)])
    weight, b = weight.bfloat16(), b * 1e-3
    bare, tuned = (Int8Projection(weight, [Factors(a, each)], x, 64, dtype)(x, None).double() for each in (b * 0, b))
    update = (x @ a.T @ b.T).double()
    assert ((tuned - bare) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.15)
    assert dtype == torch.bfloat16 or worst_error(tuned - bare, update) < 1e-3


def test_zeros_stay_zeros():
    weight = torch.randn(16, 64).bfloat16()
    weight[3], weight[:, 5] = 0, 0
    ours = Int8Projection(weight, no_adapter(weight), torch.zeros(9, 64), 1, torch.float32)
    found = ours(torch.stack([torch.zeros(64), torch.randn(64)]), None)
    assert found.isfinite().all() and not found[0].any() and not found[1, 3]


def test_embeddings_are_within_half_a_step_of_each_group():
    table = (torch.randn(20_000, 64) * torch.rand(20_000, 64) ** 4).bfloat16()
    table[7] = 0
    errors = (Int8Embeddings(table)(torch.arange(len(table))) - table).abs().view(-1, 32)
    assert (errors.amax(1) <= table.float().view(-1, 32).abs().amax(1) * 0.501 / 127).all()


def test_a_step_with_overlays_on_both_devices(package, overlays, monkeypatch):
    reference, expected = Reference(package, package / "adapter"), []
    for folder in (package / "adapter", *overlays.values()):
        reference.load_adapter(folder)
        expected += reference.hidden_states(torch.tensor(random_ids(150)))
    inputs = step([all_read(random_ids(150), adapter) for adapter in range(4)])
    on_a_cpu = load_backbone(package, torch.float32, overlays=overlays.values(), int8=True)(*inputs, ReferenceBackend)
    assert 0.01 < worst_error(on_a_cpu, torch.stack(expected)) < LIMIT
    assert worst_error(on_a_cpu.roll(150, 0), torch.stack(expected)) > 3 * LIMIT
    kernels.with_a_gpus_products(monkeypatch.setattr)
    on_a_gpu = load_backbone(package, torch.float32, overlays=overlays.values(), int8=True)(*inputs, ReferenceBackend)
    assert torch.equal(on_a_cpu, on_a_gpu)


def test_what_a_neighbour_holds_changes_no_bit(package):
    backbone, prompt = load_backbone(package, torch.float32, int8=True), all_read(random_ids(60))
    backbone.embeddings.scales[7], backbone.embeddings.scales[8] = torch.nan, 1e6
    steps = [step([all_read([token] * 48), prompt, all_read([token] * 50)], 160) for token in (6, 7, 8)]
    first, *others = (backbone(*each, ReferenceBackend)[48:108] for each in steps)
    assert all(torch.equal(first, other) for other in others)


def test_a_step_of_another_length_changes_less_than_int8_does(package):
    """Some of torch's operations round the last bit by a tensor's size, and that can tip a rounding to an integer."""
    prompt, exact = all_read(random_ids(61)), load_backbone(package, torch.float32)
    backbone = load_backbone(package, torch.float32, int8=True)
    alone, batched = (
        backbone.run_alone(prompt, ReferenceBackend),
        backbone(*step([[5] * 499, prompt]), ReferenceBackend)[499:],
    )
    assert (alone - batched).norm() < (alone - exact.run_alone(prompt, ReferenceBackend)).norm()


def test_two_ranks_and_their_unquantized_states(package):
    ids, reads = random_ids(60), [20, 59]

    def work(*parts):
        backbone = Int8Backbone(*parts, [CALIBRATION], [tagged(ids, 0, reads)])
        return backbone.run_alone(all_read(ids), ReferenceBackend), backbone.unquantized_states

    expected = Reference(package, package / "adapter").hidden_states(torch.tensor(ids))
    for hidden, unquantized in on_each_tp_rank(package, 2, work):
        assert worst_error(hidden, expected) < LIMIT and worst_error(unquantized, expected[reads]) < 1e-5


def test_the_probes_teach_it_nothing(package):
    (shape, tensors, adapters), probes = read_package(package), ([], [all_read(random_ids(600))])
    weights = Weights(tensors, adapters, 2.0, torch.device("cpu"), torch.float32)
    without, beside = (Int8Backbone(shape, weights, calibration=[CALIBRATION], probes=each) for each in probes)
    smoothings = [
        [each for name, each in model.named_parameters() if "smoothing" in name] for model in (without, beside)
    ]
    assert len(smoothings[0]) == 17 and all(map(torch.allclose, *smoothings, [1e-4] * 17))


@pytest.fixture
def fused_backend(monkeypatch):
    monkeypatch.setattr(fused, "_compiled", lambda method: method)
    kernels.with_a_gpus_products(monkeypatch.setattr)
    kernels.quick_delta_rule(monkeypatch.setattr)
    emulate_graphs(monkeypatch.setattr)


def test_the_fused_backend_in_token_chunks(tmp_path, fused_backend, monkeypatch):
    """In FP32 and without rounding to integers, so that an error at the edge of a token chunk would show."""
    monkeypatch.setattr(kernels, "ATTENTION_DTYPE", torch.float32)
    backbone = load_backbone(build_package(tmp_path, TINY), torch.float32)
    backbone.token_chunk = 100
    inputs = step([some_read(random_ids(length)) for length in (230, 60)], 320)
    found, expected = (
        backbone(*inputs, backend)[:290][is_read(inputs[0][:290])] for backend in (fused.FusedBackend, ReferenceBackend)
    )
    assert worst_error(found, expected) < 1e-4


def test_the_checks_of_a_start_in_graphs(tmp_path, fused_backend, monkeypatch):
    tiny = build_package(tmp_path / "tiny", TINY)
    overlays = build_overlays(tiny, tmp_path)
    described = load_model(ModelSettings(model_dir=tiny, overlay=overlays))
    samples, readout = Samples(builder_for(described)), load_file(tiny / "checkpoint/readout.safetensors")["weight"]
    exact = Engine(load_backbone(tiny, torch.float32), readout, [], 1024)
    unquantized = [row for probe in samples.probes() for row in asyncio.run(exact.score_directly(probe, fused=False))]

    def start():
        backbone = load_backbone(tiny, torch.bfloat16, overlays=overlays.values(), int8=True)
        engine = Engine(backbone, readout, [96, 256], 1024)

        async def score(probe):
            return engine.score([probe])[0]

        drift = asyncio.run(measure_drift(score, samples.probes(), unquantized, described.temperature))
        subject, other = (with_whole_readout(make(300)) for make in (samples.subject, samples.neighbour))
        parity = asyncio.run(
            ParityCheck(engine, replace(subject, adapter=3), other, [96, 256], 1024, 0, drift.logits).run()
        )
        asyncio.run(self_check(engine, samples, replace(described, adapters=described.adapters[:2]), 200, 0, drift))
        return drift, parity

    drift, parity = start()
    assert drift.questions == 12 and 0 < drift.mean < drift.largest < 0.1
    assert parity.difference < parity.limit / 2 and parity.limit > BACKENDS_MAY_DIFFER and parity.noise == 0
    scale = int8._scale
    monkeypatch.setattr(int8, "_scale", lambda x: 40 * scale(x))  # under three bits
    with pytest.raises(TooLossy, match=r"--quantization=int8 moves the probabilities of 12 sample questions by 0\.\d"):
        start()


def test_drift_by_hand():
    before, after = [[0, 0, 9], [0, 0, 0]], [[2 * np.log(3), 0, 9], [5, 5, 5]]
    drift = drift_between(before, after, options=[2, 3], temperature=2)
    assert (drift.questions, drift.mean, drift.largest) == (2, pytest.approx(0.125), pytest.approx(0.25))
    assert drift.logits == pytest.approx(2 * np.log(3) / 9)


@pytest.mark.parametrize(
    ("after", "gross"), [([40.5, 0, -40], False), ([40, -40, 0], True), ([40, 0, np.nan], True)], ids=str
)
def test_a_sure_model_is_judged_by_its_logits(after, gross):
    drift = drift_between([[40, 0, -40]], [after], options=[2], temperature=1)
    assert drift.mean < 1e-9 and is_gross(drift) == gross
