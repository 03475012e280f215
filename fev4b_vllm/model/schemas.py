"""The JSON files of a model folder. Only the keys that can change an answer are named."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from fev4b_vllm.api.schema import MAX_OPTIONS
from fev4b_vllm.backbone.config import BackboneConfig

Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]


class ModelFile(BaseModel):
    model_config = ConfigDict(extra="allow")
    remedy: ClassVar[str] = "Use murabcd/fev-4b, or a pplx-decider v1.2 or v1.3 checkpoint."


class ListedFile(ModelFile):
    bytes: int
    sha256: str


class Manifest(ModelFile):
    files: dict[str, ListedFile]


class FevManifest(Manifest):
    model: Literal["Fev-4B"]
    version: str


class FevConfig(ModelFile):
    temperature: Temperature = Field(validation_alias=AliasPath("runtime", "nativeTemperature"))


class WeightIndex(ModelFile):
    weight_map: dict[str, str]


class JointConfig(ModelFile):
    version: int
    template: str
    marker: str
    separator: str | None = None
    readout_offset: Literal[0]


class DecisionConfig(ModelFile):
    format_version: Literal[2]
    attention_mode: Literal["noncausal_full_attention"]
    pooling: Literal["last"] = "last"
    temperature: Temperature
    codes: list[str] = Field(min_length=MAX_OPTIONS, max_length=MAX_OPTIONS)


class CheckpointConfig(ModelFile):
    model_type: Literal["qwen3_5"]
    text_config: BackboneConfig


class AdapterConfig(ModelFile):
    remedy = "Use an adapter that was trained for this checkpoint with Fev's own tools."
    r: int = Field(gt=0)
    lora_alpha: float
    target_modules: list[Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]]
    # These options of PEFT's change the arithmetic, and the backbone implements none of them.
    use_dora: Literal[False] | None = None
    use_rslora: Literal[False] | None = None
    lora_bias: Literal[False] | None = None
    rank_pattern: dict[str, int] | None = Field(None, max_length=0)
    alpha_pattern: dict[str, float] | None = Field(None, max_length=0)
    alora_invocation_tokens: list[int] | None = Field(None, max_length=0)

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.r


class Adaptation(ModelFile):
    format: Literal["fev-adaptation-v1"]
    base_identity: str = Field(alias="baseIdentity")
    files: dict[str, str]
    temperature: Temperature


class ChatConfig(ModelFile):
    remedy = "Use Fev, a pplx-decider checkpoint or a text-only chat model (...ForCausalLM)."
    architectures: list[str] = Field(min_length=1)


class NamedTemplate(ModelFile):
    name: str
    template: str


class TokenizerConfig(ModelFile):
    remedy = ChatConfig.remedy
    chat_template: str | list[NamedTemplate] | None = None
    # A token is a string, or an object that holds one.
    bos_token: str | None = Field(None, validation_alias=AliasChoices(AliasPath("bos_token", "content"), "bos_token"))
    eos_token: str | None = Field(None, validation_alias=AliasChoices(AliasPath("eos_token", "content"), "eos_token"))
