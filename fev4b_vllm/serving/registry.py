"""The models that one engine serves, and the names that choose among them."""

from dataclasses import dataclass, replace

from fev4b_vllm.api.identity import BIAS_KEPT, BIAS_REMOVED, Identity
from fev4b_vllm.errors import InvalidRequest, StartupError
from fev4b_vllm.model.spec import Model
from fev4b_vllm.serving.prior_bias import BLANK_STATES
from fev4b_vllm.serving.prompt_digest import prompt_digest
from fev4b_vllm.settings import ModelSettings

_ANY_MODEL = ("auto", "jev-latest")  # what gateways and the SDKs send by default


@dataclass
class ServedModel:
    identity: Identity
    aliases: tuple[str, ...]
    adapter: int
    temperature: float  # all that divides its logits

    @property
    def name(self) -> str:
        return self.identity.name


class ModelRegistry:
    def __init__(self, model: Model, settings: ModelSettings, removes_bias: bool) -> None:
        prompt = prompt_digest(model, BLANK_STATES if removes_bias else ())

        def entry(adapter: int, aliases: tuple[str, ...], temperature: float) -> ServedModel:
            variant = model.variants[adapter]
            description = _description(variant, settings, removes_bias, temperature)
            identity = Identity(variant.name, description, temperature=temperature, prompt=prompt)
            return ServedModel(identity, aliases, adapter, variant.temperature * temperature)

        names = dict.fromkeys([model.name, *model.aliases, *settings.model_alias, *_ANY_MODEL])
        self.default = entry(0, tuple(names)[1:], settings.temperature)
        # --temperature was fitted to the default's answers, and would undo an overlay's own calibration.
        overlays = [entry(adapter, (), 1.0) for adapter in range(1, len(model.variants))]
        self.entries = [self.default, *overlays]
        self._by_name = dict.fromkeys(names, self.default)
        for overlay in overlays:
            if overlay.name in self._by_name:
                raise StartupError(f"--overlay: {overlay.name} already names the default model. Choose another name.")
            self._by_name[overlay.name] = overlay

    @property
    def names(self) -> list[str]:
        """All that a request may give. The first is the default's own."""
        return list(self._by_name)

    def find(self, name: str | None) -> ServedModel:
        if name is None:
            return self.default
        if name not in self._by_name:
            # With overlays, the name is more likely a slip, and an alias would send it to the wrong adapter.
            remedy = "" if len(self.entries) > 1 else ". Or allow this name with --model-alias"
            message = f"Unknown model. Use one of: {', '.join(self.names)}{remedy}"
            raise InvalidRequest.at(["model"], "unknown_model", message)
        return self._by_name[name]

    def set_numerics(self, numerics: str) -> None:
        for entry in self.entries:
            entry.identity = replace(entry.identity, numerics=numerics)


def _description(model: Model, settings: ModelSettings, removes_bias: bool, temperature: float) -> str:
    """batch's records hold this text, so it changes only where answers do."""
    parts = [
        model.version,
        f"adapter: {model.adapter.origin if model.adapter else 'none'}",
        f"questions: {settings.question_mode}",
        f"fingerprint: {model.fingerprint[:16]}",
    ]
    text = "; ".join(parts)
    if removes_bias:
        text += BIAS_KEPT["--keep-choice-lean"] if settings.keep_choice_lean else BIAS_REMOVED
    if temperature != 1:
        text += f"; temperature: {temperature}"
    return text
