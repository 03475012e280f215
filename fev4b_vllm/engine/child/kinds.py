"""The two kinds of model, and all that differs between them when vLLM is set up."""

from dataclasses import asdict
from typing import Any, Protocol

import torch
from transformers import AutoConfig
from vllm.config.model import ModelArchConfigConvertorBase

from fev4b_vllm.backbone.footprint import step_bytes
from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.shape import Shape
from fev4b_vllm.backbone.weights import Weights, WeightsError, text_tensors
from fev4b_vllm.engine.child.hardware import Device
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import adapter, files
from fev4b_vllm.model.description import Model, Readout
from fev4b_vllm.settings import EngineSettings
from fev4b_vllm.vllm_plugin import ARCHITECTURE, chat_model

_KV_BLOCK_TOKENS = 128
_ALLOCATOR_SLACK = 1.25


class Kind(Protocol):
    dtype: str
    eager: bool
    fast_core: bool
    execution: str  # for the summary
    max_positions: float  # infinite if the model has no limit
    marks_per_step: int

    def tensor_bytes(self, step_tokens: int) -> int:
        """What one worker's tensors take: at most, for our backbone, and roughly, for a chat model."""

    def arguments(self, step_tokens: int) -> dict[str, Any]: ...


def kind_of(model: Model, settings: EngineSettings, device: Device) -> Kind:
    if model.readout and model.shape:
        return Decision(model, model.readout, model.shape, settings, device)
    return Chat(model, settings, device)


def _dtype(settings: EngineSettings, device: Device) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if device.has_bf16 else "float32"


class Decision:
    """Fev or a bare checkpoint, on our backbone."""

    def __init__(self, model: Model, readout: Readout, shape: Shape, settings: EngineSettings, device: Device) -> None:
        if settings.quantization:
            raise StartupError(f"--quantization={settings.quantization} is for chat models only. Leave it out.")
        if settings.dtype == "float16":
            raise StartupError("--dtype=float16 can overflow in this model. Use bfloat16 or float32.")
        if not shape.splits_into(settings.tensor_parallel_size):
            sizes = ", ".join(str(ranks) for ranks in range(1, 17) if shape.splits_into(ranks))
            raise StartupError(f"--tensor-parallel-size must divide this model's heads. Use one of {sizes}.")
        self._model, self._readout, self._shape, self._ranks = model, readout, shape, settings.tensor_parallel_size
        self.dtype = _dtype(settings, device)
        self.fast_core = device.is_gpu and self.dtype == "bfloat16" and not settings.eager
        self.eager = not self.fast_core
        self.execution = "fast core in CUDA graphs" if self.fast_core else "plain core"
        self.max_positions: float = shape.max_positions
        self.marks_per_step = len(shape.layer_types)
        self._weight_bytes = sum(parameter.nbytes for parameter in self._without_values().parameters())

    def tensor_bytes(self, step_tokens: int) -> int:
        # The graphs keep the memory of their largest step for themselves.
        tokens = step_tokens + (min(step_tokens, BUCKETS[-1]) if self.fast_core else 0)
        working = step_bytes(self._shape, tokens, getattr(torch, self.dtype), self._ranks, self.fast_core)
        return self._weight_bytes + int(_ALLOCATOR_SLACK * working)

    def arguments(self, step_tokens: int) -> dict[str, Any]:
        adapters = [variant.adapter for variant in self._model.variants if variant.adapter]
        ours = {
            "shape": asdict(self._shape),
            "readout": str(self._readout.path),
            "adapters": [str(each.path) for each in adapters],
            "lora_scale": adapters[0].scale if adapters else 0.0,  # every overlay has the released adapter's config
            "fast_core": self.fast_core,
        }
        return {
            "hf_overrides": {"architectures": [ARCHITECTURE]},
            "additional_config": {"fev4b": ours},
            "kv_cache_memory_bytes": 1,  # there is no cache. Any size keeps vLLM from setting memory aside for one.
        }

    def _without_values(self) -> Backbone:
        """One rank's backbone on meta tensors, which also finds a missing tensor before anything is loaded."""
        shapes = text_tensors(files.weight_shapes(self._model.weights_dir).items())
        tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        stored = files.tensor_shapes(self._model.adapter.path) if self._model.adapter else {}
        factors = {name: torch.empty(shape, device="meta") for name, shape in adapter.under_bare_names(stored).items()}
        adapters = [factors] * len(self._model.variants)
        weights = Weights(tensors, adapters, 1.0, torch.device("meta"), getattr(torch, self.dtype), ranks=self._ranks)
        try:
            return Backbone(self._shape, weights)
        except WeightsError as error:
            raise files.damaged(self._model.weights_dir, str(error)) from None


class Chat:
    """A chat model, on vLLM's own layers."""

    fast_core = False

    def __init__(self, model: Model, settings: EngineSettings, device: Device) -> None:
        self._model, self._settings = model, settings
        config = AutoConfig.from_pretrained(model.weights_dir, trust_remote_code=False)
        self._config = config.get_text_config()
        # Configs name it in many ways, or leave it to a default of their class.
        self.max_positions: float = ModelArchConfigConvertorBase(config, self._config).derive_max_model_len_and_key()[0]
        self.dtype = _dtype(settings, device)
        self.eager = not device.is_gpu if settings.eager is None else settings.eager
        self.execution = "eager" if self.eager else "compiled"
        self.marks_per_step: int = self._config.num_hidden_layers if self.eager else 1
        self._itemsize: int = getattr(torch, self.dtype).itemsize
        self._stored_bytes = sum(map(files.file_size, files.weight_files(model.weights_dir)))
        self._stored_in_bf16 = files.weight_dtypes(model.weights_dir) == {"BF16"}
        self._widened = self.dtype == "float32" and self._stored_in_bf16 and self.eager and not settings.quantization

    def tensor_bytes(self, step_tokens: int) -> int:
        stored = self._stored_bytes
        if self._settings.quantization:
            loaded = stored // 4  # at the least
        elif self._stored_in_bf16:
            loaded = stored if self._widened else stored * self._itemsize // 2
        else:
            loaded = stored // 2  # at the least: FP32, served in 16 bits
        working: int = step_tokens * 20 * self._config.hidden_size * self._itemsize  # an MLP's, four times as wide
        return (loaded + working) // self._settings.tensor_parallel_size + self._cache_bytes(step_tokens)

    def arguments(self, step_tokens: int) -> dict[str, Any]:
        architecture = self._model.architecture
        return {
            "hf_overrides": {"head_dtype": "model"},
            "model_class_overrides": {architecture: f"{chat_model.__name__}:{architecture}"},
            "additional_config": {"fev4b": {"widened": self._widened}},
            "quantization": self._settings.quantization,
            "kv_cache_memory_bytes": self._cache_bytes(step_tokens),
        }

    def _cache_bytes(self, step_tokens: int) -> int:
        """Keys and values for one step, with a few part-filled blocks."""
        config = self._config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        width = max(1, heads // self._settings.tensor_parallel_size) * head_size
        token: int = 2 * config.num_hidden_layers * width * self._itemsize
        return token * (step_tokens + 4 * _KV_BLOCK_TOKENS)
