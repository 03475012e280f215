"""A single folder of weights: a pplx-decider checkpoint or a chat model."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import files
from fev4b_vllm.model.description import Model, Readout
from fev4b_vllm.schema import MAX_OPTIONS

DECIDER_FILES = ("decision_config.json", "joint_config.json", "readout.safetensors")
COMMON_FILES = ("config.json", "tokenizer.json")
CHAT_FILES = ("tokenizer_config.json", "chat_template.jinja")

_PROTOCOL = (3, "joint-question-inline-readout-v1")
_SUPPORTED = "Only protocol 3 is supported: use murabcd/fev-4b or a pplx-decider v1.2 checkpoint."


def decider_files(folder: Path) -> list[Path]:
    return [*(folder / name for name in COMMON_FILES + DECIDER_FILES), *files.weight_files(folder)]


def check_protocol(folder: Path) -> None:
    path = folder / "joint_config.json"
    if not path.exists():
        raise StartupError(
            f"{path} is missing. Either the download is incomplete, or this checkpoint uses the "
            f"single-question protocol of pplx-decider v1 and v1.1. {_SUPPORTED}"
        )
    with files.json_file(path) as joint:
        if (joint["version"], joint["template"]) != _PROTOCOL:
            raise StartupError(f"{path} names protocol {joint['version']} ({joint['template']}). {_SUPPORTED}")
        _require(path, joint, "readout_offset", 0)


def describe_decider(folder: Path, name: str, digests: Mapping[Path, str]) -> Model:
    with files.json_file(folder / "joint_config.json") as joint:
        marker = joint["marker"]
    with files.json_file(path := folder / "decision_config.json") as decision:
        _require(path, decision, "format_version", 2)
        _require(path, decision, "attention_mode", "noncausal_full_attention")
        temperature = checked_temperature(path, decision["temperature"])
        readout = Readout(folder / "readout.safetensors", marker, tuple(decision["codes"]))
        if len(readout.codes) != MAX_OPTIONS:
            raise files.damaged(path, f"lists {len(readout.codes)} codes, not {MAX_OPTIONS}")
    with files.json_file(path := folder / "config.json") as config:
        _require(path, config, "model_type", "qwen3_5")
        text = config["text_config"]
        if files.tensor_shapes(readout.path) != {"weight": [MAX_OPTIONS, text["hidden_size"]]}:
            raise files.damaged(readout.path, "isn't this checkpoint's readout")
        return Model(
            name=name,
            version="pplx-decider protocol 3",
            release_date=_file_date(path),
            weights_dir=folder,
            architecture=config["architectures"][0],
            max_positions=text["max_position_embeddings"],
            fingerprint=files.fingerprint(digests),
            temperature=temperature,
            readout=readout,
        )


def load_decider(folder: Path, name: str) -> Model:
    check_protocol(folder)
    files.weight_shapes(folder)
    return describe_decider(folder, name, files.hash_files(decider_files(folder)))


def load_chat_model(folder: Path, name: str) -> Model:
    if (stray := folder / "adapter_config.json").exists():
        raise StartupError(f"{stray}: a chat model's adapter would be left out. Merge it into the weights first.")
    with files.json_file(folder / "config.json") as config:
        architecture = config["architectures"][0]
        if not architecture.endswith("ForCausalLM"):
            raise StartupError(
                f"{folder / 'config.json'} describes a {architecture}. "
                "Use Fev, a pplx-decider checkpoint or a text-only chat model (...ForCausalLM)."
            )
        max_positions = config["max_position_embeddings"]
    template = _chat_template(folder)
    files.weight_shapes(folder)
    digests = files.hash_files(
        [*(folder / name for name in (*COMMON_FILES, "tokenizer_config.json")), *files.weight_files(folder)]
    )
    return Model(
        name=name,
        version=f"chat model, {architecture}",
        release_date=_file_date(folder / "config.json"),
        weights_dir=folder,
        architecture=architecture,
        max_positions=max_positions,
        fingerprint=files.fingerprint(digests, template),
        chat_template=template,
    )


def checked_temperature(path: Path, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise StartupError(f"{path}: temperature is {value!r}. Set it to a finite number above 0.")
    return float(value)


def _chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        with files.reading(path):
            return path.read_text(encoding="utf-8")
    with files.json_file(path := folder / "tokenizer_config.json") as config:
        template = config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
    if not isinstance(template, str):
        raise StartupError(
            f"{path} has no chat template, and chat_template.jinja is missing. Use an instruction-tuned model."
        )
    return template


def _require(path: Path, config: Mapping[str, object], key: str, value: object) -> None:
    if config[key] != value:
        raise StartupError(f"{path}: {key} is {config[key]!r}, not {value!r}. {_SUPPORTED}")


def _file_date(path: Path) -> str:
    # The API requires a release date, and no model file states one.
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).date().isoformat()
