import asyncio
import contextlib
import errno
import hashlib
import os
import random
import resource
import shutil
from pathlib import Path

import pytest

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.errors import InputError, RequestFailed, TargetLost
from fev4b_vllm.tools.batch import journal as journal_module
from fev4b_vllm.tools.batch.journal import Journal
from fev4b_vllm.tools.batch.record import Record, locked, read_record
from fev4b_vllm.tools.batch.run import batch
from fev4b_vllm.tools.settings import BatchSettings, InputSettings
from fev4b_vllm.tools.source import Source
from tests.support.other_server import answer_to
from tests.support.package import build_overlay
from tests.support.parity import random_requests
from tests.support.server import FAKE_CLI
from tests.support.tools import (
    ASK,
    EXAMPLES,
    QUESTIONS,
    kill_midway,
    read_csv,
    read_jsonl,
    tool,
    write_csv,
    write_jsonl,
    write_parquet,
)

FORMAT_1 = Path(__file__).with_name("format_1")  # written by the release that introduced the format; never changes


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


class Killed(BaseException):
    pass


class Flaky:
    identity = Identity("flaky", "")

    def __init__(self, chance, faults):
        self.chance, self.faults = chance, faults

    async def decide(self, request, failed_before):
        if self.chance.random() < self.faults:
            raise self.chance.choice([RequestFailed] * 9 + [TargetLost])("a passing fault")
        answers = {name: answer_to(request.state, question) for name, question in QUESTIONS.items()}
        return {"model": "flaky", "answers": answers}

    async def confirm(self):
        pass


@pytest.mark.parametrize("seed", range(24))
def test_kills_and_passing_faults_end_in_the_clean_output(tmp_path, monkeypatch, seed):
    """A kill comes before or after any step that changes the disk."""
    chance, suffix, steps_left = random.Random(seed), [".csv", ".jsonl"][seed % 2], 0

    def deadly(step):
        def count():
            nonlocal steps_left
            if (steps_left := steps_left - 1) == 0:
                raise Killed

        def run(*arguments, **options):
            count()
            step(*arguments, **options)
            count()

        return run

    def run(output, faults):
        source = Source(path, InputSettings(questions=[ASK[1]], state_column=["message"]))
        targets = contextlib.nullcontext([Flaky(chance, faults)])
        return asyncio.run(batch(source, BatchSettings(output=output), lambda asked: targets, concurrency=2))

    monkeypatch.setattr(journal_module, "_SAVE_CHARACTERS", 600)
    monkeypatch.setattr(os, "fsync", deadly(lambda descriptor: None))
    monkeypatch.setattr(Path, "replace", deadly(Path.replace))
    messages = [f'{number} "a",\r\nb' if number != 7 else "" for number in range(16)]
    path, output = write_csv(tmp_path / "in.csv", [["id", "message"], *enumerate(messages)]), tmp_path / f"out{suffix}"
    run(tmp_path / f"clean{suffix}", faults=0)

    for _ in range(14):
        steps_left = chance.randint(1, 50)
        with contextlib.suppress(Killed, TargetLost):
            run(output, faults=0.3)
        rows = (read_csv if suffix == ".csv" else read_jsonl)(output) if output.exists() else []
        assert [row["id"] for row in rows] == list(map(str, range(len(rows))))
    steps_left = 0
    record = run(output, faults=0)
    assert (record.rows, record.errors) == (16, 1)
    assert output.read_bytes() == (tmp_path / f"clean{suffix}").read_bytes()
    assert not list(tmp_path.glob("*draft*"))


def test_only_rows_with_an_error_are_asked_again(other, impatient, tmp_path):
    path, output = write_csv(tmp_path / "in.csv", [["message"], ["a"], ["b"], ["c"]]), tmp_path / "out.csv"
    arguments = ("batch", path, *ASK, "--url", other.url, "--output", output)
    other.fault = lambda request: 503 if request["state"] == "b" else None
    assert tool(*arguments) == 1
    assert [row["error"][:16] for row in read_csv(output)] == ["", "line 3: HTTP 503", ""]
    output.chmod(0o600)
    other.fault, other.requests = lambda request: None, []
    assert tool(*arguments) == 0
    assert (other.states, [row["message"] for row in read_csv(output)]) == (["b"], ["a", "b", "c"])
    assert output.stat().st_mode & 0o777 == 0o600


def test_another_reading_replaces_the_rows_that_it_changes(other, tmp_path):
    (path := tmp_path / "in.csv").write_text('message\nfirst\n"b\nc"\n')
    arguments = ("batch", path, *ASK, "--url", other.url, "--output", tmp_path / "out.jsonl")
    for flags, expected in [([], ["b\nc"]), (["--no-quotes"], ['"b', 'c"']), ([], ["b\nc"])]:
        assert tool(*arguments, *flags) == 0
        assert [row["message"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["first", *expected]
    assert other.states.count("first") == 1


def test_an_input_that_is_exported_again_stops_the_run(other, tmp_path, capsys):
    def export(word):
        return write_csv(tmp_path / "in.csv", [["message"], *([f"{word} {number} " * 20] for number in range(120))])

    output = tmp_path / "out.jsonl"
    arguments = ("batch", export("old"), *ASK, "--url", other.url, "--output", output, "--concurrency", 1)
    other.fault = lambda request: (export("new") and None) if len(other.requests) == 30 else None
    assert tool(*arguments) == 2
    assert "changed while it was read. 30 rows are saved" in capsys.readouterr().err
    assert tool(*arguments) == 2
    export("old")
    assert tool(*arguments) == 0
    assert [row["message"] for row in read_jsonl(output)] == [row["message"] for row in read_csv(tmp_path / "in.csv")]


def test_it_refuses_to_resume_after_a_change(fake, start_fake, package, tmp_path, capsys):
    path, output = shutil.copy(EXAMPLES / "messages.csv", tmp_path), tmp_path / "out.csv"
    assert tool("batch", path, *ASK, "--output", output, "--url", fake.url) == 0
    before = output.read_bytes()
    other_input = write_csv(tmp_path / "other.csv", [["message"], ["hello"]])
    overlay = build_overlay(package, tmp_path / "overlay")
    other_adapter = start_fake("--adaptation-dir", overlay, "--served-model-name", "fev-4b")
    for changed, arguments in [
        ("input", (other_input, *ASK, "--url", fake.url)),
        ("questions", (path, *ASK[2:], "--questions", EXAMPLES / "typed-request.json", "--url", fake.url)),
        ("state column", (path, *ASK, "--state-column", "id", "--url", fake.url)),
        ("--probabilities flag", (path, *ASK, "--probabilities", "--url", fake.url)),
        ("model", (path, *ASK, "--url", other_adapter.url)),
        ("model", (path, *ASK, "--url", start_fake("--temperature", 2).url)),
        ("numerics", (path, *ASK, "--url", start_fake("--dtype", "float32").url)),
    ]:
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
        locked(tmp_path / "a.csv"),
        pytest.raises(InputError, match="Another run"),
        locked(tmp_path / "a.csv"),
    ):
        pass


def test_a_half_written_row_in_format_1_is_completed(tmp_path):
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


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_run_in_format_1_resumes(other, tmp_path, suffix):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    arguments = ("batch", folder / "input.csv", "--questions", folder / "questions.json", *ASK[2:], "--url", other.url)
    assert tool(*arguments, "--output", folder / f"output{suffix}") == 0
    assert sorted(other.states) == ["last", "met a fault", "not reached"]
    assert tool(*arguments, "--output", folder / f"clean{suffix}") == 0
    assert (folder / f"output{suffix}").read_bytes() == (folder / f"clean{suffix}").read_bytes()


def test_rows_that_an_earlier_release_misread_are_put_right(fake, tmp_path, capsys):
    """It took a comment for a row, recorded no numerics, and described our own server so."""
    (path := tmp_path / "in.jsonl").write_text('# mine\n{"message": "a"}\n{"message": "b"}\n')
    output = tmp_path / "out.jsonl"
    arguments = ("batch", path, *ASK, "--url", fake.url, "--output", output)
    assert tool(*arguments) == 0
    clean, job = output.read_bytes(), read_record(output).job
    description = job["model"].rpartition(" ")[0]
    assert description == "fev-4b (Fev-4B 0.2.1; adapter: released; questions: joint; fingerprint:"

    output.write_bytes(
        stored := b'{"unreadable": "# mine", "response": null, "error": "1"}\n' + clean.splitlines(True)[0]
    )
    job = {name: job[name] for name in ("input", "questions", "state column", "model")}
    digest = hashlib.sha256(stored).hexdigest()
    record = Record(format="fev4b-batch-1", job=job, size=len(stored), sha256=digest, rows=2, errors=1)
    Path(f"{output}.resume").write_text(record.model_dump_json())
    assert tool(*arguments) == 0
    assert output.read_bytes() == clean
    assert "dtype wasn't recorded" in capsys.readouterr().err


def as_if_saved(output, lines):
    """Makes these lines the output, as a release that read the input differently would have left it."""
    output.write_bytes(stored := b"".join(lines))
    rows = len(lines) - (output.suffix == ".csv")
    changes = {"size": len(stored), "sha256": hashlib.sha256(stored).hexdigest(), "rows": rows, "errors": 0}
    Path(f"{output}.resume").write_text(read_record(output).model_copy(update=changes).model_dump_json())


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_saved_answers_follow_their_rows(other, tmp_path, capsys, suffix):
    """The earlier run spelled a kept value and its name otherwise, left out the empty row, and had one row more.

    It gave no `'` to a text that began with one.
    """
    rows = [["note", "message"], ["new", "a"], [None, None], ["new", "=b\nc"], ["new", "a"], ["new", "'@d"]]
    output = tmp_path / f"out{suffix}"
    arguments = ("batch", write_parquet(tmp_path / "in.parquet", rows), *ASK, "--url", other.url, "--output", output)
    assert tool(*arguments) == 1
    clean = output.read_bytes()
    lines = [line + b"\n" for line in clean.replace(b"b\nc", b"b\0c").split(b"\n")[:-1] if b"is empty" not in line]
    lines = [line.replace(b"\0", b"\n").replace(b"new", b"old").replace(b"note", b"Note") for line in lines]
    as_if_saved(output, [*lines[:-1], lines[-1].replace(b"@d", b"gone"), lines[-1].replace(b"''", b"'")])
    other.requests = []
    assert tool(*arguments) == 1
    assert (other.requests, output.read_bytes()) == ([], clean)
    assert "dropped, as no row now asks the same: 1." in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_saved_answer_is_never_replaced_by_an_error(other, tmp_path, capsys, suffix):
    (path := tmp_path / "in.csv").write_text("message,who\na,Kim\nb\nc,Lee\n")
    output = tmp_path / f"out{suffix}"
    arguments = ("batch", path, *ASK, "--url", other.url, "--output", output)
    assert tool(*arguments, "--pad-rows") == 0
    answered = output.read_bytes()
    assert tool(*arguments) == 0
    assert (output.read_bytes(), len(other.requests)) == (answered, 3)
    assert "now read as errors: 1. They may be wrong. The first is at line 3: Fewer" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_an_answer_that_an_earlier_release_gave_to_a_guarded_text_is_asked_again(other, tmp_path, suffix):
    path = write_csv(tmp_path / "in.csv", [["message"], ["a"], ["@b"], ["c"]])
    assert tool("batch", path, *ASK, "--url", other.url, "--output", tmp_path / "first.csv") == 0
    output = tmp_path / f"out{suffix}"
    arguments = ("batch", tmp_path / "first.csv", *ASK, "--url", other.url, "--output", output)
    assert tool(*arguments) == 0
    record = read_record(output)
    del record.job["formula guards"]
    Path(f"{output}.resume").write_text(record.model_dump_json())
    other.requests = []
    assert (tool(*arguments), tool(*arguments), other.states) == (0, 0, ["@b"])


@pytest.mark.parametrize(("drafted", "asked"), [("abc", "d"), ("ac", "bcd")])
def test_an_earlier_releases_unfinished_repair_goes_on_if_it_has_the_same_rows(other, tmp_path, drafted, asked):
    def run(rows, output):
        path = write_csv(tmp_path / "in.csv", [["message"], *rows])
        return tool("batch", path, *ASK, "--url", other.url, "--concurrency", 1, "--output", output)

    output, draft = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume.draft"
    assert run("abcd", tmp_path / "clean.jsonl") == run(drafted, tmp_path / "part.jsonl") == 0
    other.fault = lambda request: None if request["state"] == "a" else 422
    assert run("abcd", output) == 1
    saved, record = read_record(output), read_record(tmp_path / "part.jsonl")
    record.job = saved.job | {"basis of the draft": saved.sha256 + ' {"encoding":"utf-8"}'}
    shutil.copy(tmp_path / "part.jsonl", draft)
    Path(f"{draft}.resume").write_text(record.model_dump_json())
    other.requests, other.fault = [], lambda request: None
    assert (run("abcd", output), "".join(other.states)) == (0, asked)
    assert output.read_bytes() == (tmp_path / "clean.jsonl").read_bytes()


def test_a_repair_that_read_the_rows_otherwise_is_not_continued(other, tmp_path):
    (path := tmp_path / "in.csv").write_text("message,who\na,Kim\nb\nc,Lee\n")
    arguments = ("batch", path, *ASK, "--url", other.url, "--concurrency", 1, "--output", tmp_path / "out.jsonl")
    for fault, flags, status in [(422, (), 1), (401, ("--pad-rows",), 3), (None, (), 1)]:
        other.fault = lambda request, fault=fault: fault if request["state"] == "c" else None
        assert tool(*arguments, *flags) == status
    assert [bool(row["response"]) for row in read_jsonl(tmp_path / "out.jsonl")] == [True, False, True]


@pytest.mark.parametrize("room", [0, 700, 3000])
def test_a_full_disk_is_named_and_the_run_resumes(other, tmp_path, capsys, monkeypatch, room):
    monkeypatch.setattr(journal_module, "_SAVE_CHARACTERS", 1)
    path = write_csv(tmp_path / "in.csv", [["message"], *([number] for number in range(12))])
    arguments = ("batch", path, *ASK, "--url", other.url, "--output")
    assert tool(*arguments, tmp_path / "clean.jsonl") == 0  # first, so that no .pyc file is written under the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = tool(*arguments, tmp_path / "out.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err
    assert status == 2 and f"Can't write {tmp_path / 'out.jsonl'}" in message
    assert os.strerror(errno.EFBIG) in message and "the same command resumes" in message
    assert tool(*arguments, tmp_path / "out.jsonl") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "clean.jsonl").read_bytes()
