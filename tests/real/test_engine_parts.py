"""Our torch modules and engine arguments, without an engine."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fev4b_vllm.engine.arguments import engine_arguments, recurrent_cache_bytes
from fev4b_vllm.engine.client import engine_environment
from fev4b_vllm.engine.lora import add_update, attach_adapter
from fev4b_vllm.engine.pooler import OptionPooler
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.settings import EngineSettings, ModelSettings
from tests.support.package import FULL_WIDTH, text_config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("strength", [1e-3, 1e-2, 0.1])
def test_bf16_factors_are_as_exact_as_the_references_fp32_ones(strength):
    generator = torch.Generator().manual_seed(0)
    x, base, a, b = (
        torch.randn(shape, generator=generator).to(DEVICE) for shape in [(64, 2560), (64, 9216), (2560, 8), (8, 9216)]
    )
    x, base, a, b = x.bfloat16(), base.bfloat16(), a / 2560**0.5, b * strength / 8**0.5
    exact = base.double() + x.double() @ a.double() @ b.double()
    reference = (base + x.float() @ a @ b).bfloat16()
    ours = add_update(base.clone(), x, a.bfloat16(), b.bfloat16())
    assert (ours - exact).norm() <= 1.05 * (reference - exact).norm()


@pytest.mark.parametrize("rank", range(8))
def test_ranks_that_share_a_kv_head_get_its_rows(rank):
    """Eight ranks, 16 query heads and 4 KV heads, one row a head."""
    layer = nn.Linear(3, 4)
    layer.output_partition_sizes, layer.tp_size, layer.tp_rank, layer.params_dtype = [2, 1, 1], 8, rank, torch.float32
    backbone = nn.ModuleDict({"attention": nn.ModuleDict({"qkv_proj": layer})})
    tensors = {f"attention.{name}_proj.lora_A.weight": torch.ones(1, 3) for name in "qv"}
    tensors["attention.q_proj.lora_B.weight"] = torch.arange(16.0)[:, None]
    tensors["attention.v_proj.lora_B.weight"] = 100 + torch.arange(4.0)[:, None]
    attach_adapter(backbone, tensors, scale=1)
    assert backbone["attention"]["qkv_proj"].lora_b.sum(0).tolist() == [2 * rank, 2 * rank + 1, 0, 100 + rank // 2]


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


def arguments(package, cuda, overlay=None, **settings):
    model = load_model(ModelSettings(model_dir=package, adaptation_dir=overlay))
    return engine_arguments(model, EngineSettings(**settings), cuda)


def test_cuda_arguments(package, overlay):
    cuda = arguments(package, cuda=True)
    assert (cuda.enforce_eager, cuda.enable_chunked_prefill, cuda.enable_prefix_caching) == (False, False, False)
    assert (cuda.dtype, cuda.quantization, cuda.gdn_prefill_backend) == ("bfloat16", None, "triton")
    assert cuda.max_num_batched_tokens == cuda.max_model_len == 16384
    assert {128, 512, 2048, 4096} <= set(cuda.cudagraph_capture_sizes)
    assert json.dumps(cuda.additional_config) != json.dumps(arguments(package, True, overlay).additional_config)


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 4096}, {"dtype": "float16"}], ids=str)
def test_settings_that_would_hang_or_mislead(package, settings):
    with pytest.raises(StartupError, match=next(iter(settings)).replace("_", "-")):
        arguments(package, cuda=True, **settings)


def test_the_cache_of_the_real_shape():
    config = SimpleNamespace(**text_config(FULL_WIDTH, 32))
    assert recurrent_cache_bytes(config, EngineSettings()) == 65 * 60 << 20


def test_the_environment_overrides_unsafe_values(monkeypatch):
    unsafe = {"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_NO_USAGE_STATS": "0", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    for name, value in unsafe.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("VLLM_HOST_IP")
    environment = engine_environment()
    assert [environment[name] for name in unsafe] == ["0", "1", "spawn"]
    assert (environment["VLLM_HOST_IP"], environment["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
