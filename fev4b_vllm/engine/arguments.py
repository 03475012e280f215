"""vLLM's engine arguments for prefill-only work. Everything that differs between CUDA and CPU is here."""

import math
from typing import Any

import torch
from transformers import AutoConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from fev4b_vllm.engine import chat_model
from fev4b_vllm.engine.plugin import ARCHITECTURE
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.description import Model
from fev4b_vllm.settings import MIN_STEP_TOKENS, EngineSettings

# Token counts of a step. vLLM's own list suits decoding, and ends at twice --max-num-seqs.
# Past 4,096 tokens a step's arithmetic outlasts its kernel launches, and padding would only cost.
GRAPH_SIZES = [*range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2048, 128), *range(2048, 4097, 256)]

_KV_BLOCK_TOKENS = 128


def engine_arguments(model: Model, settings: EngineSettings, cuda: bool) -> AsyncEngineArgs:
    max_len = settings.prompt_limit(model.max_positions)
    step_tokens = settings.max_num_batched_tokens or max(max_len, MIN_STEP_TOKENS)
    if step_tokens < max_len:
        raise StartupError(f"--max-num-batched-tokens must hold a whole prompt: at least {max_len}.")
    dtype = _dtype(model, settings, cuda)
    eager = not cuda if settings.enforce_eager is None else settings.enforce_eager
    config = AutoConfig.from_pretrained(model.weights_dir, trust_remote_code=False).get_text_config()

    specific: dict[str, Any]
    if model.readout:
        adapter = model.adapter and {
            "path": str(model.adapter.path),
            "scale": model.adapter.scale,
            "sha256": model.adapter.sha256,
        }
        specific = {
            "hf_overrides": {"architectures": [ARCHITECTURE]},
            # Also part of the compile cache's key, so a graph compiled without the adapter isn't reused with it.
            "additional_config": {"fev4b": {"readout": str(model.readout.path), "adapter": adapter}},
            "worker_extension_cls": "fev4b_vllm.engine.lora.AdapterControl",
            "gdn_prefill_backend": settings.gdn_prefill_backend,
            "kv_cache_memory_bytes": recurrent_cache_bytes(config, settings),
            "num_gpu_blocks_override": settings.max_num_seqs + 1,  # exact, where the bytes are an upper bound
        }
    elif chat_model.is_supported(model.architecture):
        specific = {
            "hf_overrides": {"head_dtype": "model"},
            "model_class_overrides": {model.architecture: f"{chat_model.__name__}:{model.architecture}"},
            "kv_cache_memory_bytes": _kv_cache_bytes(config, settings, step_tokens, dtype),
        }
    else:
        raise StartupError(f"vLLM has no {model.architecture}, and a model's own code is never run. Use another model.")

    return AsyncEngineArgs(
        model=str(model.weights_dir),
        config_format="hf",
        load_format="safetensors",
        skip_tokenizer_init=True,
        runner="pooling",
        convert="none",
        dtype=dtype,
        quantization=settings.quantization,
        max_model_len=max_len,
        max_num_batched_tokens=step_tokens,
        max_num_seqs=settings.max_num_seqs,
        enable_chunked_prefill=False,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.1,  # with the cache's size given, this only sets how much must be free at start
        tensor_parallel_size=settings.tensor_parallel_size,
        data_parallel_size=settings.data_parallel_size,
        distributed_executor_backend=settings.distributed_executor_backend,
        enforce_eager=eager,
        cudagraph_capture_sizes=[size for size in GRAPH_SIZES if size <= step_tokens] if cuda and not eager else None,
        disable_log_stats=True,
        use_tqdm_on_load=False,
        **specific,
    )


def recurrent_cache_bytes(config: Any, settings: EngineSettings) -> int:
    """One DeltaNet state a sequence, and vLLM's null block. Noncausal attention keeps no keys or values."""
    ranks = settings.tensor_parallel_size
    values = config.linear_num_value_heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    state = (4 * values * config.linear_key_head_dim + 2 * channels * (config.linear_conv_kernel_dim - 1)) // ranks
    # vLLM pads a state to whole attention blocks, though this model has none. Most GPUs use smaller ones.
    block = _KV_BLOCK_TOKENS * 2 * 2 * max(1, config.num_key_value_heads // ranks) * config.head_dim
    page: int = math.ceil(state / block) * block
    layers: int = config.layer_types.count("linear_attention")
    return page * layers * (settings.max_num_seqs + 1)


def _kv_cache_bytes(config: Any, settings: EngineSettings, step_tokens: int, dtype: str) -> int:
    """Keys and values for one step, with a part-filled block for each sequence."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = max(1, heads // settings.tensor_parallel_size) * head_size
    token: int = 2 * config.num_hidden_layers * width * getattr(torch, dtype).itemsize
    return token * (step_tokens + _KV_BLOCK_TOKENS * min(settings.max_num_seqs + 1, 16))


def _dtype(model: Model, settings: EngineSettings, cuda: bool) -> str:
    if model.readout and settings.dtype not in ("auto", "bfloat16"):
        raise StartupError("This model runs in bfloat16 only, as the reference does. Leave --dtype out.")
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if cuda or model.readout or torch.cpu._is_avx512_bf16_supported() else "float32"
