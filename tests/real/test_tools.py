import json
import sys
from pathlib import Path

import pytest

from fev4b_vllm.tools.check.render import render
from tests.support.parity import INT8_LIMIT, REQUESTS, assert_parity
from tests.support.recordings import add_oracles_recordings
from tests.support.tools import kill_midway, read_csv, read_jsonl, tool, write_jsonl


def test_compare_passes_a_server_against_itself_and_fails_another_adapter(
    real, keyed_overlay, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("FEV_AGAINST_API_KEY", keyed_overlay.key)
    arguments = ("compare", write_jsonl(tmp_path / "a.jsonl", REQUESTS), "--url", real.url, "--json", "--against")
    assert tool(*arguments, real.url) == 0
    capsys.readouterr()
    assert tool(*arguments, keyed_overlay.url) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["changed_answers"] and not report["failures"] and not report["token_mismatches"]


@pytest.mark.slow
@pytest.mark.parametrize(("causal", "status", "verdict"), [(False, 0, "pass"), (True, 1, "fail")])
def test_check_passes_the_oracles_answers_and_no_others(package_copy, causal, status, verdict, capsys):
    add_oracles_recordings(package_copy, REQUESTS[:16], causal=causal)
    flags = ("--dtype", "float32", "--max-model-len", 1024, "--seconds", 0.1, "--concurrency", 4, "--json")
    assert tool("check", "--model-dir", package_copy, *flags) == status
    report = json.loads(capsys.readouterr().out)
    assert (report["verdict"], len(report["speed"]["rows"])) == (verdict, 6)
    assert (report["answers"]["comparison"]["difference"]["max"] < 1e-4) != causal


@pytest.mark.slow
def test_check_shows_what_int8_does_to_the_oracles_answers(package_copy, capsys):
    add_oracles_recordings(package_copy, REQUESTS[:16])
    flags = ("--quantization", "int8", "--max-model-len", 1024, "--seconds", 0.1, "--concurrency", 4, "--json")
    tool("check", "--model-dir", package_copy, *flags)
    report = json.loads(capsys.readouterr().out)
    drift, difference = report["engine"]["drift"], report["answers"]["comparison"]["difference"]
    assert "int8, " in report["engine"]["serves"] and 1e-3 < difference["max"] < INT8_LIMIT
    assert drift["questions"] == 12 and 1e-3 < drift["mean"] < drift["largest"] < INT8_LIMIT
    assert f"12 sample questions by {drift['mean']:.3f} on average" in render(report)


@pytest.mark.slow
def test_batch_over_banking77_killed_and_resumed(shared, package, real, reference, tmp_path):
    source, output = shared / "labelled/banking77-test.csv", tmp_path / "out.jsonl"
    questions = {"card": {"type": "noul", "instructions": "card?"}}
    (tmp_path / "q.json").write_text(json.dumps(questions))
    arguments = ["batch", source, "--questions", tmp_path / "q.json", "--state-column", "text", "--output", output]
    kill_midway([Path(sys.executable).with_name("fev4b-vllm"), *arguments, "--model-dir", package], output, 1540)
    assert len(output.read_bytes().splitlines()) < 3080
    assert tool(*arguments, "--url", real.url) == 0  # the same model, however it is reached

    rows = read_jsonl(output)
    assert len(rows) == 3080
    assert [(row["text"], row["category"]) for row in rows] == [tuple(row.values()) for row in read_csv(source)]
    expected = [reference.probabilities({"state": row["text"], "questions": questions}) for row in rows[::40]]
    assert_parity([row["response"] for row in rows[::40]], expected)
