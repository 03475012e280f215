"""`--id-column` and `--limit`, and the answer store that they share with Parquet output."""

import asyncio
import contextlib
import json
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import threading
from pathlib import Path

import pyarrow.parquet
import pytest

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.errors import RequestFailed, TargetLost
from fev4b_vllm.tools.batch.record import read_record
from fev4b_vllm.tools.batch.run import batch
from fev4b_vllm.tools.batch.store import AnswerStore
from fev4b_vllm.tools.reading import input_file
from fev4b_vllm.tools.settings import BatchSettings, InputSettings
from fev4b_vllm.tools.source import Source
from tests.support.other_server import answer_to
from tests.support.server import FAKE_CLI, ROOT, noul_request, wait_for
from tests.support.tools import ASK, EXAMPLES, QUESTIONS, read_csv, read_jsonl, tool, write_jsonl, write_table
from tests.tools.test_resume import FORMAT_1, Killed

FORMAT_2 = Path(__file__).with_name("format_2")  # written by the release that introduced the format; never changes
BY_ID = ("--id-column", "id")
each_format = pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])


def rows_of(output):
    read = {".csv": read_csv, ".jsonl": read_jsonl}.get(output.suffix)
    return read(output) if read else pyarrow.parquet.read_table(output).to_pylist()


def yes_in(row):
    return row["response"]["answers"]["refund"]["noul"] if "response" in row else float(row["refund.noul"])


def assert_answers(output, messages, model="first adapter"):
    """`messages` is the export, by id."""
    assert [(row["id"], yes_in(row)) for row in rows_of(output)] == [
        (name, answer_to(text, QUESTIONS["refund"], model)["noul"]) for name, text in messages.items()
    ]


@pytest.fixture
def run(other, tmp_path):
    """Exports the messages, and runs `batch` on them. `other.states` then has what this run asked."""

    def run(messages, output, *flags, name="in.jsonl"):
        rows = messages.items() if isinstance(messages, dict) else messages
        path, other.requests = write_table(tmp_path / name, [["id", "message"], *rows]), []
        return tool("batch", path, *ASK, "--url", other.url, "--output", tmp_path / output, *flags)

    return run


@each_format
@pytest.mark.parametrize("first_flags", [BY_ID, ()])
def test_only_new_and_changed_rows_are_asked(run, other, tmp_path, capsys, suffix, first_flags):
    output = tmp_path / f"out{suffix}"
    first = {"a": "stays", "b": "leaves", "c": "old text", "d": "=1", "e": {"k": 1}, "f": "'@x\r\ny", "g": {"k": 2}}
    second = {"n": "new", "f": "'@x\r\ny", "c": "new text", "e": '{"k": 1}', "d": "'=1", "g": {"k": 2}, "a": "stays"}
    assert run(first, output, *first_flags) == 0
    output.chmod(0o600)
    assert run(second, output) == 2 and "add --id-column" in capsys.readouterr().err
    assert run(second, output, *BY_ID) == 0
    assert sorted(other.states) == ["'=1", "new", "new text", '{"k": 1}']
    assert_answers(output, second)
    summary = capsys.readouterr().err
    assert "leave the output: 1. The first is 'b'" in summary and "asked: 4. Rows that had a saved answer: 3" in summary
    assert output.stat().st_mode & 0o777 == 0o600

    assert run(first, output) == 2  # without the flag, the input is still guarded
    assert (run(first, output, *BY_ID), other.states) == (0, [])
    assert_answers(output, first)


@each_format
def test_other_columns_follow_the_export_without_a_question(other, tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    for rows in (
        [["id", "message", "who"], [1, "a", "Kim"]],
        [["error", "who", "message", "id"], ["x", "Lee", "a", 1]],
    ):
        path = write_table(tmp_path / "in.csv", rows)
        assert tool("batch", path, *ASK, *BY_ID, "--url", other.url, "--output", output) == 0
    assert_answers(output, {"1": "a"})
    assert ([(row["who"], row["error"]) for row in rows_of(output)], other.states) == ([("Lee", "x")], ["a"])


@each_format
def test_a_row_is_asked_again_if_its_own_questions_change(other, tmp_path, suffix):
    def run(*options):
        questions = [{"q": {"type": "choice", "criteria": dict.fromkeys(names)}} for names in options]
        rows = [{"id": number, "state": "a", "questions": each} for number, each in enumerate(questions)]
        path, other.requests = write_jsonl(tmp_path / "in.jsonl", rows), []
        assert tool("batch", path, *BY_ID, "--url", other.url, "--output", tmp_path / f"out{suffix}") == 0
        return sorted("".join(request["questions"]["q"]["criteria"]) for request in other.requests)

    assert run("xy", "yz") == ["xy", "yz"]
    assert run("xy", "zy") == ["zy"]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["7", "8", " 7"], "in.csv line 4: the id '7' is also in line 2"),
        (["7", " "], "in.csv line 3: the id in 'id' is empty"),
    ],
)
def test_a_bad_id_stops_the_run_before_the_model_is_reached(run, other, tmp_path, capsys, ids, message):
    other.url = "no URL"
    assert run([[name, "text"] for name in ids], "out.csv", *BY_ID, name="in.csv") == 2
    assert message in capsys.readouterr().err
    assert run({"1": "a"}, "out.csv", "--id-column", "ticket") == 2
    assert "no column 'ticket', only 'id', 'message'. Name one with --id-column" in capsys.readouterr().err


def test_a_broken_row_needs_no_id_of_its_own(other, tmp_path, capsys):
    (path := tmp_path / "in.csv").write_text("id,message\n1,a,cut\n1,b\n,c,cut\n2,d,cut\n")
    arguments = ("batch", path, *ASK, *BY_ID, "--url", other.url, "--output", tmp_path / "out.csv")
    assert (tool(*arguments), tool(*arguments), other.states) == (1, 1, ["b"])
    assert "left the input" not in capsys.readouterr().err


@each_format
def test_nothing_replaces_an_output_that_it_does_not_continue(run, other, tmp_path, capsys, suffix):
    output, grown = tmp_path / f"out{suffix}", {"3": "c", "1": "a", "2": "b"}
    assert run({"1": "a", "2": "b"}, output, *BY_ID) == 0
    before = output.read_bytes()

    def refusal(messages, *flags):
        assert (run(messages, output, *flags), other.states, output.read_bytes()) == (2, [], before)
        return capsys.readouterr().err

    assert "none of the ids" in refusal({"8": "a", "9": "b"}, *BY_ID)
    assert "has 2 rows already" in refusal(grown, *BY_ID, "--limit", 1)
    assert "take the row '2' out" in refusal(grown, *BY_ID, "--limit", 2)
    assert "the input changed" in refusal(grown, "--limit", 2)
    assert "the state column changed" in refusal(grown, *BY_ID, "--state-column", "id")
    other_questions = ("--questions", EXAMPLES / "typed-request.json", *ASK[2:], *BY_ID, "--url", other.url)
    assert tool("batch", tmp_path / "in.jsonl", *other_questions, "--output", output) == 2
    assert "the questions changed" in capsys.readouterr().err
    other.description = "second adapter"
    assert "the model changed" in refusal(grown, *BY_ID)
    output.write_bytes(before := before + b"a note")
    assert "it was changed or replaced" in refusal(grown, *BY_ID)
    record = Path(f"{output}.resume").rename(tmp_path / "aside")
    assert "never overwritten" in refusal(grown, *BY_ID)

    record.rename(f"{output}.resume")
    output.unlink()
    assert run(grown, output, *BY_ID) == 0
    assert_answers(output, grown, "second adapter")


@pytest.mark.parametrize("changed", ["questions", "model"])
def test_a_store_that_another_run_left_under_the_name_is_refused(other, tmp_path, capsys, changed):
    def run(output):
        flags = ("--questions", questions, *ASK[2:], *BY_ID, "--url", other.url)
        return tool("batch", path, *flags, "--output", tmp_path / output)

    path = write_table(tmp_path / "in.csv", [["id", "message"], ["1", "a"]])
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    assert run("out.csv") == 0
    if changed == "model":
        other.description = "second adapter"
    else:
        questions.write_text(json.dumps(QUESTIONS | {"refund": {"type": "noul", "instructions": "Is it late?"}}))
    assert run("better.csv") == 0
    better = (tmp_path / "better.csv").read_bytes()
    for ending in ("", ".resume"):
        (tmp_path / f"better.csv{ending}").replace(tmp_path / f"out.csv{ending}")
    assert run("out.csv") == 2 and f"another run, which differs in the {changed}" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_bytes() == better
    (tmp_path / "better.csv.resume.answers").replace(tmp_path / "out.csv.resume.answers")
    other.requests = []
    assert (run("out.csv"), other.states, (tmp_path / "out.csv").read_bytes()) == (0, [], better)


def test_a_run_that_is_refused_does_not_say_that_rows_leave_the_output(run, other, capsys):
    assert run({"1": "a", "2": "b"}, "out.csv", *BY_ID) == 0
    other.description = "second adapter"
    assert run({"1": "a"}, "out.csv", *BY_ID) == 2
    assert "leave the output" not in capsys.readouterr().err


def test_an_older_export_does_not_replace_a_try_of_a_newer_one(run, capsys):
    older = {"1": "a"}
    assert run(older, "out.csv", *BY_ID) == run(older | {"2": "b", "3": "c"}, "out.csv", *BY_ID, "--limit", 2) == 0
    assert run(older, "out.csv") == 2 and "the input changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    "asked",
    [
        {"q": QUESTIONS["refund"], "fev_q": QUESTIONS["topic"]},
        {" q": QUESTIONS["refund"]},
        {"q": {"type": "choice", "criteria": {"a ": None, "b": None}}},
    ],
)
def test_an_answer_is_not_taken_over_from_a_column_with_a_like_name(other, tmp_path, asked):
    (questions := tmp_path / "questions.json").write_text(json.dumps(asked))
    path, output = write_table(tmp_path / "in.csv", [["id", "message"], ["1", "a"]]), tmp_path / "out.csv"
    arguments = ("batch", path, "--questions", questions, *ASK[2:], "--probabilities", "--url", other.url)
    assert tool(*arguments, "--output", output) == 0
    before = output.read_bytes()
    assert (tool(*arguments, *BY_ID, "--output", output), output.read_bytes()) == (0, before)


def test_no_answer_of_a_model_that_came_in_between_is_kept(run, other, tmp_path):
    def swap(request):
        if request["state"] == "b":
            other.description = "second adapter"

    other.fault, messages = swap, {"1": "a", "2": "b", "3": "c"}
    assert run(messages, "out.csv", *BY_ID, "--concurrency", 1) == 3
    other.fault, other.description = lambda request: None, "first adapter"
    assert run(messages, "out.csv", *BY_ID) == 0
    assert_answers(tmp_path / "out.csv", messages)
    other.name = "moved alias"
    assert run(messages | {"4": "d"}, "out.csv", *BY_ID) == 2


def test_failed_rows_are_asked_again_and_never_count_against_the_server(run, other, impatient, tmp_path):
    messages = {str(number): f"text {number}" for number in range(24)}
    for status in (422, 500):
        other.fault = lambda request, status=status: status
        assert run(messages, "out.parquet") == 1
        assert rows_of(tmp_path / "out.parquet")[1]["error"].startswith(f"line 2: HTTP {status}")
    other.fault = lambda request: None
    assert run(messages, "out.parquet") == 0
    assert_answers(tmp_path / "out.parquet", messages)


def test_a_kill_keeps_the_answers_behind_a_slow_row(other, tmp_path):
    messages, released = {str(number): f"text {number}" for number in range(150)}, threading.Event()
    other.fault = lambda request: (released.wait(600) and None) if request["state"] == "text 0" else None
    path, output = write_table(tmp_path / "in.csv", [["id", "message"], *messages.items()]), tmp_path / "out.parquet"
    arguments = ("batch", path, *ASK, "--url", other.url, "--output", output)

    def saved():
        """The store is locked, so this counts in a copy."""
        with contextlib.suppress(FileNotFoundError, sqlite3.DatabaseError):
            for ending in ("", "-wal"):
                shutil.copy(f"{output}.resume.answers{ending}", tmp_path / f"copy{ending}")
            with contextlib.closing(sqlite3.connect(tmp_path / "copy")) as copy:
                return copy.execute("SELECT count(*) FROM outcomes").fetchone() == (149,)

    with subprocess.Popen(list(map(str, [*FAKE_CLI, *arguments])), cwd=ROOT) as process:
        try:
            wait_for(saved, 120)
        finally:
            process.kill()
            released.set()
    assert not output.exists()
    other.requests = []
    assert (tool(*arguments), other.states) == (0, ["text 0"])
    assert_answers(output, messages)


class Counting:
    identity = Identity("counting", "")

    def __init__(self, chance):
        self.chance, self.faults, self.asked = chance, 0.2, []

    async def decide(self, request, failed_before):
        self.asked.append(request.state)
        await asyncio.sleep(0)
        if self.chance.random() < self.faults:
            raise self.chance.choice([RequestFailed] * 4 + [TargetLost])("a passing fault")
        answers = {name: answer_to(request.state, question) for name, question in QUESTIONS.items()}
        return {"model": "counting", "answers": answers}

    async def confirm(self):
        pass


@pytest.mark.parametrize("seed", range(18))
def test_kills_faults_and_edits_never_leave_a_stale_answer_or_ask_for_a_saved_one(tmp_path, monkeypatch, seed):
    """A kill comes before or after any step that changes the disk. The first run appends, where the format can."""
    chance, output, steps_left = random.Random(seed), tmp_path / f"out.{['csv', 'jsonl', 'parquet'][seed % 3]}", 0
    target, messages, saved = Counting(chance), {}, set()

    def deadly(step):
        def count():
            nonlocal steps_left
            if (steps_left := steps_left - 1) == 0:
                raise Killed

        return lambda *arguments: [count(), step(*arguments), count()][1]

    def run(id_column):
        path = write_table(tmp_path / "in.csv", [["id", "message"], *messages.items()])
        source, target.asked = Source(path, InputSettings(questions=[ASK[1]], state_column=["message"])), []
        settings, targets = BatchSettings(output=output, id_column=id_column), contextlib.nullcontext([target])
        return asyncio.run(batch(source, settings, lambda asked: targets, concurrency=3))

    monkeypatch.setattr(os, "fsync", deadly(lambda descriptor: None))
    monkeypatch.setattr(Path, "replace", deadly(Path.replace))
    monkeypatch.setattr(AnswerStore, "add", deadly(AnswerStore.add))
    for turn in range(12):
        messages |= {str(chance.randrange(20)): f"text {chance.randrange(40)}" for _ in range(5)}
        pairs = [pair for pair in messages.items() if pair[0] != "kept" and chance.random() < 0.9]
        messages, steps_left = {"kept": "kept", **dict(chance.sample(pairs, len(pairs)))}, chance.randint(1, 40)
        with contextlib.suppress(Killed, TargetLost):
            run("id" if turn else None)
        assert saved.isdisjoint(target.asked)
        for row in rows_of(output) if output.exists() else []:
            if not row["error"]:
                assert yes_in(row) == answer_to(row["message"], QUESTIONS["refund"])["noul"]
                saved.add(row["message"])
    steps_left = target.faults = 0
    assert run("id").errors == 0 and saved.isdisjoint(target.asked)
    assert_answers(output, messages, "")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_run_in_format_1_goes_on_over_a_newer_export(other, tmp_path, suffix):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    with (folder / "input.csv").open("a") as export:
        export.write("7,added\n")
    arguments = ("batch", folder / "input.csv", "--questions", folder / "questions.json", *ASK[2:], "--url", other.url)
    assert tool(*arguments, *BY_ID, "--output", folder / f"output{suffix}") == 0
    assert sorted(other.states) == ["added", "last", "met a fault", "not reached"]
    assert tool(*arguments, "--output", folder / f"clean{suffix}") == 0
    assert (folder / f"output{suffix}").read_bytes() == (folder / f"clean{suffix}").read_bytes()


def test_the_answers_of_an_unfinished_repair_are_taken_over(run, other, tmp_path):
    messages = {"1": "a", "2": "b", "3": "c"}
    for faults, status in [({"b": 422, "c": 422}, 1), ({"c": 401}, 3)]:
        other.fault = lambda request, faults=faults: faults.get(request["state"])
        assert run(messages, "out.csv", "--concurrency", 1) == status
    other.fault = lambda request: None
    assert (run(messages, "out.csv", *BY_ID), other.states) == (0, ["c"])
    assert_answers(tmp_path / "out.csv", messages)
    assert not list(tmp_path.glob("*draft*"))


@pytest.mark.parametrize(("name", "flags"), [("output.csv", ("--questions", "questions.json")), ("output.jsonl", ())])
def test_a_run_in_format_2_resumes(other, tmp_path, monkeypatch, name, flags):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "stored"))
    arguments = ("batch", "input.jsonl", *flags, "--url", other.url, "--output")
    assert tool(*arguments, name) == 0
    assert sorted(other.states) == ["met a fault", "not reached"]
    assert tool(*arguments, f"clean-{name}") == 0
    assert Path(name).read_bytes() == Path(f"clean-{name}").read_bytes()


@each_format
def test_a_limit_tries_the_first_rows_and_a_later_run_goes_on(run, other, tmp_path, capsys, suffix):
    messages, output = {"1": "a", "2": "b", "3": "c", "4": "d"}, tmp_path / f"out{suffix}"
    for flags, asked, rows in [
        (("--limit", 2), "ab", 2),
        (("--limit", 2), "", 2),
        (("--limit", 3), "c", 3),
        ((), "d", 4),
    ]:
        assert (run(messages, output, *flags), "".join(sorted(other.states))) == (0, asked)
        assert_answers(output, dict(list(messages.items())[:rows]))
        assert ("Only the first" in capsys.readouterr().err) == bool(flags)
    assert run(messages, f"clean{suffix}") == 0
    assert output.read_bytes() == (tmp_path / f"clean{suffix}").read_bytes()


def test_deleting_a_try_starts_again_unless_a_longer_run_was_cut_short(run, other, tmp_path):
    messages, output = {"1": "a", "2": "b", "3": "c"}, tmp_path / "out.csv"
    for _ in range(2):
        output.unlink(missing_ok=True)
        assert (run(messages, output, "--limit", 1), other.states) == (0, ["a"])
    other.fault = lambda request: 401 if request["state"] == "c" else None
    assert run(messages, output, "--concurrency", 1) == 3
    assert run(messages, output, "--limit", 1) == 0
    output.unlink()
    other.fault = lambda request: None
    assert (run(messages, output), other.states) == (0, ["c"])


def test_a_limit_reads_neither_the_rest_of_the_file_nor_its_hash(other, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "in.csv").write_text("id,message\n" + "1,a\n" * 20_000 + '2,"never closed\n')
    arguments = ("batch", path, *ASK, "--url", other.url, "--output", tmp_path / "out.csv")
    with monkeypatch.context() as patch:
        patch.setattr(input_file._Watched, "_read_digest", None)
        assert tool(*arguments, "--limit", 1) == 0
    assert tool(*arguments) == 2 and "line 20002: broken quoting" in capsys.readouterr().err


def test_a_try_goes_on_although_later_rows_name_another_overlay(fake_with_overlays, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [noul_request(), noul_request() | {"model": "legal"}])
    arguments = ("batch", path, "--url", fake_with_overlays.url, "--output", tmp_path / "out.jsonl")
    assert tool(*arguments, "--limit", 1) == tool(*arguments) == 0
    assert [row["response"]["model"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["fev-4b", "legal"]


def test_an_export_that_names_a_further_overlay_needs_another_output(fake_with_overlays, tmp_path, capsys):
    rows = [noul_request() | {"id": 1}, noul_request() | {"id": 2, "model": "legal"}]
    flags = (*BY_ID, "--url", fake_with_overlays.url, "--output", tmp_path / "out.jsonl")
    assert tool("batch", write_jsonl(tmp_path / "in.jsonl", rows[:1]), *flags) == 0
    assert tool("batch", write_jsonl(tmp_path / "in.jsonl", rows), *flags) == 2
    assert "the model changed" in capsys.readouterr().err


@pytest.mark.parametrize("room", [0, 2000, 30_000, 300_000])
def test_a_full_disk_leaves_the_output_as_it_was(other, tmp_path, capsys, room):
    def export(count):
        rows = [[str(number), f"text {number}", os.urandom(50_000).hex()] for number in range(count)]
        return write_table(tmp_path / "in.csv", [["id", "message", "note"], *rows])

    output = tmp_path / "out.parquet"
    arguments = ("batch", export(1), *ASK, *BY_ID, "--url", other.url, "--output", output)
    assert tool(*arguments) == 0
    before, limits = output.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    export(8)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = tool(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, output.read_bytes()) == (2, before)
    assert f"Can't write {output}" in capsys.readouterr().err and not list(tmp_path.glob("*.new"))
    assert (tool(*arguments), read_record(output).rows) == (0, 8)
