"""The murabcd/fev-4b package."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import adapter, checkpoint, files, overlay
from fev4b_vllm.model.spec import Adapter, Model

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


def load_package(root: Path, adaptation: Path | None, overlays: Mapping[str, Path]) -> Model:
    """`adaptation` takes the released adapter's place, and `overlays`, by name, are served beside it."""
    version, listed = read_manifest(root)
    # The package's documents and code are left out: they can't affect an answer, and a clone has its own README.
    needed = [*(root / name for name in PACKAGE_FILES), *checkpoint.decider_files(root / "checkpoint")]
    digests = files.hash_listed_files(needed, root / "manifest.json")

    base = checkpoint.describe_decider(root / "checkpoint", FEV_NAME)
    base = replace(base, version=f"Fev-4B {version}", release_date=_RELEASE_DATE)
    checkpoint.check_readout(base)
    with files.json_file(root / "fev_config.json") as config:
        if config["runtime"]["nativeTemperature"] != base.temperature:
            raise files.damaged(root / "fev_config.json", "has another temperature than the checkpoint")
    shapes = files.weight_shapes(base.weights_dir)

    def checked_adapter(folder: Path, origin: str) -> Adapter:
        return Adapter(folder / adapter.WEIGHTS, adapter.check_adapter(folder, shapes), origin)

    def with_overlay(name: str, folder: Path) -> Model:
        temperature, own_digests = overlay.verify(folder, root, listed)
        return replace(
            base,
            name=name,
            temperature=temperature,
            fingerprint=files.fingerprint(digests | own_digests, temperature),
            adapter=checked_adapter(folder, f"overlay {folder.name}"),
        )

    if adaptation:
        # Clients of the reference server send Fev's name, whichever adapter it runs.
        default = replace(with_overlay(f"{FEV_NAME}-{adaptation.name}", adaptation), aliases=(FEV_NAME,))
    else:
        released = checked_adapter(root / "adapter", "released")
        default = replace(base, fingerprint=files.fingerprint(digests), adapter=released)
    beside = tuple(with_overlay(name, folder) for name, folder in overlays.items())
    return replace(default, hub_id=FEV_HUB_ID, overlays=beside)
