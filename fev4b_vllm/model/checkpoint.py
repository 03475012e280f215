"""A pplx-decider checkpoint: Fev's base, or one that is served bare."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.api.schema import MAX_OPTIONS
from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import files
from fev4b_vllm.model.spec import Model, Readout

DECIDER_FILES = ("decision_config.json", "joint_config.json", "readout.safetensors")
COMMON_FILES = ("config.json", "tokenizer.json")
MANIFEST = "release-manifest.json"

_PROTOCOL = (3, "joint-question-inline-readout-v1")
_SUPPORTED = "Only protocol 3 is supported: use murabcd/fev-4b or a pplx-decider v1.2 checkpoint."
# Settings of Qwen3.5 that our backbone has built in, with their spellings. The first is also the default.
_BUILT_IN = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "rope_type": ("default",),
}


def decider_files(folder: Path) -> list[Path]:
    return [*(folder / name for name in COMMON_FILES + DECIDER_FILES), *files.weight_files(folder)]


def _check_protocol(folder: Path) -> None:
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


def describe_decider(folder: Path, name: str) -> Model:
    """From the small files alone, so without a fingerprint."""
    _check_protocol(folder)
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
        for key, value in (text | text["rope_parameters"]).items():
            if key in _BUILT_IN and value not in _BUILT_IN[key]:
                raise StartupError(f"{path}: {key} is {value!r}, not {_BUILT_IN[key][0]!r}. {_SUPPORTED}")
        return Model(
            name=name,
            version="pplx-decider protocol 3",
            release_date=files.date_of(path),
            weights_dir=folder,
            architecture=config["architectures"][0],
            temperature=temperature,
            readout=readout,
            shape=BackboneConfig.of(text),
        )


def check_readout(model: Model) -> None:
    path = model.weights_dir / "readout.safetensors"
    if model.shape and files.tensor_shapes(path) != {"weight": [MAX_OPTIONS, model.shape.hidden_size]}:
        raise files.damaged(path, "isn't this checkpoint's readout")


def load_decider(folder: Path, name: str) -> Model:
    _check_protocol(folder)
    files.weight_shapes(folder)
    needed, manifest = decider_files(folder), folder / MANIFEST
    digests = files.hash_listed_files(needed, manifest) if manifest.exists() else files.hash_files(needed)
    model = replace(describe_decider(folder, name), fingerprint=files.fingerprint(digests))
    check_readout(model)
    return model


def checked_temperature(path: Path, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise StartupError(f"{path}: temperature is {value!r}. Set it to a finite number above 0.")
    return float(value)


def _require(path: Path, config: Mapping[str, object], key: str, value: object) -> None:
    if config[key] != value:
        raise StartupError(f"{path}: {key} is {config[key]!r}, not {value!r}. {_SUPPORTED}")
