"""From `--model-dir` or `--model` to a verified model."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fev4b_vllm.errors import StartupError
from fev4b_vllm.logs import logs_json
from fev4b_vllm.model import chat, checkpoint, files, overlay, package
from fev4b_vllm.model.spec import Model
from fev4b_vllm.settings import ModelSettings

logger = logging.getLogger(__name__)

_CHECKPOINT_FILES = (*checkpoint.COMMON_FILES, *checkpoint.DECIDER_FILES, files.INDEX, "model*.safetensors")
HUB_FILES = [
    "manifest.json",
    *package.PACKAGE_FILES,
    *(f"checkpoint/{name}" for name in _CHECKPOINT_FILES),
    *_CHECKPOINT_FILES,
    checkpoint.MANIFEST,
    *chat.CHAT_FILES,
    "adapter_config.json",
]

Vet = Callable[[Model], object]
Layout = Literal["package", "checkpoint", "chat"]


def load_model(settings: ModelSettings, vet: Vet = lambda model: None) -> Model:
    """`vet` may refuse a chat model from the Hub by its tokenizer and template, before its weights are downloaded."""
    adaptation = _absolute(settings.adaptation_dir) if settings.adaptation_dir else None
    overlays = {name: _absolute(folder) for name, folder in settings.overlay}
    for each in filter(None, [adaptation, *overlays.values()]):
        overlay.require_files(each)  # a mistyped folder shows before gigabytes are downloaded or hashed
    package_flag = "--overlay" if overlays else None
    if adaptation:
        package_flag = "--adaptation-dir"
    if settings.model:
        logger.info("Downloading %s, unless it is cached", settings.model)
        small_files = download(settings.model, settings.revision, leave_out="*.safetensors")
        _refuse_unsupported(small_files, _layout(small_files, package_flag), vet)
    folder = _absolute(settings.model_dir or download(str(settings.model), settings.revision))
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder. Give --model-dir a downloaded model, or --model a Hub id.")
    model = _load(folder, _layout(folder, package_flag), adaptation, overlays)
    if settings.served_model_name:
        model = replace(model, name=settings.served_model_name, aliases=())
    hub_ids = filter(None, [model.hub_id, settings.model, _cached_hub_id(folder)])
    return replace(model, aliases=(*model.aliases, *hub_ids))


def holds_a_model(folder: Path) -> bool:
    try:
        _layout(folder, None)
    except StartupError:
        return False
    return True


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def _layout(folder: Path, package_flag: str | None) -> Layout:
    """`package_flag` is one that was given, and that only the package takes."""

    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    # Any trace of the package counts: a half download must never be served as something else.
    if has(*package.PACKAGE_FILES, "checkpoint/config.json") or (has("manifest.json") and not has("config.json")):
        return "package"
    if not has("config.json", *checkpoint.DECIDER_FILES):
        raise StartupError(
            f"{folder} holds no model: it has neither Fev's manifest.json nor a config.json. "
            "Download one (hf download murabcd/fev-4b --local-dir fev-4b), or use --model=murabcd/fev-4b."
        )
    if package_flag:
        raise StartupError(f"{package_flag} needs the Fev package, and {folder} has no manifest.json.")
    return "checkpoint" if has(*checkpoint.DECIDER_FILES) else "chat"


def _refuse_unsupported(folder: Path, layout: Layout, vet: Vet) -> None:
    match layout:
        case "package":
            package.read_manifest(folder)
        case "checkpoint":
            checkpoint.describe_decider(folder, _own_name(folder))
        case "chat":
            vet(chat.describe_chat_model(folder, _own_name(folder)))


def _load(folder: Path, layout: Layout, adaptation: Path | None, overlays: Mapping[str, Path]) -> Model:
    match layout:
        case "package":
            return package.load_package(folder, adaptation, overlays)
        case "checkpoint":
            if (folder.parent / "fev_config.json").exists():
                logger.warning("This is Fev's base, without its adapter. For Fev, load %s", folder.parent)
            return checkpoint.load_decider(folder, _own_name(folder))
        case "chat":
            return chat.load_chat_model(folder, _own_name(folder))


def _own_name(folder: Path) -> str:
    name = _cached_hub_id(folder) or folder.name
    return f"not-{name}" if name.lower() == package.FEV_NAME else name


def _cached_hub_id(folder: Path) -> str | None:
    if folder.parent.name != "snapshots":  # a Hub cache: models--ORG--NAME/snapshots/COMMIT
        return None
    return folder.parent.parent.name.removeprefix("models--").replace("--", "/")


def download(hub_id: str, revision: str | None, wanted: list[str] = HUB_FILES, leave_out: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if logs_json():
        disable_progress_bars()
        logging.getLogger("huggingface_hub").handlers.clear()  # its own writes plain text
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=wanted, ignore_patterns=leave_out))
    except Exception as error:  # the Hub client raises from several unrelated families
        cause = " ".join(str(error).split())
        raise StartupError(
            f"Can't download {hub_id}: {cause} Check the id, --revision and the network; for a folder, use --model-dir."
        ) from None
