"""`batch` resumes only under the prompt that gave its saved answers."""

import shutil
from pathlib import Path

import pytest

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.errors import InputError
from fev4b_vllm.model.spec import ChatModel, DecisionModel
from fev4b_vllm.prompt import chat, decision, text
from fev4b_vllm.prompt_formats import DECISION_FORMATS
from fev4b_vllm.serving.prior_bias import BLANK_STATES
from fev4b_vllm.serving.prompt_digest import prompt_digest
from fev4b_vllm.tools.batch.journal import Journal, read_record
from fev4b_vllm.tools.batch.same_model import require_same_model
from tests.support.overlays import overlay_flags
from tests.support.server import ROOT, noul_request
from tests.support.tools import tool, write_jsonl

BLANK = {"version": "", "release_date": "", "weights_dir": Path()}
CHAT = ChatModel("chat", architecture="", chat_template="", bos_token="", eos_token="", **BLANK)
FEV = DecisionModel("fev", prompt_format=DECISION_FORMATS[0], config=None, readout=Path(), codes=(), **BLANK)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Replaces text in the copy of the templates that this process reads."""
    folder = shutil.copytree(ROOT / "templates", tmp_path / "templates")
    monkeypatch.setattr(text, "_PACKAGE", tmp_path)

    def edit(old, new):
        for path in folder.iterdir():
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))

    return edit


def digests():
    return [prompt_digest(FEV, ()), prompt_digest(CHAT, ()), prompt_digest(CHAT, BLANK_STATES)]


def resumed(tmp_path, job, identity):
    journal = Journal(tmp_path / "none.jsonl")
    journal.record.job = dict(job)
    require_same_model(journal, identity)
    return journal.record.job


def test_records_without_a_prompt_resume_with_todays(tmp_path):
    """If this fails, a prompt has changed, and users' unfinished runs won't resume."""
    assert len(set(digests())) == 3
    for digest in digests():
        assert resumed(tmp_path, {"model": "a (b)"}, Identity("a", "b", prompt=digest))["prompt"] == digest


def test_a_server_that_names_no_prompt_has_the_original(tmp_path):
    assert resumed(tmp_path, {"model": "a (b)", "prompt": digests()[0]}, Identity("a", "b"))
    with pytest.raises(InputError, match="the prompt changed"):
        resumed(tmp_path, {"model": "a (b)", "prompt": "edited"}, Identity("a", "b"))


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("\n", "\r\n", [False, False, False]),
        ("{# ", "{# Another comment. ", [False, False, False]),
        ("State:", "State: ", [True, False, False]),
        ("loop.index0", "loop.index", [True, False, False]),
        ('": " ~ no', '", " ~ no', [False, True, True]),
        ('" ..."', '" ?"', [False, True, True]),
    ],
)
def test_only_an_edit_that_the_model_reads_changes_the_digest(edit, old, new, changed):
    before = digests()
    edit(old, new)
    assert [one != other for one, other in zip(before, digests(), strict=True)] == changed


@pytest.mark.parametrize("name", ["show", "instructions_text", "option_texts"])
def test_the_code_around_the_template_is_covered(monkeypatch, name):
    before = digests()
    original = getattr(text, name)
    for module in (chat, decision):
        monkeypatch.setattr(module, name, lambda value: original(value)[::-1])
    assert set(before).isdisjoint(digests())


def test_the_header_covers_the_prompt():
    assert Identity("a", "b", prompt="1").digest != Identity("a", "b", prompt="2").digest


@pytest.mark.parametrize("models", [[None], [None, "legal"]])
def test_a_changed_prompt_stops_a_resume(
    fake_with_overlays, fake_engine, package, overlays, edit, tmp_path, capsys, models
):
    rows = write_jsonl(tmp_path / "in.jsonl", [noul_request() | {"model": name} for name in models])
    output, record = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume"
    on_a_server = ("batch", rows, "--output", output, "--url", fake_with_overlays.url)
    here = (*on_a_server[:-2], "--model-dir", package, *(overlay_flags(overlays) if models[1:] else ()))
    assert tool(*on_a_server) == 0
    stored = read_record(output)
    assert stored.job["prompt"] == fake_with_overlays.http.get("/v1/models").json()["models"][0]["prompt"]
    assert tool(*here) == 0

    edit("State:", "Text:")
    older = stored.model_copy(update={"job": {name: each for name, each in stored.job.items() if name != "prompt"}})
    for each in (stored, older):
        record.write_text(each.model_dump_json())
        assert tool(*here) != 0
        assert "the prompt changed" in capsys.readouterr().err
        assert read_record(output) == each
    assert tool(*on_a_server) == 0
    assert "prompt wasn't recorded" in capsys.readouterr().err
    assert read_record(output) == stored
