"""Routes each row to the model in its own `model` field, when overlays are served and --model chooses none."""

from collections.abc import Iterable, Mapping, Sequence

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.target import Response, Target

Aliases = Mapping[str, Sequence[str]]  # keyed by each served model's primary name


def models_asked_for(asked: Iterable[str | None], served: Aliases) -> dict[str | None, str]:
    """Maps each name that a row gives, which may be an alias, to the served model's primary name."""
    own_names = {alias: name for name, aliases in served.items() for alias in (name, *aliases)}

    def own_name(name: str | None) -> str:
        if found := own_names.get("auto" if name is None else name):
            return found
        cause = "This key may not use the default model" if name is None else f"A row's `model` is {name!r}"
        raise InputError(
            f"{cause}, and the models here are {', '.join(served) or 'none'}. "
            "Correct it, or give --model NAME to ask one model about every row."
        )

    return {name: own_name(name) for name in asked} or {None: own_name(None)}


def target_for_rows(own_names: Mapping[str | None, str], targets: Mapping[str, Target]) -> Target:
    return ByRow(own_names, targets) if len(targets) > 1 else next(iter(targets.values()))


class ByRow:
    def __init__(self, own_names: Mapping[str | None, str], targets: Mapping[str, Target]) -> None:
        self._own_names, self._targets = own_names, targets
        identities = [targets[name].identity for name in sorted(targets)]
        self.identity = Identity(
            name=" + ".join(each.name for each in identities),
            description=" + ".join(each.description for each in identities),
            numerics=identities[0].numerics,
            prompt=identities[0].prompt,
        )

    async def decide(self, request: DecisionRequest, failed_before: bool = False) -> Response:
        return await self._targets[self._own_names[request.model]].decide(request, failed_before)

    async def confirm(self) -> None:
        for target in self._targets.values():
            await target.confirm()
