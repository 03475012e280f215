"""From `--model-dir` or `--model` to a verified model."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.errors import Setting, StartupError
from fev4b_vllm.logs import logs_json, shows_progress_bars
from fev4b_vllm.model import chat, checkpoint, files, package
from fev4b_vllm.model.spec import ChatModel, Model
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


def load_model(settings: ModelSettings, vet: Callable[[ChatModel], object] = lambda model: None) -> Model:
    """`vet` may refuse a chat model from the Hub by its tokenizer and template, before its weights are downloaded."""
    overlays = package.requested_overlays(settings)
    if settings.model:
        logger.info("Downloading %s, unless it is cached", settings.model)
        described = _describe(download(settings.model, settings.revision, leave_out="*.safetensors"), settings)
        if isinstance(described, ChatModel):
            vet(described)
    folder = (settings.model_dir or download(str(settings.model), settings.revision)).expanduser().resolve()
    model = _describe(folder, settings)
    if isinstance(model, ChatModel):
        model = chat.verify_chat_model(model)
    elif package.is_package(folder):
        model = package.verify_package(model, overlays, settings)
    else:
        model = checkpoint.verify_decider(model)
    return replace(model, hub_ids=(*model.hub_ids, *filter(None, [settings.model, _cached_hub_id(folder)])))


def holds_a_model(folder: Path) -> bool:
    return package.is_package(folder) or files.has_any(folder, "config.json", *checkpoint.DECIDER_FILES)


def _describe(folder: Path, settings: ModelSettings) -> Model:
    """From the small files alone, so that a model that can't be served is refused before its weights are read."""
    if not folder.is_dir():
        advice = "Give ", Setting("model_dir"), " a downloaded model, or ", Setting("model"), " a Hub id."
        raise StartupError(f"{folder} is not a folder. ", advice)
    if not holds_a_model(folder):
        fetch = "Download one (hf download murabcd/fev-4b --local-dir fev-4b), or use "
        lack = f"{folder} holds no model: it has neither Fev's manifest.json nor a config.json. "
        raise StartupError(lack, fetch, Setting("model", package.FEV_HUB_ID), ".")
    model: Model
    if package.is_package(folder):
        model = package.describe_package(folder)
    elif given := [name for name in ("adaptation_dir", "overlay", "overlay_dir") if getattr(settings, name)]:
        raise StartupError(Setting(given[0]), f" needs the Fev package, and {folder} has no manifest.json.")
    elif files.has_any(folder, *checkpoint.DECIDER_FILES):
        model = checkpoint.describe_decider(folder, _own_name(folder))
    else:
        model = chat.describe_chat_model(folder, _own_name(folder))
    model.prompt_format.question_mode(settings)  # raises if the format has no such mode
    return model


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
        logging.getLogger("huggingface_hub").handlers.clear()  # its own writes plain text
    try:
        with nullcontext() if shows_progress_bars() else disable_progress_bars():
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=wanted, ignore_patterns=leave_out))
    except Exception as error:  # the Hub client raises from several unrelated families
        cause = f"Can't download {hub_id}: {' '.join(str(error).split())} "
        advice = "Check the id, ", Setting("revision"), " and the network; for a folder, use ", Setting("model_dir")
        raise StartupError(cause, advice, ".") from None
