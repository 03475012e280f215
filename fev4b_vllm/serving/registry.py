"""The models that one engine serves, and the names that choose among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fev4b_vllm.api.identity import BIAS_KEPT, BIAS_REMOVED, Identity
from fev4b_vllm.errors import InvalidRequest, Setting, StartupError
from fev4b_vllm.model.spec import Adapter, Model, Variant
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

        def entry(adapter: int, name: str, aliases: Sequence[str], temperature: float) -> ServedModel:
            variant = model.variants[adapter]
            description = _description(model, variant, settings, removes_bias)
            description += f"; temperature: {temperature}" if temperature != 1 else ""
            identity = Identity(name, description, temperature=temperature, prompt=prompt)
            return ServedModel(identity, tuple(aliases), adapter, variant.temperature * temperature)

        default, *others = model.variants
        # Clients of the reference server send Fev's own name, whichever adapter it runs.
        own_names = [settings.served_model_name] if settings.served_model_name else [default.name, model.name]
        names = list(dict.fromkeys([*own_names, *model.hub_ids, *settings.model_alias, *_ANY_MODEL]))
        self.default = entry(0, names[0], names[1:], settings.temperature)
        # --temperature was fitted to the default's answers, and would undo an overlay's own calibration.
        overlays = [entry(adapter, variant.name, (), 1.0) for adapter, variant in enumerate(others, 1)]
        self.entries = [self.default, *overlays]
        self._by_name = dict.fromkeys(names, self.default)
        for overlay in overlays:
            if overlay.name in self._by_name:
                clash = f": {overlay.name} already names the default model. Choose another name."
                raise StartupError(Setting("overlay"), clash)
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
            remedy = "" if len(self.entries) > 1 else (". Or allow this name with ", Setting("model_alias"))
            message = f"Unknown model. Use one of: {', '.join(self.names)}"
            raise InvalidRequest.at(["model"], "unknown_model", message, remedy)
        return self._by_name[name]

    def set_numerics(self, numerics: str) -> None:
        for entry in self.entries:
            entry.identity = replace(entry.identity, numerics=numerics)


def _description(model: Model, variant: Variant, settings: ModelSettings, removes_bias: bool) -> str:
    """batch's records hold this text, so it changes only where answers do."""
    parts = [
        model.version,
        f"adapter: {variant.origin if isinstance(variant, Adapter) else 'none'}",
        f"questions: {model.prompt_format.question_mode(settings)}",
        f"fingerprint: {variant.fingerprint[:16]}",
    ]
    text = "; ".join(parts)
    if removes_bias:
        text += BIAS_KEPT["--keep-choice-lean"] if settings.keep_choice_lean else BIAS_REMOVED
    return text
