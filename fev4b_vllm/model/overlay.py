"""An overlay, as Fev's training tools write it: another adapter for the same checkpoint, and its temperature."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from fev4b_vllm.model import adapter, files
from fev4b_vllm.model.schemas import Adaptation, AdapterConfig, Manifest
from fev4b_vllm.model.spec import Adapter, OverlayBase

_RECORD = "adaptation.json"
_REMEDY = "Use an overlay as Fev's tools wrote it for this package."
FILES = (_RECORD, adapter.CONFIG, adapter.WEIGHTS)


def require_files(folder: Path) -> None:
    for name in FILES:
        if not (folder / name).is_file():
            raise files.damaged(folder / name, "is missing", _REMEDY)


def nested_in(folder: Path) -> list[Path]:
    """Other overlays straight inside it. `cp -r` and `mv` put one there when their target exists."""
    with suppress(OSError):
        return sorted(record.parent for record in folder.glob(f"*/{_RECORD}"))
    return []


def base_of(package: Path, digests: dict[Path, str]) -> OverlayBase:
    listed = files.read_json(package / "manifest.json", Manifest).model_dump()["files"]
    base = {name: entry for name, entry in listed.items() if name.startswith(("checkpoint/", "adapter/"))}
    identity = hashlib.sha256(json.dumps(base, sort_keys=True).encode()).hexdigest()
    config = files.read_json(package / "adapter" / adapter.CONFIG, AdapterConfig)
    size = files.file_size(package / "adapter" / adapter.WEIGHTS)
    return OverlayBase(identity, config, files.weight_shapes(package / "checkpoint"), digests, size)


def read_overlay(name: str, folder: Path, base: OverlayBase) -> tuple[Adapter, bytes]:
    """Returns the weights too, as the very bytes that were verified, since the file may be replaced at any time."""
    with files.reading(folder, _REMEDY):
        require_files(folder)
    record = files.read_json(folder / _RECORD, Adaptation, _REMEDY)
    if record.base_identity != base.identity:
        raise files.damaged(folder / _RECORD, "belongs to another base model (baseIdentity differs)", _REMEDY)
    config_path, weights_path = folder / adapter.CONFIG, folder / adapter.WEIGHTS
    if files.file_size(weights_path) > 2 * base.adapter_bytes:  # before it fills the memory
        raise files.damaged(weights_path, "is over twice as large as the released adapter", _REMEDY)
    contents = {path: files.read_bytes(path, _REMEDY) for path in (config_path, weights_path)}
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in contents.items()}
    for path, digest in digests.items():
        if record.files.get(path.name) != digest:
            raise files.damaged(path, f"doesn't have the SHA-256 that {_RECORD} lists", _REMEDY)
    if files.read_json(config_path, AdapterConfig, _REMEDY) != base.config:
        raise files.damaged(config_path, "differs from the released adapter's", _REMEDY)
    adapter.check_adapter(weights_path, contents[weights_path], base.config, base.shapes)

    fingerprint = files.fingerprint(base.digests | digests, record.temperature)
    loaded = Adapter(name, fingerprint, record.temperature, path=weights_path, origin=f"overlay {folder.name}")
    return loaded, contents[weights_path]
