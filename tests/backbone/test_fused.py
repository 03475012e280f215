"""The fused backend without a GPU: its launches, its memory, and the parity check that it must pass at each start."""

import asyncio
import functools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_leaves
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from benchmarks.gpu.graphed import GraphedBackbone
from fev4b_vllm.backbone import fused, layout, reference
from fev4b_vllm.backbone.footprint import step_bytes
from fev4b_vllm.backbone.fused import FusedBackend
from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.backbone.tags import is_read, tagged
from fev4b_vllm.engine.child.parity import BACKENDS_MAY_DIFFER, REPEATS_MAY_DIFFER, ParityCheck, difference
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.errors import FastPathFailed
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import MAX_OVERLAYS, ModelSettings
from tests.support.backbone import all_read, backbone_config, empty_backbone, load_backbone, some_read, step
from tests.support.card import kernels
from tests.support.card.graphs import Graph, as_launch, emulate_graphs
from tests.support.card.hollow import Hollow, hollow_kernels
from tests.support.package import FULL_WIDTH, NARROW, WIDTH_27B, build_package, text_config

BUCKETS = [32, 96, 160, 256]


@pytest.fixture
def unfused(monkeypatch):
    monkeypatch.setattr(fused, "_compiled", lambda method: method)


@pytest.fixture
def grids_only(monkeypatch):
    """Triton's launches are told to a graph with their grids, and not run."""

    def launch(kernel, *args, grid, warmup, **kwargs):
        named = kwargs | dict(zip(kernel.arg_names, args, strict=False))
        constants = {name: each for name, each in named.items() if not isinstance(each, torch.Tensor)}
        if Graph.capturing:
            Graph.capturing.launches.append((kernel.__name__, None, grid(named) if callable(grid) else grid, constants))

    monkeypatch.setattr(JITFunction, "run", launch)
    monkeypatch.setattr(Autotuner, "run", lambda self, *a, **k: self.fn.run(*a, **k, **self.configs[0].all_kwargs()))


def launches(backbone, inputs):
    graph = Graph()
    graph.capture_begin()
    try:
        backbone(*inputs, FusedBackend)
    finally:
        graph.capture_end()
    return [
        (name, [each.shape if isinstance(each, torch.Tensor) else str(each) for each in tree_leaves(arguments)])
        for name, _, *arguments in graph.launches
    ]


@pytest.mark.parametrize(("width", "tp_size"), [(FULL_WIDTH, 1), (WIDTH_27B, 2)], ids=["fev", "27b"])
def test_it_never_waits_for_the_device(unfused, grids_only, width, tp_size):
    """A meta tensor has no values, so whatever would read one on the host raises."""
    backbone, inputs = empty_backbone(width, 4, tp_size=tp_size), step([[1] * 100], 128, "meta")
    assert backbone(*inputs, FusedBackend).shape == (128, width["hidden_size"])
    with pytest.raises(RuntimeError, match="meta tensor"):
        backbone(*inputs, ReferenceBackend)


def test_unlike_steps_of_one_bucket_make_the_same_launches(unfused, grids_only, package, overlays):
    backbone = load_backbone(package, torch.bfloat16, overlays=overlays.values())
    steps = [[[1] * 250], [some_read([2] * 49, 3)] * 5, [[3] * 4, all_read([4] * 65, 2), some_read([5] * 187, 1)]]
    first, *others = (launches(backbone, step(prompts, 256)) for prompts in steps)
    assert {"chunk_fwd_kernel_o", "_flash_attention_forward"} <= {name for name, _ in first}
    assert others == [first, first]
    assert launches(backbone, step(steps[0], 320)) != first


def test_one_adapter_pays_nothing_for_the_choice(unfused, grids_only):
    inputs = step([[1] * 100], 128, "meta")
    one, two = (
        Counter(name for name, _ in launches(empty_backbone(FULL_WIDTH, 4, overlays=n), inputs)) for n in (0, 1)
    )
    adapted_projections = 4 * 2 + 3
    assert (two - one)["ne"] == adapted_projections and not one["ne"] and not one - two


@pytest.mark.parametrize(
    ("backend", "dtype", "width", "tp_size", "overlays", "int8"),
    [
        (FusedBackend, torch.bfloat16, FULL_WIDTH, 1, 0, False),
        (FusedBackend, torch.bfloat16, FULL_WIDTH, 1, MAX_OVERLAYS, False),
        (FusedBackend, torch.bfloat16, FULL_WIDTH, 4, MAX_OVERLAYS, False),
        (FusedBackend, torch.bfloat16, WIDTH_27B, 4, 0, False),
        (ReferenceBackend, torch.bfloat16, FULL_WIDTH, 1, 0, False),
        (ReferenceBackend, torch.float32, FULL_WIDTH, 1, MAX_OVERLAYS, False),
        (FusedBackend, torch.bfloat16, FULL_WIDTH, 1, 0, True),
        (FusedBackend, torch.bfloat16, WIDTH_27B, 2, MAX_OVERLAYS, True),
        (ReferenceBackend, torch.float32, FULL_WIDTH, 1, 0, True),
    ],
)
def test_the_memory_estimate_is_a_close_upper_bound(
    unfused, monkeypatch, backend, dtype, width, tp_size, overlays, int8
):
    """For one prompt, and for as many as a step has slots, on a card where torch has no fused attention."""
    monkeypatch.setattr(reference, "_ATTENTION_BACKENDS", [SDPBackend.MATH])
    width = width | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
    shape, shortest = backbone_config(text_config(width, 4)), layout.SHORTEST_PROMPT
    with Hollow() as card:  # not in inference mode, which would hide the temporaries inside attention
        hollow_kernels(card, monkeypatch.setattr)
        backbone = empty_backbone(width, 4, dtype, tp_size, overlays, device="cpu", int8=int8)
        for tokens in (layout.BUCKETS[-1], 16384):
            measured = 0
            for prompts in ([some_read([0] * tokens)], [some_read([0] * shortest)] * (tokens // shortest)):
                inputs, before = step(prompts, tokens), card.live_bytes
                card.reset_peak()
                backbone(*inputs, backend)
                measured = max(measured, card.peak_bytes - before)
            assert (
                measured <= step_bytes(shape, tokens, dtype, tp_size, backend is FusedBackend, int8) <= 1.4 * measured
            )


@pytest.mark.parametrize("lengths", [[1], [3000, 60, 1100]], ids=["vllm's shortest dummy run", "above every bucket"])
def test_steps_that_no_graph_holds(narrow, unfused, monkeypatch, lengths):
    kernels.quick_delta_rule(monkeypatch.setattr)
    backbone = load_backbone(narrow, torch.bfloat16)
    inputs = step([tagged([n % 1000 for n in range(each)], 0, range(0, each, 20)) for each in lengths])
    found, expected = (
        backbone(*inputs, backend).float()[is_read(inputs[0])] for backend in (FusedBackend, ReferenceBackend)
    )
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03


def test_a_read_that_finds_no_slot_gets_no_others_state(narrow, unfused, monkeypatch):
    kernels.quick_delta_rule(monkeypatch.setattr)
    backbone, inputs = load_backbone(narrow, torch.bfloat16), step([all_read(list(range(50)))] * 2, 128)
    found, expected = (backbone(*inputs, backend).float() for backend in (FusedBackend, ReferenceBackend))
    slots = layout.most_reads(128)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1))[:slots].max() < 0.03
    assert found[slots:].isnan().all() and expected[:100].isfinite().all()


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("narrow"), NARROW)


@pytest.fixture
def prove(narrow, unfused, monkeypatch):
    emulate_graphs(monkeypatch.setattr)
    kernels.quick_delta_rule(monkeypatch.setattr)
    samples = Samples(builder_for(load_model(ModelSettings(model_dir=narrow))))

    def prove(longest=512, buckets=BUCKETS):
        readout = load_file(narrow / "checkpoint/readout.safetensors")["weight"]
        engine = GraphedBackbone(load_backbone(narrow, torch.bfloat16), readout, buckets, 1024)
        subject, other = (with_whole_readout(make(longest)) for make in (samples.subject, samples.neighbour))
        Graph.replayed.clear()
        parity = asyncio.run(ParityCheck(engine, subject, other, buckets, 1024).run())
        return parity, {size for size, (graph, _) in engine.graphs.items() if graph in Graph.replayed}

    return prove


@pytest.mark.parametrize("buckets", [BUCKETS, [64, 96, 128, 160, 960, 1024]])
def test_a_right_backend_passes_in_every_bucket(prove, buckets):
    parity, replayed = prove(buckets=buckets)
    assert 0 < parity.difference < BACKENDS_MAY_DIFFER / 3 and parity.noise == 0
    assert replayed == set(buckets) - {32}  # only the watchdog's prompt is that short


@pytest.mark.parametrize("bucket", [96, 256])
def test_a_difference_between_identical_runs_is_reported(prove, monkeypatch, bucket):
    torch.manual_seed(0)
    change_attention(
        monkeypatch, lambda output, _, key, __: output * (1 + 0.01 * (len(key) == bucket) * torch.randn_like(output))
    )
    assert prove()[0].noise > REPEATS_MAY_DIFFER


@given(st.integers(0, 2**32), st.floats(-50, 50), st.floats(0, 1))
def test_only_what_changes_probabilities_counts_as_a_difference(seed, shift, share):
    logits = torch.randn(3, 255, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    shifted = logits * (1 + share) + shift * torch.tensor([[1], [-1], [0.5]])
    assert difference(logits.tolist(), shifted.tolist()) == pytest.approx(share, abs=1e-9)


def change_attention(monkeypatch, change):
    attention = FusedBackend.attention
    monkeypatch.setattr(
        FusedBackend, "attention", lambda self, *given, **k: change(attention(self, *given, **k), *given)
    )


def causal_attention(monkeypatch):
    flash = torch.ops.aten._flash_attention_forward
    monkeypatch.setattr(
        torch.ops.aten, "_flash_attention_forward", lambda *a, **k: flash(*a, **k | {"is_causal": True})
    )


def forgetful_delta_rule(monkeypatch):
    right = FusedBackend.gates
    monkeypatch.setattr(FusedBackend, "gates", staticmethod(lambda decay, *rest: right(decay - 1, *rest)))


def not_a_number(monkeypatch):
    change_attention(monkeypatch, lambda output, *_: output * torch.nan)


def stale_padding(monkeypatch):
    monkeypatch.setattr(layout, "sequence_starts", lambda positions, padding: (positions == 0) & ~padding)


def faint_leak_from_a_neighbour(monkeypatch):
    """Far below what the comparison with the reference backend allows."""
    change_attention(monkeypatch, lambda output, query, key, value: output + 0.004 * value[:1, :1])


def boundaries_frozen_at_capture(monkeypatch):
    """As if they were computed on the host."""
    frozen = functools.cache(lambda tokens: torch.tensor([0, tokens], dtype=torch.int32))
    right = fused.device_cu_seqlens
    monkeypatch.setattr(
        fused, "device_cu_seqlens", lambda *inputs: frozen(len(inputs[0])) if Graph.capturing else right(*inputs)
    )


def overlapping_steps_share_their_logits(monkeypatch):
    latest = []

    async def score(engine, prompts, replica):
        latest[:] = engine.score(prompts)
        await asyncio.sleep(0.05)  # while a GPU would work
        return latest.copy()

    monkeypatch.setattr(GraphedBackbone, "score_in_one_step", score)


def wrong_at(tokens):
    def fault(monkeypatch):
        change_attention(monkeypatch, as_launch(lambda output, _, key, __: -output if len(key) in tokens else output))

    return fault


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (causal_attention, "not replayed"),
        (forgetful_delta_rule, "not replayed"),
        (not_a_number, "not replayed"),
        (stale_padding, "padding"),
        (boundaries_frozen_at_capture, "padding"),
        (faint_leak_from_a_neighbour, "neighbour"),
        (overlapping_steps_share_their_logits, "overlapped"),
        (wrong_at([256]), "replayed"),
        (wrong_at(range(257, 1025)), "above the largest bucket"),
    ],
)
def test_each_check_catches_its_fault(prove, monkeypatch, fault, check):
    fault(monkeypatch)
    with pytest.raises(FastPathFailed, match=f"in the check '{check}'"):
        prove()
