"""`check`, with the fake engine. tests/real/test_tools.py runs it on vLLM, against the oracle's answers."""

import json
import shutil

import pytest

from tests.support.hub import Hub
from tests.support.package import build_package, write_manifest
from tests.support.parity import REQUESTS
from tests.support.recordings import EXAMPLE, PREDICTIONS, add_recordings
from tests.support.server import noul_request
from tests.support.tools import ASK, EXAMPLES, tool, write_jsonl

QUICK = ("--seconds", 0.01, "--max-model-len", 600)


@pytest.fixture
def responses(fake):
    return [fake.decide(request) for request in REQUESTS[:6]]


@pytest.fixture
def recorded(package_copy, responses):
    return add_recordings(package_copy, REQUESTS[:6], responses)


@pytest.fixture
def check(fake_engine, capsys):
    def check(folder, *flags):
        """The exit status and the report."""
        status = tool("check", "--model-dir", folder, *QUICK, "--json", *flags)
        return status, json.loads(capsys.readouterr().out)

    return check


def test_the_recorded_answers_pass(check, recorded):
    status, report = check(recorded)
    found = report["answers"]["comparison"]
    assert (status, report["verdict"], report["problems"], report["answers"]["notes"]) == (0, "pass", [], [])
    assert (found["requests"], found["difference"]["max"], found["token_mismatches"]) == (6, 0, [])
    assert report["engine_flags"] == {"max_model_len": 600} and report["versions"]["torch"]
    assert report["peak_bytes"]["gpu"] is None and report["peak_bytes"]["ram"] > 1 << 20
    assert str(recorded) not in json.dumps(report)


@pytest.mark.parametrize(("index", "named"), [(0, "typed-request.json"), (3, "row-2")])
def test_one_wrong_answer_fails_and_is_named(fake_engine, package_copy, responses, index, named, capsys):
    answer = next(iter(responses[index]["answers"].values()))
    if "noul" in answer:
        answer["noul"] = (answer["noul"] + 0.5) % 1
    else:
        answer["probabilities"] = {key: float(key == min(p, key=p.get)) for p in [answer["probabilities"]] for key in p}
    assert tool("check", "--model-dir", add_recordings(package_copy, REQUESTS[:6], responses), *QUICK) == 1
    text = capsys.readouterr().out
    assert f"the largest difference is in {named}, question q0" in text
    assert "\nFAIL\nThe answers aren't the recorded ones" in text and "PASS" not in text


def test_another_token_count_fails(check, package_copy, responses):
    responses[2]["usage"]["input_tokens"] += 1
    status, report = check(add_recordings(package_copy, REQUESTS[:6], responses))
    assert status == 1 and "1 token counts differ" in report["problems"][0]


def test_without_recorded_answers_nothing_is_called_a_pass(fake_engine, package, capsys):
    assert tool("check", "--model-dir", package, *QUICK) == 0
    text = capsys.readouterr().out
    assert text.splitlines()[-1].startswith("UNCONFIRMED") and "PASS" not in text
    assert f"The package has no {EXAMPLE}." in text


@pytest.mark.parametrize("flag", ["--temperature", "--question-mode", "--adaptation-dir"])
def test_flags_that_change_the_answers_are_not_held_to_the_recording(check, recorded, overlays, flag):
    value = {"--temperature": 2, "--question-mode": "separate", "--adaptation-dir": overlays["legal"]}[flag]
    status, report = check(recorded, flag, value)
    assert (status, report["verdict"], report["answers"]["comparison"]) == (0, "unconfirmed", None)
    assert flag in report["answers"]["notes"][0]


def test_a_bare_checkpoint_is_not_held_to_fevs_answers(check, recorded):
    assert check(recorded / "checkpoint")[1]["answers"]["notes"] == ["Only Fev's package has recorded answers."]


def test_overlays_beside_fev_leave_its_answers_to_compare(check, recorded, overlays):
    _, report = check(recorded, f"--overlay=legal={overlays['legal']}")
    assert (report["verdict"], report["overlays"]) == ("pass", 1)


def test_a_request_that_is_not_the_packages_own_is_left_out(check, recorded):
    shutil.copy(EXAMPLES / "typed-request.json", recorded / EXAMPLE)
    status, report = check(recorded)
    assert (status, report["answers"]["comparison"]["requests"]) == (0, 5)
    assert report["answers"]["notes"][0] == f"{EXAMPLE} is left out, since it isn't as the package's manifest lists it."


@pytest.mark.parametrize("content", ["", "not JSON", "[1]", '{"id": "row-0", "response": {"answers": {}}}'])
def test_answers_that_cannot_be_read_are_no_pass_and_no_crash(check, recorded, content):
    (recorded / EXAMPLE).unlink()
    (recorded / PREDICTIONS).write_text(content)
    write_manifest(recorded)
    status, report = check(recorded)
    assert (status, report["verdict"], len(report["answers"]["notes"])) == (0, "unconfirmed", 2)
    assert str(recorded) not in json.dumps(report)


def test_a_hub_id_fetches_the_recorded_answers_too(recorded, tmp_path):
    with Hub(recorded, "murabcd/fev-4b", tmp_path) as hub:
        hub.load()
        assert PREDICTIONS not in hub.fetched
        assert hub.load("recorded").endswith("\n6 recorded")


def test_the_authors_real_recordings_are_read_whole(check, shared, oracle, tmp_path):
    """Random weights must fail them, and the real tokenizer must give their token counts."""
    example = json.loads((shared / "fev-4b/oracles/fev-typed-example.json").read_bytes())
    rows = [{"request": example["request"], "response": example}, *oracle("fev-russian-48.jsonl")]
    package = build_package(tmp_path / "fev", tokenizer=shared / "fev-4b/checkpoint/tokenizer.json")
    add_recordings(package, [row["request"] for row in rows], [row["response"] for row in rows])
    status, report = check(package)
    found = report["answers"]["comparison"]
    assert (status, found["requests"], found["probabilities"]) == (1, 49, 6 + 48 * 7)
    assert found["token_mismatches"] == found["failures"] == []


def test_a_fallback_fails_even_with_right_answers(check, recorded, monkeypatch):
    monkeypatch.setenv("FAKE_FAST_START", "hung")
    status, report = check(recorded, "--fast-path-timeout", 0.2)
    assert (status, report["verdict"], report["answers"]["comparison"]["passed"]) == (1, "fail", True)
    assert "The fast path failed" in report["problems"][0]


@pytest.mark.parametrize("fault", ["nan_if_long", "crash"])
def test_an_engine_that_fails_while_it_is_timed_fails_the_check(check, package, engine, fault):
    engine.fault(fault)
    status, report = check(package)
    assert status == 1 and report["problems"][0].startswith("The engine failed")
    assert len(report["speed"]["rows"]) == (2 if fault == "nan_if_long" else 0)


def test_an_engine_that_does_not_start_still_gets_a_report(fake_engine, recorded, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_SPEED", "no number")
    assert tool("check", "--model-dir", recorded) == 1
    text = capsys.readouterr().out
    assert "\nversions  python" in text and "not compared" in text and "\nFAIL\nThe engine did not start" in text


def test_the_timings_are_those_of_the_engine(check, package, monkeypatch):
    """The fake takes at least its tokens' time, so no figure may be better than that."""
    monkeypatch.setenv("FAKE_SPEED", "4000")
    rows = check(package, "--concurrency", 3)[1]["speed"]["rows"]
    assert [row["clients"] for row in rows] == [1, 3] * 3
    for row, length in zip(rows, [128, 128, 512, 512, 600, 600], strict=True):
        assert length - 10 < row["tokens"] <= length and row["p99_ms"] is None
        assert row["p50_ms"] >= row["tokens"] / 4 * 0.99 and row["tokens_per_second"] <= 4040
        assert row["tokens_per_second"] == pytest.approx(row["tokens"] * row["requests_per_second"])


def test_a_slow_device_gets_less_to_do(check, package, engine, monkeypatch):
    monkeypatch.setenv("FAKE_SPEED", "15")
    engine.set_speed(1e9)  # only the warm-up was slow, which spares this test the wait
    speed = check(package)[1]["speed"]
    assert [row["clients"] for row in speed["rows"]] == [1, 3] and "512 tokens or more" in speed["notes"][0]


def test_a_users_own_requests_are_timed_without_those_that_are_refused(check, package, fake, tmp_path):
    request = noul_request() | {"model": "another-servers"}
    path = write_jsonl(tmp_path / "own.jsonl", [request, noul_request("late " * 700), request])
    speed = check(package, path)[1]["speed"]
    tokens = fake.decide(noul_request())["usage"]["input_tokens"]
    assert [(row["tokens"], row["clients"]) for row in speed["rows"]] == [(tokens, 1), (tokens, 32)]
    assert speed["notes"] == ["1 of 3 requests are over the server's limits, and are left out."]
    assert len(check(package, EXAMPLES / "messages.csv", *ASK)[1]["speed"]["rows"]) == 2


def test_bad_input_is_refused_before_the_model_loads(tmp_path, capsys):
    path = write_jsonl(tmp_path / "own.jsonl", [noul_request(), {"state": "x", "questions": {}}])
    assert tool("check", path, "--model-dir", tmp_path) == 2
    assert tool("check", *ASK, "--model-dir", tmp_path) == 2
    errors = capsys.readouterr().err
    assert "own.jsonl line 2" in errors and "--questions describes a file of requests" in errors
