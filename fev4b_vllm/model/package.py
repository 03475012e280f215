"""The murabcd/fev-4b package, and the overlays that its training tools write."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import adapter, checkpoint, files
from fev4b_vllm.model.description import Adapter, Model

FEV_NAME = "fev-4b"
FEV_HUB_ID = "murabcd/fev-4b"
_RELEASE_DATE = "2026-10-24"
VERSIONS = ("0.1.0", "0.2.0", "0.2.1")
PACKAGE_FILES = ("fev_config.json", f"adapter/{adapter.CONFIG}", f"adapter/{adapter.WEIGHTS}")


def read_manifest(root: Path) -> tuple[str, dict[str, Any]]:
    """The package's version and its listed files."""
    with files.json_file(root / "manifest.json") as manifest:
        if manifest["model"] != "Fev-4B" or manifest["version"] not in VERSIONS:
            raise StartupError(
                f"{root / 'manifest.json'} describes {manifest['model']} {manifest['version']}. Only Fev-4B "
                f"{', '.join(VERSIONS)} are supported: download one with --model={FEV_HUB_ID} and --revision=v0.2.1."
            )
        return manifest["version"], manifest["files"]


def load_package(root: Path, overlay: Path | None) -> Model:
    version, listed = read_manifest(root)
    # The package's documents and code are left out: they can't affect an answer, and a clone has its own README.
    needed = [*(root / name for name in PACKAGE_FILES), *checkpoint.decider_files(root / "checkpoint")]
    digests = files.hash_listed_files(needed, root / "manifest.json")

    model = replace(checkpoint.describe_decider(root / "checkpoint", FEV_NAME), fingerprint=files.fingerprint(digests))
    checkpoint.check_readout(model)
    with files.json_file(root / "fev_config.json") as config:
        if config["runtime"]["nativeTemperature"] != model.temperature:
            raise files.damaged(root / "fev_config.json", "has another temperature than the checkpoint")

    adapter_dir, origin = root / "adapter", "released"
    if overlay:
        temperature, overlay_digests = _verify_overlay(overlay, root, listed)
        digests |= overlay_digests
        adapter_dir, origin = overlay, f"overlay {overlay.name}"
        model = replace(
            model,
            name=f"{FEV_NAME}-{overlay.name}",
            aliases=(FEV_NAME,),  # what clients of the reference server send, whichever adapter it runs
            temperature=temperature,
            fingerprint=files.fingerprint(digests, temperature),
        )
    scale = adapter.check_adapter(adapter_dir, files.weight_shapes(model.weights_dir))
    return replace(
        model,
        version=f"Fev-4B {version}",
        release_date=_RELEASE_DATE,
        hub_id=FEV_HUB_ID,
        adapter=Adapter(adapter_dir / adapter.WEIGHTS, scale, origin),
    )


def _verify_overlay(overlay: Path, root: Path, listed: Mapping[str, Any]) -> tuple[float, dict[Path, str]]:
    def refuse(name: str, why: str) -> StartupError:
        return StartupError(f"{overlay / name} {why}. Use an overlay as Fev's tools wrote it for this package.")

    for name in ("adaptation.json", adapter.CONFIG, adapter.WEIGHTS):
        if not (overlay / name).is_file():
            raise refuse(name, "is missing")
    base = {name: entry for name, entry in listed.items() if name.startswith(("checkpoint/", "adapter/"))}
    with files.json_file(overlay / "adaptation.json") as adaptation:
        if adaptation["format"] != "fev-adaptation-v1":
            raise refuse("adaptation.json", f"has the format {adaptation['format']!r}, not 'fev-adaptation-v1'")
        if adaptation["baseIdentity"] != hashlib.sha256(json.dumps(base, sort_keys=True).encode()).hexdigest():
            raise refuse("adaptation.json", "belongs to another base model (baseIdentity differs)")
        temperature = checkpoint.checked_temperature(overlay / "adaptation.json", adaptation["temperature"])
        digests = files.hash_files([overlay / adapter.CONFIG, overlay / adapter.WEIGHTS])
        for path, digest in digests.items():
            if adaptation["files"][path.name] != digest:
                raise refuse(path.name, "doesn't have the SHA-256 that adaptation.json lists")
    with (
        files.json_file(root / "adapter" / adapter.CONFIG) as released,
        files.json_file(overlay / adapter.CONFIG) as own,
    ):
        if own != released:
            raise refuse(adapter.CONFIG, "differs from the released adapter's")
    return temperature, digests
