import json
import re
import shutil

import pytest
import torch

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.serving.registry import ModelRegistry
from fev4b_vllm.settings import ModelSettings
from tests.support import package as builder
from tests.support.backbone import backbone_config
from tests.support.package import build_overlay, change_a_byte, edit_json, edit_tensors, write_manifest

ADAPTER = "adapter/adapter_model.safetensors"
SHARD = "checkpoint/model-00002-of-00002.safetensors"
NEEDED = [
    "fev_config.json",
    "adapter/adapter_config.json",
    ADAPTER,
    SHARD,
    *(f"checkpoint/{name}.json" for name in ("config", "decision_config", "joint_config", "tokenizer")),
    "checkpoint/model.safetensors.index.json",
    "checkpoint/readout.safetensors",
]
ROPE = builder.text_config(builder.SMALL, 4)["rope_parameters"]
TENSOR = "layers.3.self_attn.v_proj.lora_B.weight"


def load(folder, **settings):
    return load_model(ModelSettings.of(model_dir=folder, **settings))


def refusal(folder, **settings):
    with pytest.raises(StartupError) as error:
        load(folder, **settings)
    return str(error.value)


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_the_builder_makes_the_real_tensors(shared):
    real = json.loads((shared / "fev-4b/tensor_shapes.json").read_text())
    config = builder.text_config(builder.FULL_WIDTH, 32)
    ours = {f"language_model.{name}": shape for name, shape in builder.tensor_shapes(config).items()}
    assert ours == {name: shape for name, shape in real.items() if name.startswith("language_model.")}
    assert config.items() <= json.loads((shared / "fev-4b/checkpoint/config.json").read_text())["text_config"].items()


def test_the_real_config_files_are_accepted(shared, package_copy):
    for name in ("adapter/adapter_config.json", "checkpoint/decision_config.json", "checkpoint/joint_config.json"):
        shutil.copyfile(shared / "fev-4b" / name, package_copy / name)
    write_manifest(package_copy)
    model = load(package_copy)
    assert (model.adapters[0].temperature, model.overlay_base.config.scale, model.codes[-1]) == (
        1.5539092221462472,
        2.0,
        "JT",
    )


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "0.2.1"])
def test_released_versions(package_copy, version):
    write_manifest(package_copy, version)
    model = load(package_copy)
    assert (model.name, model.version) == ("fev-4b", f"Fev-4B {version}")


def test_a_later_release_with_the_same_layout_loads(package, package_copy):
    write_manifest(package_copy, "0.3.0")
    later = load(package_copy)
    assert later.version == "Fev-4B 0.3.0" and later.release_date != load(package).release_date
    assert later.adapters[0].fingerprint == load(package).adapters[0].fingerprint


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("manifest.json", {"model": "Fev-9B"}, ": model is 'Fev-9B'"),
        ("manifest.json", {"files": {"a": {"bytes": 1}}}, ": files.a.sha256 is missing"),
        ("fev_config.json", {"runtime": {}}, ": runtime.nativeTemperature is missing"),
        ("checkpoint/decision_config.json", {"pooling": "mean"}, ": pooling is 'mean'"),
        ("checkpoint/decision_config.json", {"attention_mode": "causal"}, ": attention_mode is 'causal'"),
        ("checkpoint/decision_config.json", {"codes": ["A"]}, ": codes is ['A']"),
        ("checkpoint/joint_config.json", {"readout_offset": 1}, ": readout_offset is 1"),
        ("checkpoint/config.json", {"model_type": "qwen3_5_moe"}, ": model_type is 'qwen3_5_moe'"),
        ("checkpoint/config.json", {"text_config": {}}, ": text_config.layer_types is missing"),
    ],
)
def test_a_later_release_with_another_layout_is_refused_by_file_and_key(package_copy, name, change, named):
    edit_json(package_copy / name, **change)
    if name != "manifest.json":
        write_manifest(package_copy, "0.3.0")
    message = refusal(package_copy)
    assert f"{package_copy / name}{named}" in message and "hf download" not in message


def test_two_temperatures_are_refused(package_copy):
    edit_json(package_copy / "fev_config.json", runtime={"nativeTemperature": 2})
    write_manifest(package_copy)
    assert "has another temperature than the checkpoint" in refusal(package_copy)


def test_files_that_cannot_affect_an_answer_may_differ(package, package_copy, monkeypatch):
    (package_copy / "README.md").write_text("The clone's own.")
    monkeypatch.chdir(package_copy)
    assert load(".").adapters[0].fingerprint == load(package).adapters[0].fingerprint != ""


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), change_a_byte, cut_in_half])
@pytest.mark.parametrize("name", [*NEEDED, "manifest.json"])
def test_a_damaged_file_is_named_with_the_remedy(package_copy, name, damage):
    damage(package_copy / name)
    message = refusal(package_copy)
    assert str(package_copy / name) in message and "hf download" in message


@pytest.mark.parametrize("name", [name for name in NEEDED if name.endswith("config.json")])
def test_an_emptied_config_is_damage_and_not_another_layout(package_copy, name):
    (package_copy / name).write_text("{}")
    assert "hf download --force-download" in refusal(package_copy)


def test_a_file_that_the_manifest_leaves_out(package_copy):
    listed = json.loads((package_copy / "manifest.json").read_text())["files"]
    edit_json(package_copy / "manifest.json", files={name: listed[name] for name in listed if name != ADAPTER})
    assert "doesn't list" in refusal(package_copy)


def test_folders_without_a_model(tmp_path):
    assert "holds no model" in refusal(tmp_path)
    assert "is not a folder" in refusal(tmp_path / "typo")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors | {"layers.9.mlp.up_proj.lora_A.weight": torch.zeros(8, 256)}, "layers.9.mlp"),
        (lambda tensors: {name: tensors[name] for name in tensors if name != TENSOR}, f"lacks {TENSOR}"),
        (lambda tensors: tensors | {TENSOR: tensors[TENSOR][:8].clone()}, TENSOR),
        (lambda tensors: tensors | {TENSOR: tensors[TENSOR].half()}, "float16"),
        (lambda tensors: tensors | {TENSOR: tensors[TENSOR] / 0}, "NaN or infinity"),
        (lambda tensors: tensors | {f"base_model.model.{TENSOR}": tensors[TENSOR] * 2}, "two names"),
    ],
)
def test_an_adapter_that_does_not_fit(package_copy, change, named):
    edit_tensors(package_copy / ADAPTER, change)
    write_manifest(package_copy)
    message = refusal(package_copy)
    assert named in message and ADAPTER in message


@pytest.mark.parametrize(
    "change",
    [
        *({name: True} for name in ("use_dora", "use_rslora", "lora_bias")),
        *({name: {"q_proj": 4}} for name in ("rank_pattern", "alpha_pattern")),
        {"alora_invocation_tokens": [1]},
        {"target_modules": ["in_proj_z"]},
    ],
)
def test_lora_variants_are_refused(package_copy, change):
    edit_json(package_copy / "adapter/adapter_config.json", **change)
    write_manifest(package_copy)
    assert f"adapter_config.json: {min(change)}" in refusal(package_copy)


def test_lora_options_that_are_null_or_empty_are_off(package_copy):
    off = dict.fromkeys(["use_dora", "use_rslora", "lora_bias", "rank_pattern"]) | {"alora_invocation_tokens": []}
    edit_json(package_copy / "adapter/adapter_config.json", **off)
    write_manifest(package_copy)
    assert load(package_copy).overlay_base.config.scale == 2


def test_peft_prefixes_are_accepted(package_copy):
    def wrap(tensors):
        return {f"base_model.model.language_model.{name[:-7]}.default.weight": tensors[name] for name in tensors}

    edit_tensors(package_copy / ADAPTER, wrap)
    write_manifest(package_copy)
    assert load(package_copy).overlay_base.config.scale == 2


def test_an_overlay_replaces_adapter_temperature_and_name(package, tmp_path):
    (tuned,) = load(package, adaptation_dir=build_overlay(package, tmp_path / "support", temperature=2)).adapters
    assert (tuned.name, repr(tuned.temperature)) == ("fev-4b-support", "2.0")  # the fingerprint holds this spelling
    assert tuned.path == tmp_path / "support/adapter_model.safetensors"
    assert tuned.fingerprint != load(package).adapters[0].fingerprint


@pytest.fixture(params=["adaptation_dir", "overlay"])
def as_overlay(request, overlays):
    """The settings that load a folder: in the released adapter's place, or after sound overlays."""
    if request.param == "overlay":
        return lambda folder: {"overlay": overlays | {"last": folder}}
    return lambda folder: {"adaptation_dir": folder}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format": "fev-adaptation-v2"}, "fev-adaptation-v2"),
        ({"baseIdentity": "0" * 64}, "another base model"),
        *(({"temperature": value}, "temperature") for value in (0, -1, True, "1", float("inf"), float("nan"))),
    ],
)
def test_a_wrong_overlay(package, tmp_path, change, named, as_overlay):
    overlay = build_overlay(package, tmp_path / "overlay")
    edit_json(overlay / "adaptation.json", **change)
    assert named in refusal(package, **as_overlay(overlay))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda text: text.replace("temperature", "temp"), "adaptation.json: temperature is missing"),
        (lambda text: text.replace("}", ",}"), "adaptation.json is corrupt or incomplete (JSONDecodeError"),
        (lambda text: "[]", "adaptation.json: its content is []"),
    ],
)
def test_a_users_own_record_gets_no_advice_to_fetch_it(package, tmp_path, as_overlay, edit, named):
    record = build_overlay(package, tmp_path / "overlay") / "adaptation.json"
    record.write_text(edit(record.read_text()))
    message = refusal(package, **as_overlay(record.parent))
    assert named in message and "download" not in message


def test_an_overlay_with_changed_files(package, tmp_path, as_overlay):
    overlay = build_overlay(package, tmp_path / "overlay")
    edit_json(overlay / "adapter_config.json", lora_alpha=32)
    assert "SHA-256" in refusal(package, **as_overlay(overlay))
    edit_json(overlay / "adaptation.json", files={path.name: builder.sha256(path) for path in overlay.iterdir()})
    assert "differs from the released" in refusal(package, **as_overlay(overlay))
    assert "needs the Fev package" in refusal(package / "checkpoint", **as_overlay(overlay))


def test_an_overlay_with_a_bad_tensor(package, tmp_path, as_overlay):
    overlay = build_overlay(package, tmp_path / "overlay")
    edit_tensors(overlay / "adapter_model.safetensors", lambda tensors: tensors | {TENSOR: tensors[TENSOR] * torch.nan})
    edit_json(overlay / "adaptation.json", files={path.name: builder.sha256(path) for path in overlay.iterdir()})
    assert f"{overlay}/adapter_model.safetensors holds NaN" in refusal(package, **as_overlay(overlay))


def test_a_mistyped_overlay_is_named_before_the_model_is_read(tmp_path, as_overlay):
    assert f"{tmp_path}/typo/adaptation.json is missing" in refusal(tmp_path, **as_overlay(tmp_path / "typo"))


def test_only_fev_is_called_fev(package, tmp_path):
    bare = load(shutil.copytree(package / "checkpoint", tmp_path / "decider"))
    assert (bare.name, bare.adapters) == ("decider", ())
    assert load((tmp_path / "decider").rename(tmp_path / "fev-4b")).name == "not-fev-4b"
    settings = ModelSettings(model_dir=package, served_model_name="triage")
    registry = ModelRegistry(load_model(settings), settings, removes_bias=False)
    assert registry.default.name == "triage" and "fev-4b" not in registry.names


def test_other_protocols_are_refused_by_name(package_copy):
    checkpoint = package_copy / "checkpoint"
    edit_json(checkpoint / "joint_config.json", version=5, template="joint-other-v1")
    assert "protocol 5 (joint-other-v1)" in refusal(checkpoint)
    (checkpoint / "joint_config.json").unlink()
    assert "single-question protocol" in refusal(checkpoint)


def test_damage_is_found_without_a_manifest(package_copy):
    edit_tensors(package_copy / SHARD, lambda tensors: dict(list(tensors.items())[1:]))
    assert "lacks the tensor" in refusal(package_copy / "checkpoint")
    cut_in_half(package_copy / SHARD)
    assert f"{SHARD} is corrupt or incomplete" in refusal(package_copy / "checkpoint")


@pytest.mark.parametrize("name", [name for name in NEEDED if name.startswith("checkpoint/")])
def test_a_bare_checkpoint_is_held_to_its_release_manifest(package_copy, name):
    checkpoint = package_copy / "checkpoint"
    (checkpoint / "README.md").touch()
    builder.write_release_manifest(checkpoint)
    (checkpoint / "README.md").write_text("The published manifest's hash of this file is stale too.")
    assert load(checkpoint).name == "checkpoint"
    change_a_byte(package_copy / name)
    assert f"{name} is corrupt" in refusal(checkpoint)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"rope_type": "yarn"},
        {"output_gate_type": "sigmoid"},
        {"rope_parameters": ROPE | {"rope_type": "yarn"}},
    ],
)
def test_a_variant_that_the_backbone_does_not_compute(package_copy, change):
    edit_json(package_copy / "checkpoint/config.json", text_config=builder.text_config(builder.SMALL | change, 4))
    assert re.search("(hidden_act|output_gate_type|rope_type) is '", refusal(package_copy / "checkpoint"))


def test_the_real_config_gives_the_shape_that_the_tests_use(shared):
    real = json.loads((shared / "fev-4b/checkpoint/config.json").read_text())["text_config"]
    assert backbone_config(real) == backbone_config(builder.text_config(builder.FULL_WIDTH, 32))


def test_the_27bs_spelling_of_the_gate_is_accepted(package_copy):
    text_config = builder.text_config(builder.SMALL | {"output_gate_type": "swish"}, 4)
    edit_json(package_copy / "checkpoint/config.json", text_config=text_config)
    assert load(package_copy / "checkpoint").config.output_gate_type == "swish"
