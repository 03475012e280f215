"""Routes each row to the model in its own `model` field, when overlays are served and --model chooses none."""

from collections.abc import Iterable, Mapping, Sequence

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.target import Response, Target

Aliases = Mapping[str, Sequence[str]]  # keyed by each served model's primary name, the default model first


def models_asked_for(asked: Iterable[str | None], served: Aliases) -> dict[str | None, str]:
    """Maps each name that a row gives, which may be an alias, to the served model's primary name."""
    own_names: dict[str | None, str] = {None: next(iter(served))}
    own_names |= {alias: name for name, aliases in served.items() for alias in (name, *aliases)}
    found = {}
    for name in asked:
        if name not in own_names:
            raise InputError(
                f"A row's `model` is {name!r}, and the models here are {', '.join(served)}. "
                "Correct it, or give --model NAME to ask one model about every row."
            )
        found[name] = own_names[name]
    return found or {None: own_names[None]}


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
