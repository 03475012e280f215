"""From `--model-dir` or `--model` to a verified model."""

import logging
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import checkpoint, files, package
from fev4b_vllm.model.description import Model
from fev4b_vllm.settings import ModelSettings

logger = logging.getLogger(__name__)

_CHECKPOINT_FILES = (*checkpoint.COMMON_FILES, *checkpoint.DECIDER_FILES, files.INDEX, "model*.safetensors")
HUB_FILES = [
    "manifest.json",
    *package.PACKAGE_FILES,
    *(f"checkpoint/{name}" for name in _CHECKPOINT_FILES),
    *_CHECKPOINT_FILES,
    *checkpoint.CHAT_FILES,
    "adapter_config.json",
]


def load_model(settings: ModelSettings) -> Model:
    folder = _absolute(settings.model_dir or _download(str(settings.model), settings.revision))
    model = _load(folder, _absolute(settings.adaptation_dir) if settings.adaptation_dir else None)
    return replace(model, name=settings.served_model_name, aliases=()) if settings.served_model_name else model


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def _load(folder: Path, overlay: Path | None) -> Model:
    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder. Give --model-dir a downloaded model, or --model a Hub id.")
    # Any trace of the package counts: a half download must never be served as something else.
    if has(*package.PACKAGE_FILES, "checkpoint/config.json") or (has("manifest.json") and not has("config.json")):
        return package.load_package(folder, overlay)
    if not has("config.json", *checkpoint.DECIDER_FILES):
        raise StartupError(
            f"{folder} holds no model: it has neither Fev's manifest.json nor a config.json. "
            "Download one (hf download murabcd/fev-4b --local-dir fev-4b), or use --model murabcd/fev-4b."
        )
    if overlay:
        raise StartupError(f"--adaptation-dir needs the Fev package, and {folder} has no manifest.json.")
    if not has(*checkpoint.DECIDER_FILES):
        return checkpoint.load_chat_model(folder, _own_name(folder))
    if (folder.parent / "fev_config.json").exists():
        logger.warning("This is Fev's base checkpoint without its adapter. For Fev, use --model-dir %s", folder.parent)
    return checkpoint.load_decider(folder, _own_name(folder))


def _own_name(folder: Path) -> str:
    name = folder.name
    if folder.parent.name == "snapshots":  # a Hub cache: models--ORG--NAME/snapshots/COMMIT
        name = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    return f"not-{name}" if name.lower() == package.FEV_NAME else name


def _download(hub_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=HUB_FILES))
    except Exception as error:  # the Hub client raises from several unrelated families
        cause = " ".join(str(error).split())
        raise StartupError(
            f"Can't download {hub_id}: {cause} Check the id, --revision and the network; for a folder, use --model-dir."
        ) from None
