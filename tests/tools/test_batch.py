import json

import pytest

from tests.support.server import noul_request
from tests.support.tools import (
    ASK,
    EXAMPLES,
    QUESTIONS,
    read_csv,
    read_jsonl,
    tool,
    write_csv,
    write_jsonl,
    write_table,
)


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


def test_probabilities_of_each_option(fake, tmp_path):
    flags = ("--probabilities", "--output", tmp_path / "out.csv", "--url", fake.url)
    assert tool("batch", EXAMPLES / "messages.csv", *ASK, *flags) == 0
    for row in read_csv(tmp_path / "out.csv"):
        answers = fake.decide({"state": row["message"], "questions": QUESTIONS})["answers"]
        assert {name: float(cell) for name, cell in row.items() if ".probabilities." in name} == {
            f"{question}.probabilities.{option}": probability
            for question in ("topic", "urgency")
            for option, probability in answers[question]["probabilities"].items()
        }


@pytest.mark.parametrize("name", ["tsv", "jsonl", "json", "parquet", "xlsx", "csv.gz", "jsonl.gz"])
def test_every_format_gives_the_same_output(other, tmp_path, name):
    rows = [["id", "message"], [1, 'late, "again"\nwhy'], [2, "é; 5"]]
    for source in ("csv", name):
        path = write_table(tmp_path / f"in.{source}", rows)
        assert tool("batch", path, *ASK, "--output", tmp_path / f"{source}.csv", "--url", other.url) == 0
    assert (tmp_path / f"{name}.csv").read_bytes() == (tmp_path / "csv.csv").read_bytes()
    assert sorted(other.states) == sorted([row[1] for row in rows[1:]] * 2)


def test_several_columns_make_an_object_state(other, tmp_path):
    path = write_csv(
        tmp_path / "in.csv", [["Subject", "id", "message"], ["late", 1, "why"], ["", 2, "hi"], ["", 3, ""]]
    )
    flags = ("--state-column", "subject", "--output", tmp_path / "out.jsonl", "--url", other.url, "--concurrency", 1)
    assert tool("batch", path, *ASK, *flags) == 1
    assert json.dumps(other.states) == '[{"message": "why", "subject": "late"}, {"message": "hi", "subject": ""}]'
    assert "empty" in read_jsonl(tmp_path / "out.jsonl")[2]["error"]


def test_the_flags_for_reading(other, tmp_path, capsys):
    (path := tmp_path / "in.csv").write_bytes('Title\nmessage,who\n"café\n'.encode("cp1252"))
    flags = ("--encoding", "cp1252", "--no-quotes", "--pad-rows", "--output", tmp_path / "a.csv", "--url", other.url)
    assert tool("batch", path, *ASK, *flags) == 0
    assert "Line 2 is the header" in capsys.readouterr().err
    path = write_table(tmp_path / "in.xlsx", [["message"], ["sheet"]])
    assert tool("batch", path, *ASK, "--sheet", "Sheet1", "--output", tmp_path / "b.csv", "--url", other.url) == 0
    assert other.states == ['"café', "sheet"]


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
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "-1+1", "-1,A1", "-5%+A1"]
    path = write_csv(tmp_path / "in.csv", [["message", "=header"], *([text, "-1.5"] for text in formulas)])
    (tmp_path / "q.json").write_text(json.dumps({"@q": {"type": "choice", "criteria": {"=option": None}}}))
    flags = ("--questions", tmp_path / "q.json", "--state-column", "message", "--url", fake.url)
    assert tool("batch", path, *flags, "--output", tmp_path / "out.csv") == 0
    rows = read_csv(tmp_path / "out.csv")
    assert [row["message"] for row in rows] == [f"'{text}" for text in formulas]
    assert (rows[0]["'=header"], rows[0]["'@q.answer"]) == ("-1.5", "'=option")


def test_plain_numbers_stay_as_they_are(other, tmp_path):
    numbers = ["-9,876.50", "-.25", "+12%", "-1.234,5", "-1e-3", "007"]
    path = write_csv(tmp_path / "in.csv", [["message"], *([number] for number in numbers)])
    assert tool("batch", path, *ASK, "--output", tmp_path / "out.csv", "--url", other.url) == 0
    assert [row["message"] for row in read_csv(tmp_path / "out.csv")] == numbers

    kept = '{"sum": 98765432109876543.21, "tiny": 1e-999, "message": "a"'
    (path := tmp_path / "in.jsonl").write_text(kept + "}")
    assert tool("batch", path, *ASK, "--output", tmp_path / "out.jsonl", "--url", other.url) == 0
    assert (tmp_path / "out.jsonl").read_text().startswith(kept)


@pytest.mark.parametrize("command", ["batch", "eval", "compare"])
def test_training_formats_are_read_and_no_label_is_sent(other, tmp_path, command):
    request = noul_request()
    annotated = {**request, "questions": {"q": request["questions"]["q"] | {"label": True, "src": "a"}}, "_meta": {}}
    path = write_jsonl(tmp_path / "in.jsonl", [annotated, request | {"expected": {"q": False}, "tags": []}])
    path.write_text("# a comment\n" + path.read_text())
    flags = {"batch": ["--output", tmp_path / "out.csv"], "eval": [], "compare": ["--against", other.url]}[command]
    assert tool(command, path, *flags, "--url", other.url) == 0
    assert other.requests == [{"model": "other", **request}] * (4 if command == "compare" else 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "need --questions"),
        (ASK[2:], "need --questions"),
        (ASK[:2], "no column 'state', only 'id', 'message'"),
        ((*ASK, "--state-column", "subject"), "no column 'subject'"),
        ((*ASK, *ASK[2:]), "named twice"),
        ((*ASK, *ASK[:2]), "Only eval takes two"),
        ((*ASK, "--question-mode", "separate"), "no effect on --url"),
        ((*ASK, "--encoding", "zip"), "no text encoding"),
        ((*ASK, "--sheet", "a"), "--sheet is for an .xlsx"),
        (("--questions", "missing.json"), "missing.json"),
    ],
)
def test_bad_flags(other, tmp_path, capsys, flags, message):
    assert tool("batch", EXAMPLES / "messages.csv", "--output", tmp_path / "out.csv", "--url", other.url, *flags) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_outputs_name_and_folder(other, tmp_path, capsys):
    arguments = ("batch", EXAMPLES / "requests.jsonl", "--url", other.url, "--output")
    assert tool(*arguments, tmp_path / "out.xlsx") == 2
    assert "must end in .jsonl or .csv or .parquet" in capsys.readouterr().err
    assert tool(*arguments, tmp_path / "new/folder/out.csv") == 0
    assert len(read_csv(tmp_path / "new/folder/out.csv")) == 4


@pytest.mark.parametrize(
    "arguments",
    [
        "batch a --output a.csv --output=b.csv",
        "eval a --json --json",
        "eval a --quotes --no-quotes",
        "compare a --url a --url b",
        "serve --port 1 --port 2",
    ],
)
def test_a_flag_given_twice_is_an_error(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        tool(*arguments.split())
    assert "given twice" in capsys.readouterr().err
