"""The answers that Fev's author recorded with the reference server, as the package holds them."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fev4b_vllm.errors import FevError
from fev4b_vllm.model import files
from fev4b_vllm.model.locate import download
from fev4b_vllm.model.schemas import Manifest
from fev4b_vllm.model.spec import Adapter, Model
from fev4b_vllm.settings import ModelSettings
from fev4b_vllm.tools.compare import Replay, side_of
from fev4b_vllm.tools.settings import InputSettings
from fev4b_vllm.tools.source import Source

Responses = Mapping[str | None, Mapping[str, Any]]  # by the id of their request


def _example_response(content: bytes) -> Responses:
    return {None: {"answers": json.loads(content)["typedAnswers"]}}


def _benchmark_responses(content: bytes) -> Responses:
    rows = map(json.loads, content.splitlines())
    return {row["id"]: row["response"] for row in rows if "response" in row}


# A file of requests, the file of their answers, and how to read the second.
_RECORDINGS: list[tuple[str, str, Callable[[bytes], Responses]]] = [
    ("examples/typed-request.json", "evaluation/api-verification.json", _example_response),
    ("evaluation/benchmarks/russian-typed.jsonl", "evaluation/benchmarks/fev/predictions.jsonl", _benchmark_responses),
]


@dataclass
class Recorded:
    replays: list[Replay] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what is left out, and why


def recorded_answers(model: Model, settings: ModelSettings) -> Recorded:
    if reason := _why_they_dont_apply(model, settings):
        return Recorded(notes=[reason])
    root, recorded = model.weights_dir.parent, Recorded()
    if settings.model:  # a server downloads only the files that it needs
        try:
            download(settings.model, root.name, [name for *names, _ in _RECORDINGS for name in names])
        except FevError as error:
            recorded.notes.append(str(error))
    for requests, answers, read_responses in _RECORDINGS:
        if missing := next((name for name in (requests, answers) if not (root / name).is_file()), None):
            recorded.notes.append(f"The package has no {missing}.")
            continue
        # A clone of this project has an examples/typed-request.json too, with another request in it.
        if foreign := next((name for name in (requests, answers) if not _is_listed(root, name)), None):
            recorded.notes.append(f"{foreign} is left out, since it isn't as the package's manifest lists it.")
            continue
        try:
            with files.reading(root / answers):
                responses = read_responses((root / answers).read_bytes())
                recorded.replays += _joined(root / requests, responses)
        except FevError as error:
            recorded.notes.append(f"{requests} is left out: {error}".replace(f"{root}/", ""))
    return recorded


def _is_listed(root: Path, name: str) -> bool:
    listed = files.read_json(root / "manifest.json", Manifest).files
    return name in listed and listed[name].sha256 == hashlib.sha256((root / name).read_bytes()).hexdigest()


def _why_they_dont_apply(model: Model, settings: ModelSettings) -> str | None:
    if not isinstance(model.variants[0], Adapter):
        return "Only Fev's package has recorded answers."
    changes = {
        "--adaptation-dir": settings.adaptation_dir is not None,
        "--question-mode": settings.question_mode not in (None, model.prompt_format.question_modes[0]),
        "--temperature": settings.temperature != 1,
    }
    flags = " and ".join(flag for flag, is_changed in changes.items() if is_changed)
    return f"The recorded answers are those without {flags}. Check once without, too." if flags else None


def _joined(requests: Path, responses: Responses) -> list[Replay]:
    source, replays = Source(requests, InputSettings.of()), []
    for row in source.rows():
        request, row_id = source.checked_request(row), row.fields.get("id")
        if row_id not in responses:
            raise source.file.fault(row, "It has no recorded answer.")
        replays.append(Replay({"id": row_id or requests.name}, request, side_of(request, responses[row_id])))
    return replays
