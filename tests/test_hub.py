"""`--model HUB_ID`, and the caches that huggingface_hub writes under a user's defaults."""

import pytest

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.serving.registry import ModelRegistry
from fev4b_vllm.settings import ModelSettings
from tests.support.hub import Hub
from tests.support.package import change_a_byte, edit_json, write_manifest, write_release_manifest

SHARD = "model-00002-of-00002.safetensors"


def load(folder):
    return load_model(ModelSettings.of(model_dir=folder))


def test_fev_by_its_id_and_from_its_snapshot(package_copy, tmp_path):
    unneeded = {"README.md", "serve.py", "fev/model.py", "checkpoint/source/src/model.py", "evaluation/report.json"}
    for name in unneeded:
        (package_copy / name).parent.mkdir(parents=True, exist_ok=True)
        (package_copy / name).touch()
    write_manifest(package_copy)
    fingerprint = load(package_copy).variants[0].fingerprint
    with Hub(package_copy, "murabcd/fev-4b", tmp_path, revision="v0.2.1") as hub:
        assert hub.load() == f"fev-4b {fingerprint}"
    assert hub.tree.keys() - hub.fetched == unneeded
    shard = hub.snapshot / "checkpoint" / SHARD
    assert shard.resolve().name == hub.tree[f"checkpoint/{SHARD}"]["xetHash"], "not linked twice, as users' files are"
    assert load(hub.snapshot).variants[0].fingerprint == fingerprint


def test_a_cache_shows_damage_without_a_manifest(package, tmp_path):
    with Hub(package / "checkpoint", "org/flash", tmp_path) as hub:
        assert hub.load().startswith("org/flash ")
    settings = ModelSettings(model_dir=hub.snapshot, served_model_name="mine")
    renamed = ModelRegistry(load_model(settings), settings, removes_bias=False).default
    assert (renamed.name, renamed.aliases) == ("mine", ("org/flash", "auto", "jev-latest"))
    linked = tmp_path / "linked"
    linked.mkdir()
    for path in hub.snapshot.iterdir():
        (linked / path.name).symlink_to(path)
    assert load(linked).variants[0].fingerprint == load(hub.snapshot).variants[0].fingerprint
    change_a_byte(hub.snapshot / SHARD)
    for folder in (hub.snapshot, linked):
        with pytest.raises(StartupError, match=f"{SHARD} is corrupt"):
            load(folder)


def test_another_stores_names_are_not_taken_for_a_sha256(package, package_copy, tmp_path):
    shard = package_copy / "checkpoint" / SHARD
    shard.symlink_to(shard.rename(tmp_path / ("ab" * 32)))
    assert load(package_copy).variants[0].fingerprint == load(package).variants[0].fingerprint


@pytest.mark.parametrize(
    ("part", "name", "change", "message"),
    [
        (".", "manifest.json", {"model": "Fev-9B"}, "model is 'Fev-9B'"),
        ("checkpoint", "joint_config.json", {"version": 5}, "names protocol 5"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights(package_copy, tmp_path, part, name, change, message):
    edit_json(package_copy / part / name, **change)
    with Hub(package_copy / part, "org/newer", tmp_path) as hub:
        assert message in hub.load()
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_progress_bars_stay_out_of_a_log(package, tmp_path, capfd):
    with Hub(package, "murabcd/fev-4b", tmp_path) as hub:
        assert hub.load().startswith("fev-4b ")
    assert "%|" not in capfd.readouterr().err


def test_a_checkpoints_release_manifest_is_fetched(package_copy, tmp_path):
    write_release_manifest(package_copy / "checkpoint")
    change_a_byte(package_copy / "checkpoint" / SHARD)
    with Hub(package_copy / "checkpoint", "org/flash", tmp_path) as hub:
        assert "isn't the one in release-manifest.json" in hub.load()
