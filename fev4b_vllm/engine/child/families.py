"""The two model families, and all that differs between them when vLLM is set up."""

import math
import re
from typing import Any

import torch
from transformers import AutoConfig
from vllm.config import AttentionConfig
from vllm.config.model import MODEL_ARCH_CONFIG_CONVERTORS, ModelArchConfigConvertorBase

from fev4b_vllm.backbone.footprint import step_bytes
from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.quantized import Int8Backbone
from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.backbone.weights import Weights, WeightsError, text_tensors
from fev4b_vllm.engine.child.hardware import Device
from fev4b_vllm.engine.child.samples import Samples
from fev4b_vllm.errors import Setting, StartupError
from fev4b_vllm.model import adapter, files
from fev4b_vllm.model.spec import ChatModel, DecisionModel, Model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import EngineSettings
from fev4b_vllm.vllm_plugin import ARCHITECTURE, chat_model
from fev4b_vllm.vllm_plugin.config import ChatWorkerConfig, DecisionWorkerConfig

_KV_BLOCK_TOKENS = 128
_ALLOCATOR_SLACK = 1.25
_FIRST_MAMBA = ("mamba", "falcon_mamba", "jamba")  # model types whose scan has only a CUDA kernel


def _dtype(settings: EngineSettings, device: Device) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if device.has_bf16 else "float32"


class DecisionFamily:
    """Fev or a bare checkpoint, on our backbone."""

    def __init__(self, model: DecisionModel, settings: EngineSettings, device: Device) -> None:
        config = model.config
        if settings.quantization == "fp8":
            raise StartupError(Setting("quantization", "fp8"), " is for chat models only. Use int8, or leave it out.")
        if settings.dtype == "float16":
            raise StartupError(Setting("dtype", "float16"), " can overflow in this model. Use bfloat16 or float32.")
        if not config.splits_into(settings.tensor_parallel_size):
            sizes = ", ".join(str(tp_size) for tp_size in range(1, 17) if config.splits_into(tp_size))
            raise StartupError(Setting("tensor_parallel_size"), f" must divide this model's heads. Use one of {sizes}.")
        self._model, self._config, self._tp_size = model, config, settings.tensor_parallel_size
        self._int8 = settings.quantization == "int8"
        self.dtype = _dtype(settings, device)
        self.fused_backend = device.is_gpu and self.dtype == "bfloat16" and not settings.eager
        self.eager = not self.fused_backend
        self.execution = "fused backend in CUDA graphs" if self.fused_backend else "reference backend"
        self.default_length = min(model.prompt_format.max_prompt_tokens, config.max_position_embeddings)
        self.ticks_per_step = len(config.layer_types)
        self._weight_bytes = sum(parameter.nbytes for parameter in self._without_values().parameters())

    def tensor_bytes(self, step_tokens: int) -> int:
        """An upper bound on one worker's tensors. The graphs keep the memory of their largest step for themselves."""
        steps = [step_tokens, min(step_tokens, BUCKETS[-1])] if self.fused_backend else [step_tokens]
        dtype, fused = getattr(torch, self.dtype), self.fused_backend
        working = sum(step_bytes(self._config, each, dtype, self._tp_size, fused, self._int8) for each in steps)
        return self._weight_bytes + int(_ALLOCATOR_SLACK * working)

    def arguments(self, step_tokens: int) -> dict[str, Any]:
        paths, base = [each.path for each in self._model.adapters], self._model.overlay_base
        config = DecisionWorkerConfig(
            backbone=self._config,
            readout=self._model.readout,
            adapters=paths + paths[:1] * self._model.spare_slots,
            lora_scale=base.config.scale if base else 0.0,
            replaces_adapters=self._model.spare_slots > 0,
            fused_backend=self.fused_backend,
            int8_samples=self._int8_samples() if self._int8 else None,
        )
        return {
            "hf_overrides": {"architectures": [ARCHITECTURE]},
            "worker_cls": "fev4b_vllm.vllm_plugin.fev_worker.FevWorker",
            "additional_config": config.as_additional_config(),
            # There is no cache, so vLLM never sizes one. Given any size, the CPU worker skips its warm-up, a whole step
            # of the longest prompt, and the GPU worker's profiling step asks for no share of the card.
            "kv_cache_memory_bytes": 1,
        }

    def _int8_samples(self) -> tuple[list[list[int]], list[list[int]]]:
        samples = Samples(builder_for(self._model))
        probes = [tagged(each.token_ids, each.adapter, each.positions) for each in samples.probes()]
        return [each.token_ids for each in samples.calibration()], probes

    def _without_values(self) -> Backbone:
        """One rank's backbone on meta tensors, which also finds a missing tensor before anything is loaded."""
        shapes = text_tensors(files.weight_shapes(self._model.weights_dir).items())
        tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        stored = files.tensor_shapes(self._model.adapters[0].path) if self._model.adapters else {}
        factors = {name: torch.empty(shape, device="meta") for name, shape in adapter.under_bare_names(stored).items()}
        adapters, dtype = [factors] * self._model.slots, getattr(torch, self.dtype)
        weights = Weights(tensors, adapters, 1.0, torch.device("meta"), dtype, tp_size=self._tp_size)
        try:
            return (Int8Backbone if self._int8 else Backbone)(self._config, weights)
        except WeightsError as error:
            raise files.damaged(self._model.weights_dir, str(error)) from None


class ChatFamily:
    """A chat model, on vLLM's own layers."""

    fused_backend = False

    def __init__(self, model: ChatModel, settings: EngineSettings, device: Device) -> None:
        if settings.quantization == "int8":
            raise StartupError(Setting("quantization", "int8"), " is not for chat models. Use fp8, or leave it out.")
        self._model, self._settings, self._device = model, settings, device
        config = AutoConfig.from_pretrained(model.weights_dir, trust_remote_code=False)
        # Configs name their sizes in many ways, or leave them to a default of their class.
        convertor = MODEL_ARCH_CONFIG_CONVERTORS.get(config.model_type, ModelArchConfigConvertorBase)
        self._sizes = convertor(config, config.get_text_config()).convert()
        if not device.is_gpu and config.model_type in _FIRST_MAMBA:
            raise StartupError(f"vLLM's CPU build can't run {model.architecture}. Use a GPU, or another model.")
        if not device.is_gpu and self._sizes.num_experts and settings.data_parallel_size > 1:
            raise StartupError(Setting("data_parallel_size"), " doesn't work for a mixture of experts on a CPU.")
        max_positions = self._sizes.derived_max_model_len_and_key[0]  # infinite if the model has no limit
        self.default_length = int(min(model.prompt_format.max_prompt_tokens, max_positions))
        self.dtype = _dtype(settings, device)
        self.eager = not device.is_gpu if settings.eager is None else settings.eager
        self.execution = "eager" if self.eager else "compiled"
        self.ticks_per_step: int = self._sizes.total_num_hidden_layers if self.eager else 1
        self._itemsize: int = getattr(torch, self.dtype).itemsize
        tensors = files.weight_headers(model.weights_dir)
        in_bf16 = all(dtype == "BF16" for dtype, _ in tensors)
        self._upcast = self.dtype == "float32" and in_bf16 and self.eager and not settings.quantization
        self._weight_bytes = sum(math.prod(shape) * self._loaded_bits(dtype, shape) for dtype, shape in tensors) // 8

    def tensor_bytes(self, step_tokens: int) -> int:
        """An estimate of one worker's tensors. The graphs keep the memory of their largest step for themselves."""
        tokens = step_tokens + (min(step_tokens, BUCKETS[-1]) if self._device.is_gpu and not self.eager else 0)
        working: int = tokens * 20 * self._sizes.hidden_size * self._itemsize  # assumes an MLP 4 times as wide
        return (self._weight_bytes + working) // self._settings.tensor_parallel_size + self._cache_bytes(step_tokens)

    def arguments(self, step_tokens: int) -> dict[str, Any]:
        architecture = self._model.architecture
        return {
            "hf_overrides": {"head_dtype": "model"},
            "model_class_overrides": {architecture: f"{chat_model.__name__}:{architecture}"},
            "worker_cls": "fev4b_vllm.vllm_plugin.chat_worker.ChatWorker",
            "additional_config": ChatWorkerConfig(upcast=self._upcast).as_additional_config(),
            "quantization": self._settings.quantization,
            "kv_cache_memory_bytes": self._cache_bytes(step_tokens),
            **self._without_flashinfer(),
        }

    def _loaded_bits(self, dtype: str, shape: list[int]) -> int:
        """The bits that each element of a stored tensor takes once it is loaded."""
        if self._upcast or dtype not in ("BF16", "F16", "F32", "F64"):
            return int(bits[0]) if (bits := re.search(r"\d+", dtype)) else 8  # as it is stored
        is_linear_layer = len(shape) > 1 and shape[0] < self._sizes.vocab_size  # not the embeddings or the LM head
        return 8 if self._settings.quantization and is_linear_layer else 8 * self._itemsize

    def _cache_bytes(self, step_tokens: int) -> int:
        """Keys and values for one step, with a few part-filled blocks. `ChatWorker` may raise this size."""
        sizes = self._sizes
        heads = max(1, sizes.total_num_kv_heads // self._settings.tensor_parallel_size)
        vectors = 1 if sizes.is_deepseek_mla else 2 * heads
        token: int = sizes.total_num_hidden_layers * vectors * sizes.head_size * self._itemsize
        return token * (step_tokens + 4 * _KV_BLOCK_TOKENS)

    def _without_flashinfer(self) -> dict[str, Any]:
        """vLLM prefers FlashInfer for some layers and cards, but FlashInfer downloads and compiles at start-up."""
        if not self._device.capability:
            return {}
        prefers_it = self._device.capability[0] == 10 and not self._sizes.is_deepseek_mla
        # Even to rule out TensorRT-LLM's attention, vLLM would contact the host that its kernels come from.
        attention = AttentionConfig(backend="TRITON_ATTN" if prefers_it else None, use_trtllm_attention=False)
        quantized = self._settings.quantization or self._sizes.quantization_config  # Triton lacks some formats
        experts = "auto" if quantized else "triton"
        return {"attention_config": attention, "gdn_prefill_backend": "triton", "moe_backend": experts}


ModelFamily = DecisionFamily | ChatFamily


def family_of(model: Model, settings: EngineSettings, device: Device) -> ModelFamily:
    if isinstance(model, DecisionModel):
        return DecisionFamily(model, settings, device)
    return ChatFamily(model, settings, device)
