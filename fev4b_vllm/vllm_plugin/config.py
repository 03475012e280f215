"""What the engine process tells vLLM's workers about the model."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from fev4b_vllm.backbone.config import BackboneConfig


class _WorkerConfig(BaseModel):
    """It travels in vLLM's `additional_config`, which has to be JSON, because vLLM hashes it as such."""

    def as_additional_config(self) -> dict[str, Any]:
        return {"fev4b": self.model_dump(mode="json")}

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        return cls.model_validate(vllm_config.additional_config["fev4b"])


class DecisionWorkerConfig(_WorkerConfig):
    backbone: BackboneConfig
    readout: Path
    adapters: list[Path]
    lora_scale: float
    replaces_adapters: bool
    fused_backend: bool
    int8_samples: tuple[list[list[int]], list[list[int]]] | None  # token ids to calibrate on, and to measure drift on


class ChatWorkerConfig(_WorkerConfig):
    upcast: bool
