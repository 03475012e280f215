"""A pplx-decider checkpoint: Fev's base, or one that is served bare."""

import logging
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.model import files
from fev4b_vllm.model.schemas import CheckpointConfig, DecisionConfig, JointConfig
from fev4b_vllm.model.spec import DecisionModel
from fev4b_vllm.prompt_formats import DECISION_FORMATS, DecisionFormat

logger = logging.getLogger(__name__)

DECIDER_FILES = ("decision_config.json", "joint_config.json", "readout.safetensors")
COMMON_FILES = ("config.json", "tokenizer.json")
MANIFEST = "release-manifest.json"


def decider_files(folder: Path) -> list[Path]:
    return [*(folder / name for name in COMMON_FILES + DECIDER_FILES), *files.weight_files(folder)]


def describe_decider(folder: Path, name: str) -> DecisionModel:
    """From the small files alone, so without a fingerprint."""
    prompt_format = _prompt_format(folder / "joint_config.json")
    decision = files.read_json(folder / "decision_config.json", DecisionConfig)
    return DecisionModel(
        name=name,
        version=f"pplx-decider protocol {prompt_format.protocol}",
        config=files.read_json(folder / "config.json", CheckpointConfig).text_config,
        release_date=files.date_of(folder / "config.json"),
        weights_dir=folder,
        prompt_format=prompt_format,
        temperature=decision.temperature,
        readout=folder / "readout.safetensors",
        codes=decision.codes,
    )


def verify_decider(model: DecisionModel) -> DecisionModel:
    folder = model.weights_dir
    if (folder.parent / "fev_config.json").exists():
        logger.warning("This is Fev's base, without its adapter. For Fev, load %s", folder.parent)
    files.weight_shapes(folder)
    needed, manifest = decider_files(folder), folder / MANIFEST
    digests = files.hash_files(needed, manifest if manifest.exists() else None)
    check_readout(model)
    return replace(model, fingerprint=files.fingerprint(digests))


def check_readout(model: DecisionModel) -> None:
    if files.tensor_shapes(model.readout) != {"weight": [len(model.codes), model.config.hidden_size]}:
        raise files.damaged(model.readout, "isn't this checkpoint's readout")


def _prompt_format(path: Path) -> DecisionFormat:
    if not path.exists():
        causes = "Either the download is incomplete (run hf download again), or this is pplx-decider v1 or v1.1"
        raise files.damaged(path, f"is missing. {causes}, with its single-question protocol", JointConfig.remedy)
    joint = files.read_json(path, JointConfig)
    named = (joint.version, joint.template, joint.marker, joint.separator)
    for each in DECISION_FORMATS:
        if named == (each.protocol, each.name, each.marker, each.separator):
            return each
    unknown = "names protocol {} ({}) with the marker {} and the separator {}, which isn't supported".format(*named)
    raise files.damaged(path, unknown, joint.remedy)
