"""An overlay, as Fev's training tools write it: another adapter for the same checkpoint, and its temperature."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import adapter, checkpoint, files

_RECORD = "adaptation.json"


def require_files(folder: Path) -> None:
    for name in (_RECORD, adapter.CONFIG, adapter.WEIGHTS):
        if not (folder / name).is_file():
            raise _refused(folder / name, "is missing")


def verify(folder: Path, package: Path, listed: Mapping[str, Any]) -> tuple[float, dict[Path, str]]:
    """Its temperature and its files' digests. `listed` is the files in the package's manifest."""
    base = {name: entry for name, entry in listed.items() if name.startswith(("checkpoint/", "adapter/"))}
    with files.json_file(folder / _RECORD) as record:
        if record["format"] != "fev-adaptation-v1":
            raise _refused(folder / _RECORD, f"has the format {record['format']!r}, not 'fev-adaptation-v1'")
        if record["baseIdentity"] != hashlib.sha256(json.dumps(base, sort_keys=True).encode()).hexdigest():
            raise _refused(folder / _RECORD, "belongs to another base model (baseIdentity differs)")
        temperature = checkpoint.checked_temperature(folder / _RECORD, record["temperature"])
        digests = files.hash_files([folder / adapter.CONFIG, folder / adapter.WEIGHTS])
        for path, digest in digests.items():
            if record["files"][path.name] != digest:
                raise _refused(path, f"doesn't have the SHA-256 that {_RECORD} lists")
    with (
        files.json_file(package / "adapter" / adapter.CONFIG) as released,
        files.json_file(folder / adapter.CONFIG) as own,
    ):
        if own != released:
            raise _refused(folder / adapter.CONFIG, "differs from the released adapter's")
    return temperature, digests


def _refused(path: Path, why: str) -> StartupError:
    return StartupError(f"{path} {why}. Use an overlay as Fev's tools wrote it for this package.")
