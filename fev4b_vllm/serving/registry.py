"""The models that one engine serves, and the names that choose among them."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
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
    adapter: int  # its slot in the engine
    temperature: float  # all that divides its logits
    requests: int = 0  # under way; until they end, its slot must keep its weights

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    def is_among(self, allowed: Set[str] | None) -> bool:
        return allowed is None or not allowed.isdisjoint(self.names)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Enter it straight after `ModelRegistry.find`, with no `await` between."""
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1


class ModelRegistry:
    """Where a method takes `allowed`, those are the names that the caller's key lists. None allows every model."""

    def __init__(self, model: Model, settings: ModelSettings, removes_bias: bool) -> None:
        self._model, self._settings, self._removes_bias = model, settings, removes_bias
        self._prompt = prompt_digest(model, BLANK_STATES if removes_bias else ())
        self._numerics: str | None = None

        default, *overlays = model.variants
        # Clients of the reference server send Fev's own name, whichever adapter it runs.
        own_names = [settings.served_model_name] if settings.served_model_name else [default.name, model.name]
        names = list(dict.fromkeys([*own_names, *model.hub_ids, *settings.model_alias, *_ANY_MODEL]))
        self.default = self._entry(default, 0, names, settings.temperature)
        # Replaced whole at each change, because under `create_app` another thread reads it.
        self._by_name = dict.fromkeys(names, self.default)
        for slot, overlay in enumerate(overlays, 1):
            if overlay.name in self._by_name:
                clash = f": {overlay.name} already names the default model. Choose another name."
                raise StartupError(Setting("overlay"), clash)
            self.put(self.overlay_entry(overlay, slot))

    @property
    def names(self) -> list[str]:
        """All that a request may give. The first is the default's own."""
        return list(self._by_name)

    @property
    def entries(self) -> list[ServedModel]:
        return self.visible(None)

    def visible(self, allowed: Set[str] | None) -> list[ServedModel]:
        return [entry for name, entry in self._by_name.items() if name == entry.name and entry.is_among(allowed)]

    def find(self, name: str | None, allowed: Set[str] | None = None) -> ServedModel:
        entry = self.default if name is None else self._by_name.get(name)
        if entry and entry.is_among(allowed):
            return entry
        # A model that the key may not use gets the same answer as one that doesn't exist.
        names = ", ".join(name for each in self.visible(allowed) for name in each.names)
        message = f"Unknown model. Use one of: {names}" if names else "None of this key's models is being served"
        # With overlays, the name is more likely a slip, and an alias would send it to the wrong adapter.
        is_only_model = self._model.slots == 1 and allowed is None
        remedy = (". Or allow this name with ", Setting("model_alias")) if is_only_model else ""
        raise InvalidRequest.at(["model"], "unknown_model", message, remedy)

    def overlay_entry(self, overlay: Variant, slot: int) -> ServedModel:
        # --temperature was fitted to the default's answers, and would undo an overlay's own calibration.
        return self._entry(overlay, slot, [overlay.name], 1.0)

    def put(self, overlay: ServedModel) -> None:
        self._by_name = self._by_name | {overlay.name: overlay}

    def remove(self, overlay_name: str) -> None:
        self._by_name = {name: entry for name, entry in self._by_name.items() if name != overlay_name}

    def set_numerics(self, numerics: str) -> None:
        self._numerics = numerics
        for entry in self.entries:
            entry.identity = replace(entry.identity, numerics=numerics)

    def _entry(self, variant: Variant, slot: int, names: Sequence[str], temperature: float) -> ServedModel:
        description = _description(self._model, variant, self._settings, self._removes_bias)
        description += f"; temperature: {temperature}" if temperature != 1 else ""
        identity = Identity(names[0], description, self._numerics, temperature, self._prompt)
        return ServedModel(identity, tuple(names[1:]), slot, variant.temperature * temperature)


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
