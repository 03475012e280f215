"""--api-key-file."""

import errno
import logging
import string
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm.errors import StartupError
from fev4b_vllm.http.keys import Keys
from tests.support.server import noul_request, wait_for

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
