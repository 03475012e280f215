"""Finds the rows that an overlay was trained on, which would inflate its figures. adaptation.json lists them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.evaluation.cases import Case
from fev4b_vllm.tools.evaluation.states import exact_hash
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.source import value_of

MATCHES = ("state", "group", "id")  # from the surest sign to the weakest
OTHER_IDS = "If the `id` or `group` column numbers other things than the trainer's did, rename it."


class _Consumed(BaseModel):
    ids: frozenset[str] = frozenset()
    states: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()


class _Adaptation(BaseModel):
    consumed: _Consumed | None = None


@dataclass(frozen=True)
class TrainingRows:
    folder: Path
    is_listed: bool
    matches: dict[int, str]  # for each training row's index among the cases, which of MATCHES identified it

    @classmethod
    def among(cls, cases: Sequence[Case], folder: Path) -> Self:
        consumed = _read(folder / "adaptation.json")
        if consumed is None:
            return cls(folder, False, {})
        # A copy that differs in case or spacing has another exact hash, but counts as a training row too.
        seen = {case.message_hash for case in cases if not consumed.states.isdisjoint(_hashes(case.request.state))}

        def match(case: Case) -> str | None:
            group, row_id = (as_text(value_of(case.row.fields, column)) for column in ("group", "id"))
            signs = (case.message_hash in seen, group in consumed.groups, row_id in consumed.ids)
            return next((name for name, holds in zip(MATCHES, signs, strict=True) if holds), None)

        return cls(folder, True, {place: found for place, case in enumerate(cases) if (found := match(case))})

    def report(self) -> dict[str, Any]:
        counts = Counter(self.matches.values())
        by_match = {f"by_{name}": counts[name] for name in MATCHES}
        return {"overlay": str(self.folder), "listed": self.is_listed, "rows": len(self.matches), **by_match}


def _read(path: Path) -> _Consumed | None:
    try:
        return _Adaptation.model_validate_json(path.read_bytes()).consumed
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Give the folder of an overlay.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(": ".join(map(str, [path, *problem["loc"], problem["msg"]]))) from None


def _hashes(state: Any) -> list[str]:
    return [exact_hash(state), exact_hash(state.strip())] if isinstance(state, str) else [exact_hash(state)]
