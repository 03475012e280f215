"""What the rest of the package knows about a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.model.schemas import AdapterConfig
from fev4b_vllm.prompt_formats import CHAT_FORMAT, DecisionFormat, PromptFormat


@dataclass(frozen=True)
class Variant:
    """What a request can choose by name: a model as it is, or with one of its adapters."""

    name: str
    fingerprint: str = ""  # covers every file that can affect an answer; empty until those are verified
    temperature: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Adapter(Variant):
    path: Path
    origin: str


@dataclass(frozen=True)
class OverlayBase:
    """What an overlay must fit. It is read once, as the package's folder may change while the weights stay loaded."""

    identity: str
    config: AdapterConfig  # every overlay has the released adapter's
    shapes: dict[str, list[int]]  # of the checkpoint's tensors
    digests: dict[Path, str]  # of the package's files
    adapter_bytes: int  # the size of the released adapter's weights


@dataclass(frozen=True, kw_only=True)
class _Model(Variant):
    version: str
    release_date: str
    weights_dir: Path
    hub_ids: tuple[str, ...] = ()
    spare_slots: int = 0  # for overlays that are loaded later. Until then, each holds a copy of the default adapter.

    @property
    def variants(self) -> Sequence[Variant]:
        """All that an engine starts with. The first is the default, and the others are overlays."""
        return [self]

    @property
    def slots(self) -> int:
        """How many adapters the engine has room for. A prompt's `adapter` is one of these slots."""
        return len(self.variants) + self.spare_slots


@dataclass(frozen=True, kw_only=True)
class DecisionModel(_Model):
    """A pplx-decider checkpoint, which runs on our backbone. Fev is one with an adapter."""

    prompt_format: DecisionFormat
    config: BackboneConfig
    readout: Path  # a matrix whose row i scores the option coded `codes[i]`
    codes: Sequence[str]
    adapters: Sequence[Adapter] = ()
    overlay_base: OverlayBase | None = None  # only Fev has one

    @property
    def variants(self) -> Sequence[Variant]:
        return self.adapters or [self]


@dataclass(frozen=True, kw_only=True)
class ChatModel(_Model):
    """An instruction-tuned language model, which runs on vLLM's own layers."""

    prompt_format: PromptFormat = CHAT_FORMAT
    architecture: str
    chat_template: str
    bos_token: str
    eos_token: str


Model = DecisionModel | ChatModel
