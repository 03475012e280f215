"""The murabcd/fev-4b package: a checkpoint, Fev's adapter for it, and a manifest of both."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.errors import Setting, StartupError
from fev4b_vllm.model import adapter, checkpoint, files, overlay
from fev4b_vllm.model.schemas import FevConfig, FevManifest
from fev4b_vllm.model.spec import Adapter, DecisionModel
from fev4b_vllm.settings import ModelSettings, Overlay

logger = logging.getLogger(__name__)

FEV_NAME = "fev-4b"
FEV_HUB_ID = "murabcd/fev-4b"
PACKAGE_FILES = ("fev_config.json", f"adapter/{adapter.CONFIG}", f"adapter/{adapter.WEIGHTS}")
_CONFIGS = ("fev_config.json", *(f"checkpoint/{name}config.json" for name in ("", "decision_", "joint_")))
_RELEASE_DATES = dict.fromkeys(["0.1.0", "0.2.0", "0.2.1"], "2026-10-24")  # these three hold the same model


def is_package(folder: Path) -> bool:
    """Any trace of the package counts: a half download must never be served as something else."""
    has_only_manifest = (folder / "manifest.json").exists() and not (folder / "config.json").exists()
    return has_only_manifest or files.has_any(folder, *PACKAGE_FILES, "checkpoint/config.json")


def requested_overlays(settings: ModelSettings) -> list[Overlay]:
    """--adaptation-dir comes first. A mistyped folder is refused here, before gigabytes are downloaded or hashed."""
    overlays = [Overlay(name, folder.expanduser().resolve()) for name, folder in settings.overlay]
    if settings.adaptation_dir:
        folder = settings.adaptation_dir.expanduser().resolve()
        overlays.insert(0, Overlay(f"{FEV_NAME}-{folder.name}", folder))
    for each in overlays:
        overlay.require_files(each.folder)
    if settings.overlay_dir and not settings.overlay_dir.expanduser().is_dir():
        raise StartupError(Setting("overlay_dir"), f": {settings.overlay_dir} is not a folder. Create it first.")
    return overlays


def describe_package(root: Path) -> DecisionModel:
    """From the small files alone, so without its adapters."""
    version = files.read_json(root / "manifest.json", FevManifest).version
    files.check_sizes([root / name for name in _CONFIGS], root / "manifest.json")  # damage is not a new layout
    base = checkpoint.describe_decider(root / "checkpoint", FEV_NAME)
    if files.read_json(path := root / "fev_config.json", FevConfig).temperature != base.temperature:
        raise files.damaged(path, "has another temperature than the checkpoint")
    date = _RELEASE_DATES.get(version, base.release_date)
    return replace(base, version=f"Fev-4B {version}", release_date=date, hub_ids=(FEV_HUB_ID,))


def verify_package(model: DecisionModel, overlays: Sequence[Overlay], settings: ModelSettings) -> DecisionModel:
    root = model.weights_dir.parent
    if model.version.removeprefix("Fev-4B ") not in _RELEASE_DATES:
        logger.warning("This server doesn't know %s. Run `fev4b-vllm check` once, to test its answers", model.version)
    # The package's documents and code are left out: they can't affect an answer, and a clone has its own README.
    needed = [*(root / name for name in PACKAGE_FILES), *checkpoint.decider_files(model.weights_dir)]
    digests = files.hash_files(needed, root / "manifest.json")
    checkpoint.check_readout(model)
    base = overlay.base_of(root, digests)

    adapters = []
    if not settings.adaptation_dir:
        path = root / "adapter" / adapter.WEIGHTS
        adapter.check_adapter(path, files.read_bytes(path), base.config, base.shapes)
        adapters.append(Adapter(FEV_NAME, files.fingerprint(digests), model.temperature, path=path, origin="released"))
    adapters += [overlay.read_overlay(name, folder, base)[0] for name, folder in overlays]
    # One more than the overlays, so that a replacement can be checked while the version before it still serves.
    spare_slots = settings.max_overlays + 1 if settings.overlay_dir else 0
    return replace(model, adapters=adapters, overlay_base=base, spare_slots=spare_slots)
