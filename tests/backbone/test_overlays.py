"""Several adapters in one backbone, and the checks at start-up that must notice when the wrong one is used."""

import asyncio
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from benchmarks.gpu.graphed import GraphedBackbone
from fev4b_vllm.backbone import fused, model, projection
from fev4b_vllm.backbone.layout import SHORTEST_PROMPT
from fev4b_vllm.backbone.reference import TOKEN_CHUNK, ReferenceBackend
from fev4b_vllm.backbone.tags import adapters_of, ids_of, is_read, tagged
from fev4b_vllm.backbone.weights import replaceable_projection, unquantized_projection
from fev4b_vllm.engine.child.parity import BACKENDS_MAY_DIFFER, ParityCheck
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.engine.child.selfcheck import fault_of_new_adapter, self_check
from fev4b_vllm.errors import FastPathFailed, StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import MAX_OVERLAYS, ModelSettings
from tests.backbone.test_reference import random_ids, worst_error
from tests.support.backbone import all_read, load_backbone, step
from tests.support.card import kernels
from tests.support.card.graphs import Graph, emulate_graphs
from tests.support.overlays import build_overlays
from tests.support.package import FULL_WIDTH, NARROW, build_overlay, build_package
from tests.support.reference import Reference

BUCKETS = [96, 256, 768]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("narrow"), NARROW)


@given(st.lists(st.integers(0, FULL_WIDTH["vocab_size"] - 1), min_size=1), st.integers(0, MAX_OVERLAYS + 1))
def test_a_tag_survives_vllms_integers_and_no_token_changes_it(token_ids, adapter):
    reads, given = list(range(0, len(token_ids), 3)), token_ids.copy()
    tags = torch.tensor(tagged(given, adapter, reads), dtype=torch.int32)
    assert ids_of(tags).tolist() == token_ids == given and set(adapters_of(tags).tolist()) == {adapter}
    assert is_read(tags).nonzero()[:, 0].tolist() == reads


@pytest.mark.parametrize(
    ("dtype", "packed", "layers", "limit"),
    [
        (torch.float32, False, unquantized_projection, 1e-5),
        (torch.bfloat16, True, unquantized_projection, 0.04),
        (torch.bfloat16, True, replaceable_projection, 0.04),
        (torch.bfloat16, False, unquantized_projection, 0.04),
    ],
    ids=["fp32", "bf16", "bf16 with --overlay-dir", "bf16 as on a GPU"],
)
def test_every_token_of_a_step_with_the_most_overlays(narrow, tmp_path, monkeypatch, dtype, packed, layers, limit):
    """The first prompt ends one token past a token chunk's edge."""
    if not packed:
        monkeypatch.setattr(projection, "_onednn_takes", lambda weight: False)
    overlays = [build_overlay(narrow, tmp_path / str(n), seed=n) for n in range(1, MAX_OVERLAYS + 1)]
    turns = random.Random(0).sample(list(enumerate([narrow / "adapter", *overlays])), 1 + MAX_OVERLAYS)
    reference, prompts, expected = Reference(narrow, narrow / "adapter"), [], []
    for adapter, folder in turns:
        ids = random_ids(SHORTEST_PROMPT if prompts else TOKEN_CHUNK + 1, adapter)
        prompts.append(all_read(ids, adapter))
        reference.load_adapter(folder)
        expected += reference.hidden_states(torch.tensor(ids))
    backbone = load_backbone(narrow, dtype, overlays=overlays, projection=layers)
    hidden = backbone(*step(prompts, len(expected) + 40), ReferenceBackend)
    assert worst_error(hidden[: len(expected)], torch.stack(expected)) < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_overlay_that_overflows_changes_no_other(package, overlays, dtype):
    backbone = load_backbone(package, dtype, overlays=overlays.values())
    inputs = step([all_read(random_ids(50), adapter) for adapter in range(4)])
    before = backbone(*inputs, ReferenceBackend).unflatten(0, (4, 50))
    backbone.scale_adapters([2], torch.inf)
    after = backbone(*inputs, ReferenceBackend).unflatten(0, (4, 50))
    assert after[2].isnan().all() and torch.equal(after[[0, 1, 3]], before[[0, 1, 3]])


@pytest.mark.parametrize("int8", [False, True], ids=["", "int8"])
@pytest.mark.parametrize(
    ("dtype", "packed"), [(torch.float32, False), (torch.bfloat16, True), (torch.bfloat16, False)], ids=str
)
def test_an_adapter_that_is_loaded_later_is_as_if_it_had_been_there(narrow, tmp_path, monkeypatch, dtype, packed, int8):
    if not packed:
        monkeypatch.setattr(projection, "_onednn_takes", lambda weight: False)
    first, second, third = build_overlays(narrow, tmp_path).values()
    inputs = step([all_read(random_ids(50), adapter) for adapter in range(4)])
    load = partial(load_backbone, narrow, dtype, int8=int8, projection=replaceable_projection)
    expected = load(overlays=[first, second, third])(*inputs, ReferenceBackend)
    backbone = load(overlays=[first, first, third])
    assert not torch.equal(backbone(*inputs, ReferenceBackend), expected)
    backbone.load_adapter(2, load_file(second / "adapter_model.safetensors"))
    assert torch.equal(backbone(*inputs, ReferenceBackend), expected)


class Engine(GraphedBackbone):
    async def scale_adapters(self, adapters, factor):
        self.backbone.scale_adapters(adapters, factor)


@pytest.fixture
def start(narrow, tmp_path, monkeypatch):
    """Gives the fused backend in graphs, as it is after any fault has been put in."""
    monkeypatch.setattr(fused, "_compiled", lambda method: method)
    monkeypatch.setattr(projection, "_onednn_takes", lambda weight: False)
    emulate_graphs(monkeypatch.setattr)
    kernels.quick_delta_rule(monkeypatch.setattr)
    overlays = build_overlays(narrow, tmp_path)
    described = load_model(ModelSettings(model_dir=narrow, overlay=overlays))

    def start(alike=False):
        readout = load_file(narrow / "checkpoint/readout.safetensors")["weight"]
        backbone = load_backbone(
            narrow, torch.bfloat16, overlays=[narrow / "adapter"] * 3 if alike else overlays.values()
        )
        return Engine(backbone, readout, BUCKETS, 1400), Samples(builder_for(described)), described

    return start


def test_the_self_check_passes_and_leaves_the_weights_as_they_were(start):
    engine, samples, described = start()
    before = [each.clone() for each in engine.backbone.parameters()]
    asyncio.run(self_check(engine, samples, described, 800, 0))
    assert all(map(torch.equal, before, engine.backbone.parameters()))


def choosing(change):
    """A fault in which adapter each token gets."""
    return lambda patch: patch(model, "adapters_of", lambda tagged_ids: change(adapters_of(tagged_ids)))


def frozen_at_capture(adapters):
    """As if the choice were made on the host."""
    return adapters * 0 if Graph.capturing else adapters


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (choosing(frozen_at_capture), "'adapter' failed at 1.. tokens of support"),
        (choosing(lambda each: torch.where(each == 2, 3, each)), "'adapter' failed at 1.. tokens of legal"),
        (choosing(lambda each: each * (len(each) <= BUCKETS[-1])), "'adapter' failed at [78].. tokens of acme/sales"),
        (choosing(lambda each: None), "'overlays' failed at 1.. tokens of fev-4b"),
        (choosing(lambda each: each[:1].expand(len(each))), "'batch' failed at 1.. tokens"),
    ],
    ids=["frozen", "one takes another's", "lost in long steps", "all at once", "a neighbour's"],
)
def test_the_self_check_catches_a_wrong_choice(start, monkeypatch, fault, message):
    """Even among overlays that equal the released adapter, where the fault changes no answer yet."""
    fault(monkeypatch.setattr)
    with pytest.raises(StartupError, match=message):
        asyncio.run(self_check(*start(alike=True), 800, 0))


def test_the_self_check_covers_the_spare_slots(start, monkeypatch):
    engine, samples, described = start(alike=True)
    described = replace(described, adapters=described.adapters[:1], spare_slots=3)
    asyncio.run(self_check(engine, samples, described, 800, 0))
    choosing(frozen_at_capture)(monkeypatch.setattr)
    with pytest.raises(StartupError, match=r"'adapter' failed at [67].. tokens of a spare slot"):
        asyncio.run(self_check(start(alike=True)[0], samples, described, 700, 0))


@pytest.mark.parametrize(
    ("factor", "fault", "message"),
    [
        (1, None, None),
        (1e25, None, "the model returns NaN or infinity"),
        (1, choosing(frozen_at_capture), "a served step moves a probability by 0."),
    ],
)
def test_a_new_adapter_is_checked_without_changing_another(start, monkeypatch, factor, fault, message):
    if fault:
        fault(monkeypatch.setattr)
    engine, samples, described = start(alike=True)
    tensors = load_file(described.adapters[1].path)
    engine.backbone.load_adapter(2, {name: each * factor for name, each in tensors.items()})
    served = SimpleNamespace(score=engine.score_in_one_step, score_directly=engine.score_directly)  # it can't scale
    found = asyncio.run(fault_of_new_adapter(served, samples, described, 2, True, 1, None))
    assert (found and found[: len(message)]) == message


def test_the_parity_check_mixes_adapters_in_its_steps(start, monkeypatch):
    def prove():
        engine, samples, _ = start()
        subject, other = (with_whole_readout(make(512)) for make in (samples.subject, samples.neighbour))
        return asyncio.run(ParityCheck(engine, replace(subject, adapter=3), other, BUCKETS, 1400).run())

    assert prove().difference < BACKENDS_MAY_DIFFER / 3
    choosing(lambda each: each[:1].expand(len(each)))(monkeypatch.setattr)
    with pytest.raises(FastPathFailed, match="in the check 'neighbour'"):
        prove()
