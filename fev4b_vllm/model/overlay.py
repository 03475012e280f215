"""An overlay, as Fev's training tools write it: another adapter for the same checkpoint, and its temperature."""

import hashlib
import json
from pathlib import Path

from fev4b_vllm.model import adapter, files
from fev4b_vllm.model.schemas import Adaptation, AdapterConfig, Manifest

_RECORD = "adaptation.json"
_REMEDY = "Use an overlay as Fev's tools wrote it for this package."


def require_files(folder: Path) -> None:
    for name in (_RECORD, adapter.CONFIG, adapter.WEIGHTS):
        if not (folder / name).is_file():
            raise files.damaged(folder / name, "is missing", _REMEDY)


def verify(folder: Path, package: Path) -> tuple[float, dict[Path, str]]:
    """Returns its temperature, and its files' digests."""
    record = files.read_json(folder / _RECORD, Adaptation, _REMEDY)
    listed = files.read_json(package / "manifest.json", Manifest).model_dump()["files"]
    base = {name: entry for name, entry in listed.items() if name.startswith(("checkpoint/", "adapter/"))}
    if record.base_identity != hashlib.sha256(json.dumps(base, sort_keys=True).encode()).hexdigest():
        raise files.damaged(folder / _RECORD, "belongs to another base model (baseIdentity differs)", _REMEDY)
    digests = files.hash_files([folder / adapter.CONFIG, folder / adapter.WEIGHTS])
    for path, digest in digests.items():
        if record.files.get(path.name) != digest:
            raise files.damaged(path, f"doesn't have the SHA-256 that {_RECORD} lists", _REMEDY)
    released = files.read_json(package / "adapter" / adapter.CONFIG, AdapterConfig)
    if files.read_json(folder / adapter.CONFIG, AdapterConfig, _REMEDY) != released:
        raise files.damaged(folder / adapter.CONFIG, "differs from the released adapter's", _REMEDY)
    return record.temperature, digests
