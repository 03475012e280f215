"""How the tools choose among a server's models, and among those loaded here."""

import itertools
import json
import random

import pytest

from tests.support.overlays import overlay_flags
from tests.support.package import build_overlay, edit_json
from tests.support.parity import probabilities
from tests.support.server import noul_request
from tests.support.tools import ASK, EXAMPLES, QUESTIONS, read_jsonl, tool, write_csv, write_jsonl

ROWS = [
    noul_request(f"order {number}") | {"labels": {"q": number % 3 == 0}} | ({"model": name} if name else {})
    for number, name in zip(range(30), itertools.cycle(["legal", None, "support", "jev-latest", "fev-4b"]))
]


@pytest.fixture
def server(fake_with_overlays):
    return fake_with_overlays


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def loaded_here(fake_engine, package, overlays):
    return ("--model-dir", package, *overlay_flags(overlays))


@pytest.fixture(params=["on a server", "loaded here"])
def target(request, server):
    return ("--url", server.url) if request.param == "on a server" else request.getfixturevalue("loaded_here")


def answers(server, **chosen):
    return [server.decide({key: row[key] for key in row if key != "labels"} | chosen) for row in ROWS]


def responses(output):
    return [row["response"] for row in read_jsonl(output)]


def report(capsys, *arguments, status=0):
    capsys.readouterr()
    assert tool(*arguments, "--json") == status
    return json.loads(capsys.readouterr().out)


def test_each_row_goes_to_its_own_model(server, target, rows, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    assert tool("batch", rows, "--output", output, *target) == 0
    assert responses(output) == answers(server)
    asked = report(capsys, "eval", rows, *target)
    assert asked["model"].startswith("fev-4b + legal + support (")
    assert report(capsys, "eval", output)["questions"] == asked["questions"]
    assert report(capsys, "compare", output, *target)["difference"]["max"] == 0


def test_the_flag_asks_one_model_about_every_row(server, target, rows, tmp_path):
    assert tool("batch", rows, "--output", tmp_path / "out.jsonl", *target, "--model", "acme/sales") == 0
    assert responses(tmp_path / "out.jsonl") == answers(server, model="acme/sales")


def test_nested_requests_keep_their_model_through_a_table_and_under_other_questions(server, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"request": noul_request() | {"model": n}} for n in ("legal", "auto")])
    url, table, output = ("--url", server.url), tmp_path / "out.csv", tmp_path / "out.jsonl"
    assert tool("batch", rows, "--output", table, "--probabilities", *url) == 0
    assert report(capsys, "compare", table, "--ignore-tokens", *url)["difference"]["max"] == 0
    assert tool("batch", rows, "--output", output, *ASK[:2], *url) == 0
    assert [response["model"] for response in responses(output)] == ["legal", "fev-4b"]


def test_a_column_of_data_called_model_chooses_nothing(server, tmp_path):
    table = write_csv(tmp_path / "cars.csv", [["message", "model"], ["late", "legal"], ["late", "Corolla"]])
    assert tool("batch", table, *ASK, "--output", tmp_path / "out.jsonl", "--url", server.url) == 0
    assert responses(tmp_path / "out.jsonl") == [server.decide({"state": "late", "questions": QUESTIONS})] * 2


def test_a_row_with_an_unknown_model_stops_the_run_before_it_begins(target, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [*ROWS, noul_request() | {"model": "suport"}])
    assert tool("batch", rows, "--output", tmp_path / "out.jsonl", *target) == 2
    assert "is 'suport', and the models here are fev-4b, support, legal, acme/sales" in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_overlays_loaded_here_must_be_asked_for(loaded_here, capsys):
    assert tool("eval", EXAMPLES / "labelled.jsonl", *loaded_here) == 2
    assert "none would answer" in capsys.readouterr().err
    assert tool("eval", EXAMPLES / "labelled.jsonl", *loaded_here, "--model", "sales") == 2
    assert "--model chooses one of these: fev-4b" in capsys.readouterr().err


def test_two_names_on_one_server(server, rows, capsys):
    arguments = ("compare", rows, "--url", server.url, "--model", "support", "--against-model")
    assert report(capsys, *arguments, "support")["difference"]["max"] == 0
    found = report(capsys, *arguments, "fev-4b", status=1)
    assert [name.split()[0] for name in found["models"].values()] == ["support", "fev-4b"]
    nouls = ([each["answers"]["q"]["noul"] for each in answers(server, model=name)] for name in ("support", "fev-4b"))
    assert found["difference"]["max"] == pytest.approx(max(abs(a - b) for a, b in zip(*nouls, strict=True)))


def test_the_fitted_temperature_does_in_an_overlays_file_what_the_report_says(start_fake, package, tmp_path, capsys):
    """The labels are drawn from a less sure model."""
    overlay = build_overlay(package, tmp_path / "run", temperature=0.5)
    first, chance = start_fake(f"--overlay=team={overlay}"), random.Random(0)
    rows = [noul_request(f"{'a' * (n % 20)} {n}") | {"model": "team"} for n in range(300)]
    for row, response in zip(rows, first.decide_at_once(rows), strict=True):
        row["labels"] = {"q": chance.choices([False, True], [p ** (1 / 6) for p in probabilities(response)[0]])[0]}
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    fit = report(capsys, "eval", path, "--url", first.url)["calibration"]
    assert tool("eval", path, "--url", first.url) == 0
    assert f"multiply the temperature in its adaptation.json by {fit['temperature']}" in capsys.readouterr().out

    edit_json(overlay / "adaptation.json", temperature=0.5 * fit["temperature"])
    applied = report(capsys, "eval", path, "--url", start_fake(f"--overlay=team={overlay}").url)["calibration"]
    assert applied["before"] == pytest.approx(fit["after"], rel=1e-3)


@pytest.mark.parametrize("flags", [(), ("--model", "fev-4b"), ("--model", "jev-latest")], ids=str)
def test_a_run_resumes_after_its_server_has_gained_overlays(start_fake, overlays, tmp_path, flags):
    first = start_fake()
    arguments = ("batch", EXAMPLES / "requests.jsonl", "--output", tmp_path / "out.jsonl", "--url", first.url, *flags)
    assert tool(*arguments) == 0
    first.__exit__()
    start_fake("--port", first.port, *overlay_flags(overlays))
    assert tool(*arguments) == 0


def test_a_run_does_not_resume_if_one_of_its_overlays_has_changed(start_fake, server, overlays, rows, tmp_path, capsys):
    arguments = ("batch", rows, "--output", tmp_path / "out.jsonl", "--url")
    assert tool(*arguments, server.url) == 0
    unused_changed = start_fake(*overlay_flags(overlays | {"acme/sales": overlays["legal"]}))
    assert tool(*arguments, unused_changed.url) == 0
    used_changed = start_fake(*overlay_flags(overlays | {"support": overlays["legal"]}))
    assert tool(*arguments, used_changed.url) == 2
    assert "the model changed" in capsys.readouterr().err


def test_no_other_model_answers_for_an_overlay_that_is_not_served_yet(start_fake, rows, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    server = start_fake("--overlay-dir", tmp_path / "empty")
    assert tool("batch", rows, "--url", server.url, "--output", tmp_path / "out.jsonl") == 2
    assert "A row's `model` is 'legal', and the models here are fev-4b" in capsys.readouterr().err


def test_a_key_without_the_default_model_must_choose(start_fake, overlays, tmp_path, capsys, monkeypatch):
    (tmp_path / "keys").write_text(f"team {'k' * 16} models=support\n")
    server = start_fake("--api-key-file", tmp_path / "keys", *overlay_flags(overlays))
    monkeypatch.setenv("FEV_API_KEY", "k" * 16)
    rows, output = write_jsonl(tmp_path / "rows.jsonl", [noul_request()]), tmp_path / "out.jsonl"
    assert tool("batch", rows, "--url", server.url, "--output", output) == 2
    assert "This key may not use the default model, and the models here are support" in capsys.readouterr().err
    assert tool("batch", rows, "--url", server.url, "--output", output, "--model", "support") == 0
    assert responses(output)[0]["model"] == "support"
