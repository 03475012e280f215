"""The pooler, and how the engine is set up for a machine, without starting it."""

import json
import logging
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.engine.child.arguments import engine_arguments
from fev4b_vllm.engine.child.families import family_of
from fev4b_vllm.engine.child.hardware import Device, choose_gpu
from fev4b_vllm.engine.child.memory import GIB, Lengths, fit_lengths
from fev4b_vllm.engine.environment import engine_environment
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.vllm_plugin.fev_model import Fev4BForDecision
from fev4b_vllm.vllm_plugin.fev_worker import FevWorker
from fev4b_vllm.vllm_plugin.pooler import OptionPooler, SlottedPooler
from tests.support.backbone import load_backbone
from tests.support.full_size import full_size_family
from tests.support.package import edit_json, edit_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
A10 = Device("A10", 22 * GIB, (8, 6))
T4 = Device("Tesla T4", 14 * GIB, (7, 5))


def metadata(lengths, reads, partial=False):
    cursor = SimpleNamespace(is_partial_prefill=lambda: partial, prompt_lens_cpu=torch.tensor(lengths))
    params = [SimpleNamespace(extra_kwargs=each) for each in reads]
    return SimpleNamespace(get_pooling_cursor=lambda: cursor, pooling_params=params)


def test_the_pooler_returns_only_the_options_and_reads_no_device_value():
    pooler = OptionPooler(lambda hidden: hidden * 100 + torch.arange(9, device=hidden.device))
    batch = metadata([3, 4], [{"positions": [2], "rows": [[5, 1]]}, {"positions": [0, 3], "rows": [[0], [7, 8]]}])
    hidden = torch.arange(7.0, device=DEVICE)[:, None]
    assert [each.tolist() for each in pooler(hidden, batch)] == [[205, 201], [300, 607, 608]]
    # A meta tensor has no values, so whatever would synchronise with a GPU raises here.
    assert [len(each) for each in pooler(hidden.to("meta"), batch)] == [2, 3]


def test_the_pooler_refuses_part_of_a_prompt():
    with pytest.raises(RuntimeError, match="split a prompt"):
        OptionPooler(nn.Identity())(torch.zeros(3, 1), metadata([5], [None], partial=True))


@pytest.mark.parametrize("scheduled", [{"new": 3}, {"new": 5, "begun earlier": 2}], ids=str)
def test_the_worker_refuses_part_of_a_prompt(scheduled):
    prompts = [SimpleNamespace(req_id="new", prompt_token_ids=[0] * 5)]
    step = SimpleNamespace(scheduled_new_reqs=prompts, num_scheduled_tokens=scheduled)
    with pytest.raises(RuntimeError, match="split a prompt"):
        FevWorker.execute_model(SimpleNamespace(use_v2_model_runner=False), step)


def test_the_pooler_refuses_more_prompts_than_slots():
    pooler, reads = SlottedPooler(nn.Identity()), {"positions": [0], "rows": [[0]]}
    assert len(pooler(torch.zeros(52, 1), metadata([48, 4], [reads] * 2))) == 2
    assert len(pooler(torch.zeros(64, 1), metadata([1] * 64, [None] * 64))) == 64  # vLLM's dummy run
    with pytest.raises(RuntimeError, match="more prompts than it has slots"):
        pooler(torch.zeros(56, 1), metadata([48, 4, 4], [reads] * 3))


def test_embedding_an_id_ignores_its_adapter(package):
    shell = SimpleNamespace(backbone=load_backbone(package, torch.float32))
    found = Fev4BForDecision.embed_input_ids(shell, torch.tensor(tagged([5, 9], adapter=3, reads=[1])))
    assert torch.equal(found, shell.backbone.embeddings.table[[5, 9]])


def arguments(folder, device=A10, **settings):
    model, settings = load_model(ModelSettings(model_dir=folder)), EngineSettings(**settings)
    family = family_of(model, settings, device)
    lengths = fit_lengths(family.tensor_bytes, device, family.default_length, settings)
    return engine_arguments(model, family, lengths, settings, device)


@pytest.mark.parametrize("settings", [{}, {"execution": "compiled"}], ids=str)
def test_cuda_arguments(package, settings):
    cuda = arguments(package, **settings)
    assert (cuda.enforce_eager, cuda.enable_chunked_prefill, cuda.enable_prefix_caching) == (False, False, False)
    assert (cuda.dtype, cuda.quantization, cuda.additional_config["fev4b"]["fused_backend"]) == ("bfloat16", None, True)
    assert cuda.max_num_batched_tokens == cuda.max_model_len == 16384
    assert {128, 512, 2048, 4096} <= set(cuda.cudagraph_capture_sizes)
    assert not cuda.kernel_config.enable_jit_warmup and not cuda.kernel_config.enable_flashinfer_autotune
    assert cuda.compilation_config.pass_config.fuse_allreduce_rms is False


def test_steps_overlap_only_in_the_graphs_of_a_single_worker(package):
    assert arguments(package).async_scheduling is True
    assert arguments(package, enforce_eager=True).async_scheduling is False
    assert arguments(package, data_parallel_size=2).async_scheduling is False


@pytest.mark.parametrize(
    "settings", [{"enforce_eager": True}, {"execution": "reference"}, {"dtype": "float32"}], ids=str
)
def test_settings_that_choose_the_reference_backend(package, settings):
    cuda = arguments(package, **settings)
    assert cuda.enforce_eager and not cuda.additional_config["fev4b"]["fused_backend"]


@pytest.mark.parametrize(("features", "dtype"), [({"avx2": True}, "float32"), ({"avx512_bf16": True}, "bfloat16")])
def test_a_cpus_arithmetic(package, monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)  # also where it only emulates it
    assert arguments(package, Device("CPU", 8 * GIB)).dtype == dtype


@pytest.mark.parametrize(
    "settings",
    [{"max_num_batched_tokens": 4096}, {"dtype": "float16"}, {"quantization": "fp8"}, {"tensor_parallel_size": 3}],
    ids=str,
)
def test_settings_that_are_refused_by_name(package, settings):
    with pytest.raises(StartupError, match="--" + next(iter(settings)).replace("_", "-")):
        arguments(package, **settings)


def test_a_checkpoint_that_lacks_a_tensor_is_refused_before_loading(package_copy):
    checkpoint, name = package_copy / "checkpoint", "layers.0.mlp.up_proj.weight"
    index = json.loads((checkpoint / "model.safetensors.index.json").read_text())["weight_map"]
    shard = index.pop(f"language_model.{name}")
    edit_json(checkpoint / "model.safetensors.index.json", weight_map=index)
    edit_tensors(checkpoint / shard, lambda tensors: {key: tensors[key] for key in tensors if key in index})
    with pytest.raises(StartupError, match=f"checkpoint lacks the tensor {name}"):
        arguments(checkpoint)


def test_each_overlay_counts_in_the_memory_that_a_start_asks_for(package, overlays):
    def asked_for(**flags):
        model = load_model(ModelSettings(model_dir=package, **flags))
        return family_of(model, EngineSettings(dtype="float32"), Device("card", GIB, (8, 6))).tensor_bytes(1024)

    def held(**options):
        return sum(each.nbytes for each in load_backbone(package, torch.float32, **options).parameters())

    assert asked_for(overlay=overlays) - asked_for() == held(overlays=overlays.values()) - held() > 0


def lengths(gib, capability=(8, 6), **settings):
    """For Fev's real shape, with `gib` free."""
    device, settings = Device("card", int(gib * GIB), capability), EngineSettings(**settings)
    family = full_size_family(settings, device)
    return fit_lengths(family.tensor_bytes, device, family.default_length, settings)


def test_fev_fits_a_16_gb_card_or_computer_at_full_length():
    assert lengths(14.5) == Lengths(16384, 16384)
    assert lengths(12.5, capability=None, dtype="float32") == Lengths(16384, 16384)


def test_a_12_gb_card_gets_the_length_that_fits(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fev4b_vllm"), "propagate", True)
    fitted = lengths(11.2)
    assert 4096 <= fitted.prompt == fitted.step < 16384
    assert f"limited to {fitted.prompt} tokens" in caplog.text
    assert lengths(11.2, max_model_len=fitted.prompt) == fitted
    with pytest.raises(StartupError, match=f"Lower --max-model-len to {fitted.prompt}"):
        lengths(11.2, max_model_len=16384)


@given(st.floats(9.8, 13), st.none() | st.integers(512, 40000), st.none() | st.integers(0, 40000))
def test_following_the_advice_about_memory_is_enough(gib, prompt, more_in_a_step):
    step = None if more_in_a_step is None else max(1024, (prompt or 16384) + more_in_a_step)
    flags = {"max_model_len": prompt, "max_num_batched_tokens": step}
    try:
        fitted = lengths(gib, **flags)
    except StartupError as error:
        names, tokens = re.search(r"Lower (.+) to (\d+)\.", str(error)).groups()
        flags |= {name.removeprefix("--").replace("-", "_"): int(tokens) for name in names.split(" and ")}
        fitted = lengths(gib, **flags)
    assert flags["max_model_len"] in (None, fitted.prompt) and flags["max_num_batched_tokens"] in (None, fitted.step)


def test_an_8_gb_card_is_refused_but_two_will_do():
    with pytest.raises(StartupError, match=r"needs at least 9\.\d GiB, and the card has 7\.5 GiB free"):
        lengths(7.5)
    assert lengths(7.5, tensor_parallel_size=2).prompt >= 4096


def test_int8_fits_an_8_gb_card():
    with pytest.raises(StartupError, match="--quantization nearly halves"):
        lengths(7.2)
    assert lengths(7.2, quantization="int8").prompt >= 8192


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([], {}, "finds no GPU"),
        ([A10], {"data_parallel_size": 2}, "is 2, and the visible GPUs are 1"),
        ([A10, T4], {"data_parallel_size": 2}, "Tesla T4 is older than Ampere.*--dtype=float32"),
        ([Device("V100", 16 * GIB, (7, 0))], {"dtype": "float32"}, "doesn't run on the V100"),
    ],
)
def test_unusable_gpus(gpus, settings, message):
    with pytest.raises(StartupError, match=message):
        choose_gpu(gpus, EngineSettings(**settings))


def test_gpus_that_will_do():
    assert choose_gpu([T4], EngineSettings(dtype="float32")) == T4
    assert choose_gpu([A10], EngineSettings(tensor_parallel_size=2, distributed_executor_backend="ray")) == A10
    busy = Device("A10", 9 * GIB, (8, 6))
    assert choose_gpu([A10, busy], EngineSettings(data_parallel_size=2)) == busy


def test_the_environment_overrides_unsafe_values(monkeypatch, tmp_path):
    unsafe = {"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_NO_USAGE_STATS": "0", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    for name, value in unsafe.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("VLLM_HOST_IP")
    environment = engine_environment(EngineSettings(), tmp_path)
    assert [environment[name] for name in unsafe] == ["0", "1", "spawn"]
    assert (environment["VLLM_HOST_IP"], environment["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")


@pytest.mark.parametrize(
    ("visible", "settings", "chosen"),
    [
        (None, {"device": "cuda"}, None),
        (None, {"device": torch.device("cuda", 2)}, "2"),
        (None, {"device": "cuda:2", "tensor_parallel_size": 2}, "2,3"),
        ("GPU-a,GPU-b", {"device": "cuda:0"}, "GPU-a,GPU-b"),
        ("GPU-a,GPU-b", {"device": "cuda:1"}, "GPU-b"),
        ("GPU-a,GPU-b", {"device": "cuda:2"}, ""),
    ],
)
def test_the_device_counts_among_the_visible_gpus(monkeypatch, tmp_path, visible, settings, chosen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert engine_environment(EngineSettings(**settings), tmp_path).get("CUDA_VISIBLE_DEVICES") == chosen


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(StartupError, match="no GPU at --device=cuda:2"):
        choose_gpu([], EngineSettings(device="cuda:2"))
