"""The backbone on the reference backend, against transformers and PEFT, and against the definitions."""

import itertools
import random
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fev4b_vllm.backbone import projection
from fev4b_vllm.backbone.layout import SHORTEST_PROMPT, device_cu_seqlens, host_cu_seqlens, most_prompts
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.reference import TOKEN_CHUNK, ReferenceBackend
from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.backbone.weights import Weights, WeightsError
from tests.support.backbone import all_read, load_backbone, on_each_tp_rank, read_package, step
from tests.support.package import NARROW, build_package
from tests.support.reference import Reference

CPU = torch.device("cpu")
HEADS_OF_27B = {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_key_heads": 16}
HEADS_OF_27B |= {"linear_num_value_heads": 48, "output_gate_type": "swish"}


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def worst_error(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_every_token_of_a_packed_and_padded_step(package, dtype, limit):
    """The step is four whole token chunks. The prompts end just before a chunk's edge, on one and just after one."""
    lengths = [1, 2, TOKEN_CHUNK - 4, TOKEN_CHUNK + 1, TOKEN_CHUNK + 1, TOKEN_CHUNK - 41]
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    reference = Reference(package, package / "adapter")
    expected = torch.cat([reference.hidden_states(torch.tensor(prompt)) for prompt in prompts])
    hidden = load_backbone(package, dtype)(*step(list(map(all_read, prompts)), len(expected) + 40), ReferenceBackend)
    assert worst_error(hidden[: len(expected)], expected) < limit


@pytest.mark.parametrize("layers", [4, 5], ids=["ending in attention", "ending in DeltaNet"])
def test_only_the_tokens_that_are_read_get_a_state(tmp_path, layers):
    """The second prompt is read nowhere, and the padding holds stale tags."""
    package, prompts = build_package(tmp_path, NARROW, layers), [random_ids(50, seed) for seed in range(3)]
    reference, backbone = Reference(package, package / "adapter"), load_backbone(package, torch.float32)
    expected = torch.cat([reference.hidden_states(torch.tensor(prompt)) for prompt in prompts])
    hidden = backbone(*step(list(map(tagged, prompts, [0] * 3, [[0, 49], [], [0, 20]])), 160), ReferenceBackend)
    reads = [0, 49, 100, 120]
    assert worst_error(hidden[reads], expected[reads]) < 1e-5
    assert hidden.isfinite().any(1).nonzero()[:, 0].tolist() == reads
    assert backbone.run_alone(prompts[0], ReferenceBackend).isnan().all()  # as in vLLM's dummy steps


@pytest.mark.parametrize("tp_size", [1, 2, 8])
def test_tensor_parallel_ranks_with_the_heads_of_the_27b(tmp_path, tp_size):
    """Eight ranks share the four KV heads."""
    package = build_package(tmp_path, NARROW | HEADS_OF_27B)
    shape, ids = read_package(package)[0], random_ids(40)
    results = on_each_tp_rank(
        package, tp_size, lambda *parts: Backbone(*parts).run_alone(all_read(ids), ReferenceBackend)
    )
    expected = Reference(package, package / "adapter").hidden_states(torch.tensor(ids))
    assert max(worst_error(hidden, expected) for hidden in results) < 1e-5
    assert [count for count in range(1, 17) if shape.splits_into(count)] == [1, 2, 4, 8]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 60) | st.just(140), min_size=1, max_size=2), st.sampled_from([1e-3, 1.0, 100.0]))
def test_the_delta_rule_equals_its_recurrence(lengths, decay_rate):
    tokens, generator = sum(lengths), torch.Generator().manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, 2, 8, generator=generator), dim=-1)
    value = torch.randn(tokens, 6, 4, generator=generator)
    decay, beta = torch.rand(2, tokens, 6, generator=generator)
    ids, positions, padding = step([[0] * length for length in lengths])
    found = ReferenceBackend(ids, positions, padding).delta_rule(query, key, value, -decay_rate * decay, beta)
    for head, token in itertools.product(range(6), range(tokens)):
        if positions[token] == 0:
            state = torch.zeros(8, 4, dtype=torch.float64)
        q, k = query[token, head // 3].double(), key[token, head // 3].double()
        state = state * (-decay_rate * decay[token, head]).exp()
        state = state + beta[token, head] * torch.outer(k, value[token, head] - k @ state)
        assert (found[token, head] - q @ state / 8**0.5).abs().max() < 1e-4


@given(st.lists(st.integers(SHORTEST_PROMPT, 90), max_size=8), st.booleans(), st.lists(st.integers(0, 3), max_size=40))
def test_boundaries_ignore_what_the_padding_holds(lengths, heartbeat, stale):
    lengths = lengths + [4] * (heartbeat or not lengths)
    assert len(lengths) <= most_prompts(sum(lengths))
    positions = torch.tensor([*itertools.chain(*map(range, lengths)), *stale])
    padding = torch.arange(len(positions)) >= sum(lengths)
    found = device_cu_seqlens(positions, padding).tolist()
    ends = [0, *itertools.accumulate(lengths)]
    assert found == ends + [len(positions)] * (most_prompts(len(positions)) + 2 - len(ends))
    assert host_cu_seqlens(positions, padding) == ends + [len(positions)] * bool(stale)


@pytest.mark.parametrize(
    ("tokens", "padded", "sequences"),
    [(16384, False, 343), (1024, False, 23), (4096, True, 1), (1, True, 1)],
    ids=["profiling", "the shortest profiling", "a capture", "an idle replica"],
)
def test_vllms_dummy_steps_have_no_more_sequences_than_a_real_one_can(tokens, padded, sequences):
    inputs = torch.zeros(tokens, dtype=torch.long), torch.full((tokens,), padded)
    for found in (device_cu_seqlens(*inputs).tolist(), host_cu_seqlens(*inputs)):
        assert found == sorted(found) and (found[0], found[-1]) == (0, tokens)
        assert len(set(found)) - 1 == sequences


def test_a_neighbours_nan_stays_with_it(package):
    backbone = load_backbone(package, torch.float32)
    backbone.embeddings.table[7] = torch.nan  # also the padding's token
    prompt = all_read(list(range(10, 60)))
    hidden = backbone(*step([all_read([7] * 5), prompt, [7] * 48], 110), ReferenceBackend)
    assert hidden[0].isnan().all()
    assert worst_error(hidden[5:55], backbone.run_alone(prompt, ReferenceBackend)) < 1e-5


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("strength", [1e-3, 1e-2, 0.1])
def test_the_folded_adapter_is_as_exact_as_the_references(strength, packed, monkeypatch):
    """Even an update far below a BF16 step of the weights, which merging would lose, arrives in full."""
    if not packed:  # as on a GPU
        monkeypatch.setattr(projection, "_onednn_takes", lambda weight: False)
    generator = torch.Generator().manual_seed(0)
    x, weight, a, b = (
        torch.randn(size, generator=generator) for size in [(256, 512), (1024, 512), (8, 512), (1024, 8)]
    )
    x, weight, a, b = x.bfloat16(), (weight / 512**0.5).bfloat16(), a / 512**0.5, b * strength / 8**0.5
    base, update = x.double() @ weight.double().T, x.double() @ a.double().T @ b.double().T
    reference = (base.bfloat16() + x.float() @ a.T @ b.T).bfloat16()
    ours = projection.ConcatLoraProjection(weight, [projection.Factors(a, b)])(x, None)
    assert (ours - base - update).norm() <= 1.05 * (reference - base - update).norm()
    assert ((ours - base) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_a_matrix_is_widened_in_several_pieces(capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    x, weight = torch.randn(3, 2560), torch.randn(4000, 2560).bfloat16()
    assert worst_error(projection.upcast_linear(x, weight), x.double() @ weight.double().T) < 1e-5


def test_fp32_arithmetic_takes_no_more_memory(package):
    sizes = [
        sum(each.numel() * each.element_size() for each in load_backbone(package, dtype).parameters())
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert sizes[0] < 1.05 * sizes[1]


NAME = "layers.3.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"lacks the tensor {NAME}"),
        (lambda tensors: tensors.update({NAME: tensors[NAME][:256]}), rf"holds {NAME} as \(256, 256\)"),
        (lambda tensors: tensors.update({"layers.3.self_attn.k_proj.bias": torch.ones(512)}), "k_proj.bias, which"),
    ],
)
def test_tensors_that_do_not_match_the_config(package, change, message):
    shape, tensors, adapters = read_package(package)
    change(tensors)
    with pytest.raises(WeightsError, match=message):
        Backbone(shape, Weights(tensors, adapters, 2.0, CPU, torch.float32))


def test_it_imports_only_torch():
    script = (
        "import sys, torch, fev4b_vllm; before = set(sys.modules); import fev4b_vllm.backbone.model, "
        "fev4b_vllm.backbone.reference; print(*(set(sys.modules) - before))"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fev4b_vllm.backbone.layers" in imported
    assert [name for name in imported if not name.startswith(("fev4b_vllm.", "torch."))] == []
