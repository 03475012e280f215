"""--api-key-file."""

import errno
import logging
import re
import string
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm.errors import StartupError
from fev4b_vllm.http.keys import Keys
from tests.support.overlays import overlay_flags
from tests.support.server import ROOT, noul_request, wait_for

A, B, C = (f"CANARY-{letter * 12}" for letter in "abc")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys").write_text(f"web {A}\nbatch {B}\n")
    return tmp_path / "keys"


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fev4b_vllm"), "propagate", True)
    return caplog


def name_of(keys, secret):
    key = keys.find(secret)
    return key and key.name


def settle(keys, path):
    """Whom A, B and C name, once the file has rested."""
    keys.poll(path, keys.poll(path, None))
    return [name_of(keys, key) for key in (A, B, C)]


def test_keys_rotate_in_a_running_server_and_count_by_name(start_fake, path):
    server = start_fake("--api-key-file", path, env={"FEV_API_KEY": "CANARY"})

    def statuses():
        return [
            server.post(noul_request(), headers={"authorization": f"Bearer {key}"}).status_code for key in (A, C, "x")
        ]

    assert statuses() == [200, 401, 401]
    tokens = server.decide(noul_request())["usage"]["input_tokens"]
    for name in ("web", "default"):
        assert server.metric(f'fev_key_requests_total{{key_name="{name}",route="/v1/systemone",status="200"}}') == 1
        assert server.metric(f'fev_key_input_tokens_total{{key_name="{name}"}}') == tokens
        wait_for(lambda name=name: f" key_name={name}\n" in server.log)

    path.write_text(f"web {C}\n")
    wait_for(lambda: statuses() == [401, 200, 401])
    assert server.metric("fev_key_file_broken") == 0
    path.write_text("")
    wait_for(lambda: server.metric("fev_key_file_broken") == 1)
    assert statuses() == [401, 401, 401]
    assert "CANARY" not in server.log + server.http.get("/metrics").text


def test_a_server_whose_only_keys_are_gone_stays_closed(start_fake, path):
    server = start_fake("--api-key-file", path)
    path.unlink()
    wait_for(lambda: "it is not a file" in server.log)
    for headers in ({}, {"authorization": "Bearer"}, {"authorization": f"Bearer {A}"}):
        assert server.post(noul_request(), headers=headers).status_code == 401


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("", [None, None, None]),
        (f"# web {A}\n", [None, None, None]),
        ("Not Found\n", [None, None, None]),
        (f"web {A}\nbatch\n", ["web", None, None]),  # a removal counts in spite of the fault
        (f"web {A}\nbatch {B}\nnew {C}\n{C} oops\n", ["web", "batch", None]),  # and an addition doesn't
        (f"web {A}\nother {A}\n", ["web", None, None]),
    ],
)
def test_a_broken_file_lets_no_one_new_in(path, log, content, names):
    keys = Keys(None, path)
    path.write_text(content)
    assert settle(keys, path) == names
    assert keys.required and keys.file_is_broken and name_of(keys, "Found") is None
    assert "--api-key-file" in log.text and "CANARY" not in log.text
    with pytest.raises(StartupError, match="--api-key-file") as refusal:
        Keys(None, path)
    assert "CANARY" not in str(refusal.value)

    path.write_text(f"web {A}\nweb {C}")
    assert settle(keys, path) == ["web", None, "web"] and not keys.file_is_broken


def test_a_file_that_is_being_written_is_not_read(path):
    keys, seen = Keys(None, path), None
    for end in range(len(C)):
        path.write_text(f"new {C[:end]}")
        seen = keys.poll(path, seen)
        assert (name_of(keys, C[:end]), name_of(keys, A)) == (None, "web")


def test_a_file_that_cannot_be_read_for_a_while(path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    keys = Keys(None, path)
    path.write_text(f"web {A}\n")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", fail)
        assert settle(keys, path) == [None, None, None]
    assert settle(keys, path) == ["web", None, None]


def test_a_secret_as_kubernetes_updates_it(tmp_path):
    def publish(version, key):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(f"web {key}\n")
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..1", A)
    (tmp_path / "keys").symlink_to("..data/keys")
    keys = Keys(None, tmp_path / "keys")
    publish("..2", B)
    assert settle(keys, tmp_path / "keys") == [None, "web", None]


@given(
    st.dictionaries(
        st.text(string.ascii_letters + string.digits + string.punctuation, min_size=16, max_size=30),
        st.text(string.ascii_letters + "0_.@-", min_size=1, max_size=8),
        min_size=1,
    ),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n# a café's note\n", "  # why\n"]),
    st.sampled_from([" ", "\t", "   "]),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
)
def test_a_file_as_editors_save_it(tmp_path_factory, names, line_end, gap, encoding):
    path = tmp_path_factory.getbasetemp() / "edited-keys"
    path.write_bytes(line_end.join(f"{name}{gap}{key}" for key, name in names.items()).encode(encoding))
    keys = Keys(None, path)
    assert {key: name_of(keys, key) for key in names} == names


@pytest.mark.parametrize("ending", ["", " bulk", " models=support"])
def test_appending_to_a_file_without_a_final_line_break_locks_no_one_out(path, log, ending):
    path.write_text(f"web {A}\nbatch {B}{ending}")
    keys = Keys(None, path)
    before = keys.find(B)
    with path.open("a") as file:
        file.write(f"new {C}\n")
    assert settle(keys, path) == ["web", "batch", None] and keys.find(B) == before
    assert keys.file_is_broken and "line 2 holds two keys" in log.text and "CANARY" not in log.text
    with pytest.raises(StartupError, match=r"line 2 .* lacks a line break"):
        Keys(None, path)


@pytest.mark.parametrize("last_line", ["", f"batch {B}", f"batch {B} # a note", f"batch {B}\n"])
def test_the_manuals_command_adds_a_key_to_any_file(tmp_path, last_line):
    (command,) = re.findall(r"^.*>> keys$", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    (tmp_path / "keys").write_text(last_line)
    subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True)
    keys, added = Keys(None, tmp_path / "keys"), (tmp_path / "keys").read_text().split()[-1]
    assert (name_of(keys, added), name_of(keys, B)) == ("web", "batch" if last_line else None)


@pytest.mark.parametrize(
    "limit",
    [
        *("revoked", "model=support", "models=", "models=a, b", "models=a models=b", "bulk,"),
        *("bulk model=acme-triage", "models support,acme-triage", f"\nbatch {B} models=support"),
    ],
)
def test_a_mistyped_limit_never_leaves_a_key_unlimited(path, limit):
    keys = Keys(None, path)
    path.write_text(f"web {A}\nbatch {B} {limit}\n")
    assert settle(keys, path) == ["web", None, None] and keys.file_is_broken


def test_a_key_sees_and_uses_only_its_models(start_app, path, overlays):
    path.write_text(f"web {A} models=support,not-yet bulk # a team\nplain {B} models=auto\nall {C}\n")
    server = start_app("--api-key-file", path, *overlay_flags(overlays))

    def call(key, route, **request):
        method, body = ("POST", noul_request() | request) if request else ("GET", None)
        return server.http.request(method, route, json=body, headers={"authorization": f"Bearer {key}"})

    for key, names in ((A, ["support"]), (B, ["fev-4b"]), (C, ["fev-4b", *overlays])):
        listing = call(key, "/v1/models").json()
        assert [each["name"] for each in listing["models"]] == [each["id"] for each in listing["data"]] == names
        assert [call(key, "/v1/systemone", model=name).json()["model"] for name in names] == names
        assert ("legal" in call(key, "/openapi.json").text) == (key == C)
        assert call(key, "/metrics").status_code == (200 if key == C else 403)

    for route in ("/v1/systemone", "/v1/decisions", "/v1/tokenize"):
        unknown = call(A, route, model="no-such-model")
        assert unknown.status_code == 422 and unknown.json()["detail"][0]["msg"].endswith("Use one of: support")
        assert {call(A, route, model=name).text for name in ("legal", "fev-4b", "auto", None)} == {unknown.text}
    assert call(A, "/v1/models/legal").text == call(A, "/v1/models/no-such-model").text
    assert [call(A, f"/v1/models/{name}").status_code for name in ("support", "legal")] == [200, 404]
