import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from typesafe_sdk import RetryPolicy

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools import target
from fev4b_vllm.tools.journal import Journal, open_journal
from tests.support.package import build_overlay
from tests.support.parity import random_requests
from tests.support.server import FAKE_CLI, ROOT, noul_request, wait_for
from tests.support.tools import EXAMPLES, QUESTIONS, kill_midway, read_csv, read_jsonl, tool, write_jsonl

ASK = ("--questions", EXAMPLES / "questions.json", "--state-column", "message")


def write_csv(path, rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return path


def test_csv_to_csv(fake, tmp_path):
    assert tool("batch", EXAMPLES / "messages.csv", *ASK, "--output", tmp_path / "out.csv", "--url", fake.url) == 0
    for given, row in zip(read_csv(EXAMPLES / "messages.csv"), read_csv(tmp_path / "out.csv"), strict=True):
        topic, refund, urgency = fake.decide({"state": given["message"], "questions": QUESTIONS})["answers"].values()
        assert given.items() <= row.items() and row["error"] == ""
        assert row["topic.answer"] == topic["choice"]
        assert float(row["topic.probability"]) == max(topic["probabilities"].values())
        assert (row["refund.answer"] == "true", float(row["refund.noul"])) == (refund["noul"] > 0.5, refund["noul"])
        assert float(row["urgency.score"]) == urgency["score"]
        assert float(row["urgency.probability"]) == urgency["probabilities"][row["urgency.answer"]]


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_answers(fake, tmp_path):
    (tmp_path / "a.csv").write_bytes(b'id,message\n1,"late, again\nwhy"\n')
    (tmp_path / "b.csv").write_bytes(b'\xef\xbb\xbfid;Message \r\n;\r\n1;"late, again\r\nwhy"\r\n\r\n')
    for name in "ab":
        assert (
            tool("batch", tmp_path / f"{name}.csv", *ASK, "--output", tmp_path / f"{name}.jsonl", "--url", fake.url)
            == 0
        )
    assert [row["response"] for row in read_jsonl(tmp_path / "a.jsonl")] == [
        row["response"] for row in read_jsonl(tmp_path / "b.jsonl")
    ]


@pytest.mark.parametrize(("name", "read"), [("out.jsonl", read_jsonl), ("out.csv", read_csv)])
def test_bad_rows_get_their_error_and_the_rest_go_on(fake, tmp_path, name, read):
    rows = [noul_request(), noul_request("~" * 20_000), {"state": "no questions"}, noul_request() | {"images": [1]}]
    path = write_jsonl(tmp_path / "in.jsonl", [row | {"id": str(n), "error": "mine"} for n, row in enumerate(rows)])
    path.write_text("{broken\n" + path.read_text())
    for _ in ("run", "run again"):
        assert tool("batch", path, "--output", tmp_path / name, "--url", fake.url) == 1
    broken, *rest = read(tmp_path / name)
    assert (broken["unreadable"], broken["fev_error"][:20]) == ("{broken", "line 1: Invalid JSON")
    assert [(row["id"], row["error"]) for row in rest] == [(str(n), "mine") for n in range(4)]
    assert not rest[0]["fev_error"]
    for row, cause in zip(rest[1:], ["max_tokens_exceeded", "questions", "images"], strict=True):
        assert cause in row["fev_error"]


def test_text_never_becomes_a_formula(fake, tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "-1+1"]
    path = write_csv(tmp_path / "in.csv", [["message", "=header"], *([text, "-1.5"] for text in formulas)])
    (tmp_path / "q.json").write_text(json.dumps({"@q": {"type": "choice", "criteria": {"=option": None}}}))
    flags = ("--questions", tmp_path / "q.json", "--state-column", "message", "--url", fake.url)
    assert tool("batch", path, *flags, "--output", tmp_path / "out.csv") == 0
    rows = read_csv(tmp_path / "out.csv")
    assert [row["message"] for row in rows] == [f"'{text}" for text in formulas]
    assert (rows[0]["'=header"], rows[0]["'@q.answer"]) == ("-1.5", "'=option")


def test_a_kill_loses_and_doubles_nothing(start_fake, engine, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", random_requests(200))
    server = start_fake(env={"FAKE_SPEED": "12000"})
    arguments = ["batch", path, "--url", server.url, "--output"]
    kill_midway([*FAKE_CLI, *arguments, tmp_path / "out.jsonl"], tmp_path / "out.jsonl", 30)
    server.wait_accepted(0)
    server.decide(random_requests(1)[0])  # once it is answered, the engine has seen the last of the killed run
    saved, asked = len(read_jsonl(tmp_path / "out.jsonl")), len(engine.started)
    assert tool(*arguments, tmp_path / "out.jsonl") == 0
    assert len(engine.started) - asked <= 200 - saved + 1
    assert tool(*arguments, tmp_path / "whole.jsonl") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_kill_at_any_byte_of_a_write(tmp_path):
    output = tmp_path / "out.csv"
    journal = Journal(output)
    journal.begin("header\n")
    journal.add('"é\nb"\n', failed=True)
    journal.save()
    whole, record = output.read_bytes(), Path(f"{output}.resume").read_bytes()
    for size in range(len("header\n"), len(whole) + 1):
        output.write_bytes(whole[:size])
        Path(f"{output}.resume").write_bytes(record)
        resumed = Journal(output)
        resumed.begin("header\n")
        assert (output.read_bytes(), resumed.record.rows, resumed.record.errors) == (whole, 1, 1)


def test_a_lost_server_stops_the_run_and_fails_no_row(start_fake, tmp_path):
    path, output = write_jsonl(tmp_path / "in.jsonl", random_requests(200)), tmp_path / "out.jsonl"
    server = start_fake(env={"FAKE_SPEED": "12000"})
    with subprocess.Popen([*FAKE_CLI, "batch", path, "--output", output, "--url", server.url], cwd=ROOT) as process:
        wait_for(lambda: output.exists() and output.stat().st_size)
        server.children[0].kill()
        assert process.wait(60) == 3
    assert tool("batch", path, "--output", output, "--url", start_fake().url) == 0
    assert [row["state"] for row in read_jsonl(output)] == [row["state"] for row in read_jsonl(path)]


@pytest.mark.parametrize(("fault", "status", "errors"), [("nan_if_long", 1, [False, True, False]), ("nan", 3, [])])
def test_a_500_is_the_rows_error_only_if_the_server_works(
    start_fake, engine, tmp_path, monkeypatch, fault, status, errors
):
    monkeypatch.setattr(target, "_RETRIES", RetryPolicy(max_retries=0))
    engine.fault(fault)
    path = write_jsonl(tmp_path / "in.jsonl", map(noul_request, ["a", "~" * 600, "b"]))
    assert tool("batch", path, "--output", tmp_path / "out.jsonl", "--url", start_fake().url) == status
    assert [bool(row["error"]) for row in read_jsonl(tmp_path / "out.jsonl")] == errors


def test_an_unknown_model_name_stops_the_run(fake, tmp_path, capsys):
    flags = ("--output", tmp_path / "out.jsonl", "--url", fake.url, "--model", "other")
    assert tool("batch", EXAMPLES / "requests.jsonl", *flags) == 3
    assert "Unknown model" in capsys.readouterr().err


def test_a_full_server_is_waited_for(start_fake, tmp_path):
    server = start_fake("--max-queued-requests", 1, env={"FAKE_SPEED": "5000"})
    path = write_jsonl(tmp_path / "in.jsonl", random_requests(40))
    assert tool("batch", path, "--output", tmp_path / "out.jsonl", "--url", server.url) == 0
    assert "status=429" in server.log


def test_it_refuses_to_resume_after_a_change(fake, start_fake, package, tmp_path, capsys):
    path, output = shutil.copy(EXAMPLES / "messages.csv", tmp_path), tmp_path / "out.csv"
    assert tool("batch", path, *ASK, "--output", output, "--url", fake.url) == 0
    before = output.read_bytes()
    other_input = write_csv(tmp_path / "other.csv", [["message"], ["hello"]])
    overlay = build_overlay(package, tmp_path / "overlay")
    other_adapter = start_fake("--adaptation-dir", overlay, "--served-model-name", "fev-4b")
    for changed, arguments in {
        "input": (other_input, *ASK, "--url", fake.url),
        "questions": (path, *ASK, "--questions", EXAMPLES / "typed-request.json", "--url", fake.url),
        "state column": (path, *ASK, "--state-column", "id", "--url", fake.url),
        "model": (path, *ASK, "--url", other_adapter.url),
    }.items():
        assert tool("batch", *arguments, "--output", output) == 2
        assert f"the {changed} changed" in capsys.readouterr().err
    assert output.read_bytes() == before


@pytest.mark.parametrize("change", [lambda old: b"another file", lambda old: old + b"a note\n", lambda old: old[:-1]])
def test_it_never_overwrites(fake, tmp_path, change):
    path, output = shutil.copy(EXAMPLES / "requests.jsonl", tmp_path), tmp_path / "out.jsonl"
    assert tool("batch", path, "--output", path, "--url", fake.url) == 2
    assert Path(path).read_bytes() == (EXAMPLES / "requests.jsonl").read_bytes()
    assert tool("batch", path, "--output", output, "--url", fake.url) == 0
    output.write_bytes(changed := change(output.read_bytes()))
    assert tool("batch", path, "--output", output, "--url", fake.url) == 2
    assert output.read_bytes() == changed
    output.unlink()
    assert tool("batch", path, "--output", output, "--url", fake.url) == 0


def test_one_run_at_a_time(tmp_path):
    with (
        open_journal(tmp_path / "a.csv"),
        pytest.raises(InputError, match="Another run"),
        open_journal(tmp_path / "a.csv"),
    ):
        pass


def test_a_record_in_format_1_resumes(tmp_path):
    """Users have such files, so this literal never changes."""
    (tmp_path / "a.jsonl").write_text("abc" + "d")
    (tmp_path / "a.jsonl.resume").write_text(
        '{"format":"fev4b-batch-1","job":{"input":"1f"},"size":3,"pending":"def\\n","rows":2,"errors":1,'
        '"sha256":"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}'
    )
    journal = Journal(tmp_path / "a.jsonl")
    journal.require({"input": "1f"})
    journal.begin("")
    assert ((tmp_path / "a.jsonl").read_text(), journal.record.rows, journal.record.errors) == ("abcdef\n", 2, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "need --questions"),
        (ASK[:2], "no column 'state', only 'id', 'message'"),
        ((*ASK, "--output", "out.xlsx"), "must end in .jsonl or .csv"),
        ((*ASK, "--question-mode", "separate"), "no effect on --url"),
        ((*ASK, "--questions", "missing.json"), "missing.json"),
    ],
)
def test_bad_flags(fake, tmp_path, capsys, flags, message):
    assert tool("batch", EXAMPLES / "messages.csv", "--output", tmp_path / "out.csv", "--url", fake.url, *flags) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
