"""How the engine is set up for chat models of several architectures, without starting it."""

import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig
from vllm.config import DeviceConfig, VllmConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, UnquantizedLinearMethod
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, SlidingWindowSpec

from fev4b_vllm.engine.child.arguments import engine_arguments
from fev4b_vllm.engine.child.families import family_of
from fev4b_vllm.engine.child.hardware import Device
from fev4b_vllm.engine.child.memory import GIB, fit_lengths
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.chat import describe_chat_model
from fev4b_vllm.settings import EngineSettings
from fev4b_vllm.vllm_plugin.unloaded import mark, unloaded
from fev4b_vllm.vllm_plugin.upcast import keep_matrices_in_bf16

CPU = Device("CPU", 80 * GIB)
H100 = Device("H100", 80 * GIB, (9, 0))
B200 = Device("B200", 80 * GIB, (10, 0))


@pytest.fixture
def set_up(tmp_path):
    def set_up(model_type="llama", sizes=None, tensors=None, device=H100, **flags):
        config = AutoConfig.for_model(model_type, **sizes or {})
        config.architectures = ["LlamaForCausalLM"]  # only a started engine would mind
        config.save_pretrained(tmp_path)
        save_file(tensors or {"norm": torch.zeros(1)}, tmp_path / "model.safetensors")
        (tmp_path / "chat_template.jinja").write_text("")
        (tmp_path / "tokenizer_config.json").write_text("{}")
        model, settings = describe_chat_model(tmp_path, "chat"), EngineSettings(**flags)
        family = family_of(model, settings, device)
        lengths = fit_lengths(family.tensor_bytes, device, family.default_length, settings)
        return SimpleNamespace(family=family, arguments=engine_arguments(model, family, lengths, settings, device))

    return set_up


def attention(spec, block_size, heads, head_size, **more):
    return spec(block_size=block_size, num_kv_heads=heads, head_size=head_size, dtype=torch.bfloat16, **more)


def state(page_bytes):
    return MambaSpec(block_size=512, shapes=((page_bytes,),), dtypes=(torch.uint8,))


@pytest.mark.parametrize(
    ("model_type", "sizes", "prompt", "layers"),
    [
        (
            "gemma3_text",
            {"num_hidden_layers": 26, "num_key_value_heads": 1, "head_dim": 256},
            16384,
            [attention(FullAttentionSpec, 16, 1, 256)] * 4
            + [attention(SlidingWindowSpec, 16, 1, 256, sliding_window=512)] * 22,
        ),
        ("qwen3_5_text", {}, 512, [attention(FullAttentionSpec, 528, 4, 256)] * 8 + [state(528 * 4096)] * 24),
        (
            "falcon_h1",
            {"num_hidden_layers": 24, "num_key_value_heads": 2, "head_dim": 128},
            512,
            [attention(FullAttentionSpec, 1568, 2, 128), state(1568 * 1024)] * 24,
        ),
        ("mamba2", {}, 512, [state(2 << 20)] * 64),
        ("falcon_mamba", {}, 512, [state(1 << 18)] * 32),
    ],
    ids=["Gemma 3 1B", "Qwen3.5 4B", "Falcon-H1 1.5B", "Mamba2", "FalconMamba"],
)
def test_the_cache_passes_vllms_check_and_holds_four_prompts(set_up, monkeypatch, model_type, sizes, prompt, layers):
    arguments = set_up(model_type, sizes, max_model_len=prompt).arguments
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(max_model_len=prompt, original_max_model_len=prompt)
    config.scheduler_config.max_num_batched_tokens = arguments.max_num_batched_tokens
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    config.cache_config.kv_cache_memory_bytes = arguments.kv_cache_memory_bytes
    config.cache_config.kv_cache_layout = "LBNHC"
    specs = {f"layers.{index}": layer for index, layer in enumerate(layers)}

    worker = object.__new__(resolve_obj_by_qualname(arguments.worker_cls))
    worker.vllm_config, worker.cache_config, worker.get_kv_cache_spec = config, config.cache_config, specs.copy
    vllms = type(worker).__base__
    monkeypatch.setattr(vllms, "determine_available_memory", lambda self: self.cache_config.kv_cache_memory_bytes)

    [cache] = get_kv_cache_configs(config, [specs], [worker.determine_available_memory()])
    blocks = sum(math.ceil(512 / group.kv_cache_spec.block_size) for group in cache.kv_cache_groups)
    assert (cache.num_blocks - 1) // blocks >= 4


def experts(size, padded_size):
    layer = nn.Module()
    layer.quant_method = None
    layer.moe_config = SimpleNamespace(
        hidden_dim=4,
        hidden_dim_unpadded=4,
        intermediate_size_per_partition=padded_size,
        intermediate_size_per_partition_unpadded=size,
    )
    layer.w13_weight = nn.Parameter(torch.zeros(3, 2 * padded_size, 4), requires_grad=False)
    layer.w13_bias = nn.Parameter(torch.zeros(3, 2 * padded_size), requires_grad=False)
    return layer


def test_padded_experts_keep_their_zeros_and_a_missing_one_is_found():
    layer = experts(size=6, padded_size=8)
    marked = mark(layer)
    layer.w13_weight[:, :12] = layer.w13_bias[:2, :12] = 1
    assert unloaded(layer, marked, None) == ["w13_bias"]
    layer.w13_bias[2, :12] = 1
    assert unloaded(layer, marked, None) == []
    assert not layer.w13_weight[:, 12:].any() and not layer.w13_bias[:, 12:].any()


def test_a_missing_half_of_an_unpadded_expert_is_found():
    layer = experts(size=8, padded_size=8)
    marked = mark(layer)
    layer.w13_weight[:2] = layer.w13_weight[2, :8] = layer.w13_bias[:] = 1
    assert unloaded(layer, marked, None) == ["w13_weight"]


@pytest.mark.parametrize(
    ("matrix", "embeddings", "flags", "bytes_each"),
    [
        (torch.float16, torch.float16, {}, (2, 2)),
        (torch.float32, torch.float32, {}, (2, 2)),
        (torch.bfloat16, torch.float32, {}, (2, 2)),
        (torch.float16, torch.float16, {"dtype": "float32"}, (4, 4)),
        (torch.bfloat16, torch.bfloat16, {"dtype": "float32"}, (4, 4)),
        (torch.bfloat16, torch.bfloat16, {"dtype": "float32", "device": CPU}, (2, 2)),
        (torch.bfloat16, torch.bfloat16, {"quantization": "fp8"}, (1, 2)),
        (torch.float8_e4m3fn, torch.bfloat16, {}, (1, 2)),
        (torch.int32, torch.float16, {}, (4, 2)),
    ],
    ids=str,
)
def test_weights_count_as_they_will_be_held(set_up, matrix, embeddings, flags, bytes_each):
    def asked_for(width):
        tensors = {"up": torch.zeros(300, width).to(matrix), "embeddings": torch.zeros(1000, width).to(embeddings)}
        return set_up("llama", {"vocab_size": 1000}, tensors, **flags).family.tensor_bytes(1024)

    assert asked_for(2) - asked_for(1) == 300 * bytes_each[0] + 1000 * bytes_each[1]


def test_only_cuda_graphs_count_for_a_pool(set_up):
    def pool(device):
        compiled, eager = (
            set_up(device=device, enforce_eager=each).family.tensor_bytes(8192) for each in (False, True)
        )
        return compiled - eager

    assert pool(H100) > GIB / 2 and pool(CPU) == 0


@pytest.mark.parametrize(("shape", "dtype"), [((8, 4), torch.bfloat16), ((8, 1, 4), torch.float32)], ids=str)
def test_a_convolution_is_not_widened(shape, dtype):
    layer = object.__new__(MergedColumnParallelLinear)  # its constructor needs a process group
    nn.Module.__init__(layer)
    layer.weight, layer.quant_method = nn.Parameter(torch.zeros(shape)), object.__new__(UnquantizedLinearMethod)
    keep_matrices_in_bf16(layer)
    assert layer.weight.dtype == dtype


def test_int8_is_refused(set_up):
    with pytest.raises(StartupError, match="--quantization=int8 is not for chat models"):
        set_up("llama", quantization="int8")


def test_the_first_mamba_is_refused_on_a_cpu(set_up):
    set_up("mamba2", device=CPU)
    with pytest.raises(StartupError, match="Use a GPU"):
        set_up("falcon_mamba", device=CPU)


def test_replicas_of_a_mixture_of_experts_are_refused_on_a_cpu(set_up):
    set_up("llama", device=CPU, data_parallel_size=2)
    set_up("qwen3_moe", device=H100, data_parallel_size=2)
    with pytest.raises(StartupError, match="--data-parallel-size"):
        set_up("qwen3_moe", device=CPU, data_parallel_size=2)


@pytest.mark.parametrize(
    ("model_type", "device", "backend"),
    [("qwen3_moe", H100, None), ("qwen3_moe", B200, "TRITON_ATTN"), ("deepseek_v2", B200, None)],
)
def test_flashinfer_is_not_chosen(set_up, model_type, device, backend):
    arguments = set_up(model_type, device=device).arguments
    assert getattr(arguments.attention_config.backend, "name", None) == backend
    assert arguments.attention_config.use_trtllm_attention is False
    assert arguments.gdn_prefill_backend == arguments.moe_backend == "triton"


def test_quantized_experts_keep_vllms_choice_of_kernel(set_up):
    assert set_up("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}).arguments.moe_backend == "auto"
    assert set_up("qwen3_moe", quantization="fp8").arguments.moe_backend == "auto"


def test_a_step_takes_no_more_prompts_than_tokens(set_up):
    arguments = set_up(max_model_len=512, max_num_seqs=5000).arguments
    assert arguments.max_num_seqs == arguments.max_num_batched_tokens == 1024
