"""--overlay-dir, with the fake engine, whose logits depend on the weights that a slot holds when the prompt runs."""

import os
import shutil
import signal
import subprocess

import pytest

from fev4b_vllm import Fev4B, InvalidRequest, StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.serving import overlay_dir
from fev4b_vllm.settings import ModelSettings
from tests.support.app import App
from tests.support.overlays import WEIGHTS, publish
from tests.support.package import build_overlay, change_a_byte, edit_tensors, list_overlay_files
from tests.support.server import FAKE_CLI, noul_request, read_response, wait_for


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(overlay_dir, "POLL_SECONDS", 0.02)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "overlays").mkdir()
    return tmp_path / "overlays"


@pytest.fixture
def versions(overlays):
    return list(overlays.values())


def identities(server):
    return {card["name"]: card["identity"] for card in server.http.get("/v1/models").json()["models"]}


def summary(response):
    assert response.status_code == 200, response.text
    return response.headers["x-fev-identity"], response.json()["answers"]["q"]["noul"]


def ask(server, name):
    return summary(server.post(noul_request() | {"model": name}))


def publish_and_wait(server, version, subfolder):
    before = identities(server).get(subfolder.name)
    publish(version, subfolder)
    wait_for(lambda: identities(server).get(subfolder.name) not in (before, None))


def test_additions_replacements_and_removals_are_followed(start_app, folder, versions):
    publish(versions[0], folder / "triage")
    (folder / "notes.txt").touch()
    (folder / ".staging").mkdir()
    server = start_app("--overlay-dir", folder, "--overlay", f"fixed={versions[2]}")
    first, others = ask(server, "triage"), [ask(server, name) for name in ("fev-4b", "fixed")]
    assert list(identities(server)) == ["fev-4b", "fixed", "triage"] and identities(server)["triage"] == first[0]

    publish_and_wait(server, versions[1], folder / "legal")
    assert "legal" in server.http.get("/openapi.json").text
    publish_and_wait(server, versions[1], folder / "triage")
    second = ask(server, "triage")
    assert second[1] == ask(server, "legal")[1] != first[1] and second[0] != first[0]
    publish_and_wait(server, versions[0], folder / "triage")
    assert ask(server, "triage") == first

    shutil.rmtree(folder / "triage")
    wait_for(lambda: "triage" not in identities(server))
    assert server.post(noul_request() | {"model": "triage"}).json()["detail"][0]["type"] == "unknown_model"
    assert [ask(server, name) for name in ("fev-4b", "fixed")] == others


def test_an_overlay_has_the_identity_that_the_flag_would_give_it(start_app, folder, versions):
    publish(versions[0], folder / "triage")
    assert identities(start_app("--overlay-dir", folder)) == identities(
        start_app("--overlay", f"triage={folder / 'triage'}")
    )


def test_a_request_keeps_its_version_and_its_slot(start_app, engine, folder, versions):
    publish(versions[0], folder / "triage")
    server = start_app("--overlay-dir", folder, "--max-overlays", 1)
    first = ask(server, "triage")
    engine.hold()
    waiting = server.begin(noul_request() | {"model": "triage"})
    server.wait_accepted(1)
    publish_and_wait(server, versions[1], folder / "triage")
    second = identities(server)["triage"]

    publish(versions[2], folder / "triage")  # the only slot left for it is the waiting request's
    server._portal.call(server.decider.overlay_dir.poll, True)
    assert identities(server)["triage"] == second
    engine.release()
    assert summary(read_response(waiting)) == first
    wait_for(lambda: identities(server)["triage"] != second)


def truncate(subfolder):
    os.truncate(subfolder / WEIGHTS, 1000)


def with_tensors(change):
    def damage(subfolder):
        edit_tensors(subfolder / WEIGHTS, change)
        list_overlay_files(subfolder)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "doesn't have the SHA-256"),
        (lambda subfolder: os.truncate(subfolder / WEIGHTS, 3 * (subfolder / WEIGHTS).stat().st_size), "as large"),
        (lambda subfolder: change_a_byte(subfolder / WEIGHTS), "doesn't have the SHA-256"),
        (lambda subfolder: (truncate(subfolder), list_overlay_files(subfolder)), "is corrupt or incomplete"),
        (lambda subfolder: (subfolder / "adaptation.json").unlink(), "adaptation.json is missing"),
        (lambda subfolder: (subfolder / "adaptation.json").write_text("{"), "is corrupt or incomplete"),
        (lambda subfolder: (subfolder / "adaptation.json").write_text("[" * 100_000), "RecursionError"),
        (with_tensors(lambda tensors: dict(list(tensors.items())[1:])), "lacks layers"),
        (with_tensors(lambda tensors: {name: each.bfloat16() for name, each in tensors.items()}), "F16"),
        (with_tensors(lambda tensors: {name: each.sign() * 3e38 for name, each in tensors.items()}), "a huge number"),
    ],
)
def test_a_broken_version_leaves_the_one_before_it_serving(start_app, folder, versions, tmp_path, damage, message):
    publish(versions[0], folder / "triage")
    server = start_app("--overlay-dir", folder)
    first = ask(server, "triage")
    damage(broken := shutil.copytree(versions[1], tmp_path / "broken"))
    for name in ("triage", "new"):
        publish(broken, folder / name)
    wait_for(lambda: server.metric("fev_overlays_broken") == 2 and server.log.count(message) >= 2)
    assert ask(server, "triage") == first and "new" not in identities(server)
    assert "Its previous version keeps serving" in server.log and "It is not served" in server.log

    shutil.rmtree(folder / "new")
    publish_and_wait(server, versions[1], folder / "triage")
    wait_for(lambda: server.metric("fev_overlays_broken") == 0)


def test_a_fault_is_counted_once_and_does_not_stop_a_start(start_app, folder, versions):
    for name in ("auto", "fixed", "two words", "good"):
        publish(versions[0], folder / name)
    (folder / "empty").mkdir()
    server = start_app("--overlay-dir", folder, "--overlay", f"fixed={versions[1]}")
    publish_and_wait(server, versions[1], folder / "later")
    assert list(identities(server)) == ["fev-4b", "fixed", "good", "later"]
    assert server.metric("fev_overlay_failures_total") == server.metric("fev_overlays_broken") == 4
    assert server.log.count("already has this name") == 2 and "'two words' is no name" in server.log
    assert ask(server, "auto") == ask(server, "fev-4b")


def test_a_copy_that_lands_inside_the_old_version_is_pointed_out(start_app, folder, versions):
    publish(versions[0], folder / "triage")
    server = start_app("--overlay-dir", folder)
    subprocess.run(["cp", "-r", versions[1], folder / "triage"], check=True)
    wait_for(lambda: f"triage/{versions[1].name} isn't served" in server.log)


def test_one_too_many_is_served_when_there_is_room(start_app, folder, versions):
    for name, version in zip("abc", versions, strict=True):
        publish(version, folder / name)
    server = start_app("--overlay-dir", folder, "--max-overlays", 2)
    assert list(identities(server)) == ["fev-4b", "a", "b"] and "(--max-overlays)" in server.log
    publish_and_wait(server, versions[2], folder / "b")
    shutil.rmtree(folder / "a")
    wait_for(lambda: list(identities(server)) == ["fev-4b", "b", "c"])
    assert ask(server, "c")[1] == ask(server, "b")[1] and server.metric("fev_overlays_broken") == 0


def test_a_folder_that_is_away_for_a_while_removes_nothing(start_app, folder, versions, tmp_path):
    publish(versions[0], folder / "triage")
    server = start_app("--overlay-dir", folder)
    first = ask(server, "triage")
    folder.rename(tmp_path / "away")
    wait_for(lambda: server.metric("fev_overlays_broken") == 1)
    assert ask(server, "triage") == first
    (tmp_path / "away").rename(folder)
    wait_for(lambda: server.metric("fev_overlays_broken") == 0)
    assert server.log.count("Now serving") == 1


def test_symlinks_may_be_pointed_elsewhere(start_app, tmp_path, versions):
    for number, version in enumerate(versions[:2]):
        (tmp_path / f"release-{number}").mkdir()
        (tmp_path / f"release-{number}/triage").symlink_to(version)
    (tmp_path / "current").symlink_to("release-0")
    server = start_app("--overlay-dir", tmp_path / "current")
    first = ask(server, "triage")
    (tmp_path / "next").symlink_to("release-1")
    (tmp_path / "next").replace(tmp_path / "current")
    wait_for(lambda: ask(server, "triage")[1] != first[1])


def test_sighup_tries_a_refused_overlay_again_and_ends_nothing(start_fake, engine, folder, versions, tmp_path):
    key = "k" * 16
    (tmp_path / "keys").write_text(f"web {key}\n")
    publish(versions[0], folder / "triage")
    (engine.folder / "adapter_fault").write_text("it overflows")
    server = start_fake("--overlay-dir", folder, "--api-key-file", tmp_path / "keys", env={"FEV_API_KEY": key})
    assert "It failed its check: it overflows. It is not served" in server.log
    (engine.folder / "adapter_fault").unlink()
    engine.hold()
    waiting = server.begin(noul_request())
    server.wait_accepted(1)
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "triage" in identities(server) and "keys again. Its keys: 1" in server.log)
    engine.release()
    assert read_response(waiting).status_code == 200


def test_from_python(fake_engine, package, folder, versions):
    def answers():
        try:
            return fev.decide(noul_request() | {"model": "triage"})
        except InvalidRequest:
            return None

    with Fev4B(package, overlay_dir=folder, max_overlays=2) as fev:
        assert not answers()
        publish(versions[0], folder / "triage")
        assert wait_for(answers)["model"] == "triage"


def test_an_overlay_must_fit_the_package_that_was_loaded(package_copy, folder, tmp_path):
    """Not a later release that has since been downloaded over it."""
    with App("--model-dir", package_copy, "--overlay-dir", folder) as server:
        manifest = package_copy / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"bytes": ', '"bytes": 1'))
        publish(build_overlay(package_copy, tmp_path / "for-the-later-one"), folder / "triage")
        wait_for(lambda: "belongs to another base model" in server.log)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overlay_dir": "nowhere"}, "--overlay-dir: nowhere is not a folder"),
        ({"max_overlays": 2}, "--max-overlays goes with --overlay-dir"),
        ({"overlay_dir": ".", "max_overlays": 32, "overlay": {"a": "."}}, "together may have up to 32"),
    ],
)
def test_bad_settings(package, settings, message):
    with pytest.raises(StartupError, match=message):
        load_model(ModelSettings.of(model_dir=package, **settings))


def test_only_fev_takes_overlays(package, folder):
    with pytest.raises(StartupError, match="--overlay-dir needs the Fev package"):
        load_model(ModelSettings.of(model_dir=package / "checkpoint", overlay_dir=folder))


def test_the_tools_lack_the_flag(folder):
    result = subprocess.run([*FAKE_CLI, "batch", "a.csv", "--overlay-dir", folder], capture_output=True, text=True)
    assert result.returncode == 2 and "unrecognized arguments: --overlay-dir" in result.stderr
