import asyncio
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import TargetLost
from fev4b_vllm.tools import client
from fev4b_vllm.tools.batch import journal
from fev4b_vllm.tools.client import key_variable
from fev4b_vllm.tools.remote import remote
from tests.support.other_server import answer_to
from tests.support.parity import random_requests
from tests.support.server import FAKE_CLI, ROOT, noul_request, wait_for
from tests.support.tools import EXAMPLES, read_jsonl, tool, write_jsonl


def numbered(tmp_path, count):
    rows = [noul_request(str(number)) | {"labels": {"q": True}} for number in range(count)]
    return write_jsonl(tmp_path / "in.jsonl", rows)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "drop"])
def test_a_passing_fault_is_tried_again(other, impatient, tmp_path, fault):
    other.fault = lambda request: fault if other.states.count(request["state"]) < 3 else None
    assert tool("batch", numbered(tmp_path, 3), "--output", tmp_path / "out.jsonl", "--url", other.url) == 0
    assert Counter(other.states) == dict.fromkeys("012", 3)


def test_all_calls_return_a_load_balancers_cookie(other, tmp_path):
    assert tool("batch", numbered(tmp_path, 8), "--output", tmp_path / "out.jsonl", "--url", other.url) == 0
    assert other.cookies == {"replica=1"}


def test_a_suspended_run_fails_no_row(start_fake, tmp_path):
    """It sleeps until the server has closed its connections."""
    server, output = start_fake("--read-timeout", 0.2, env={"FAKE_SPEED": "12000"}), tmp_path / "out.jsonl"
    command = [*FAKE_CLI, "batch", numbered(tmp_path, 100), "--output", output, "--url", server.url]
    with subprocess.Popen(command, cwd=ROOT) as process:
        wait_for(lambda: "status=200" in server.log)
        process.send_signal(signal.SIGSTOP)
        with server.connect(b"POST") as idle:
            idle.recv(1)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 0
    assert [row["state"] for row in read_jsonl(output)] == list(map(str, range(100)))


@pytest.mark.parametrize(("fault", "most_rows"), [(500, 20), (429, 0), (401, 0), (302, 0)])
def test_a_server_that_fails_everything_stops_the_run(other, impatient, tmp_path, fault, most_rows):
    other.fault, output = lambda request: fault, tmp_path / "out.jsonl"
    arguments = ("batch", numbered(tmp_path, 40), "--output", output, "--url", other.url, "--concurrency", 1)
    assert tool(*arguments) == 3
    assert len(read_jsonl(output)) == most_rows
    other.fault = lambda request: None
    assert tool(*arguments) == 0


def test_many_rows_that_always_fail_hold_up_no_others(other, impatient, tmp_path):
    other.fault, output = lambda request: 500 if int(request["state"]) < 45 else None, tmp_path / "out.jsonl"
    arguments = ("batch", numbered(tmp_path, 50), "--output", output, "--url", other.url, "--concurrency", 1)
    assert [tool(*arguments) for _ in range(3)] == [3, 3, 1]
    assert [bool(row["error"]) for row in read_jsonl(output)] == [True] * 45 + [False] * 5


def test_a_500_for_one_row_is_that_rows_error(start_fake, engine, impatient, tmp_path):
    engine.fault("nan_if_long")
    path = write_jsonl(tmp_path / "in.jsonl", map(noul_request, ["a", "~" * 600, "b"]))
    assert tool("batch", path, "--output", tmp_path / "out.jsonl", "--url", start_fake().url) == 1
    assert [bool(row["error"]) for row in read_jsonl(tmp_path / "out.jsonl")] == [False, True, False]


def test_a_lost_server_stops_the_run_and_fails_no_row(start_fake, tmp_path):
    path, output = write_jsonl(tmp_path / "in.jsonl", random_requests(200)), tmp_path / "out.jsonl"
    server = start_fake(env={"FAKE_SPEED": "12000"})
    with subprocess.Popen([*FAKE_CLI, "batch", path, "--output", output, "--url", server.url], cwd=ROOT) as process:
        wait_for(lambda: output.exists() and output.stat().st_size)
        server.children[0].kill()
        assert process.wait(60) == 3
    assert tool("batch", path, "--output", output, "--url", start_fake().url) == 0
    assert [row["state"] for row in read_jsonl(output)] == [row["state"] for row in read_jsonl(path)]


def test_an_unknown_model_name_stops_the_run(fake, tmp_path, capsys):
    flags = ("--output", tmp_path / "out.jsonl", "--url", fake.url, "--model", "other")
    assert tool("batch", EXAMPLES / "requests.jsonl", *flags) == 3
    assert "Unknown model" in capsys.readouterr().err


def test_a_full_server_is_waited_for(start_fake, tmp_path):
    server = start_fake("--max-queued-requests", 1, env={"FAKE_SPEED": "5000"})
    path = write_jsonl(tmp_path / "in.jsonl", random_requests(40))
    assert tool("batch", path, "--output", tmp_path / "out.jsonl", "--url", server.url) == 0
    assert "status=429" in server.log


def test_the_tools_mark_their_requests_as_bulk(other, tmp_path):
    rows = numbered(tmp_path, 2)
    for command in (["batch", "--output", tmp_path / "out.jsonl"], ["eval"], ["compare", "--against", other.url]):
        other.classes.clear()
        assert tool(*command, rows, "--url", other.url) == 0
        assert other.classes == {"bulk"}


@pytest.mark.parametrize(("engine_dies", "status"), [(False, 0), (True, 3)])
def test_a_job_waits_behind_anothers_work_while_the_server_lives(
    start_fake, engine, impatient, tmp_path, engine_dies, status
):
    server, output = start_fake("--max-queued-requests", 1), tmp_path / "out.jsonl"
    engine.hold()
    with server.begin(noul_request() | {"priority": 1}), ThreadPoolExecutor() as threads:
        server.wait_accepted(1)
        flags = ("--output", output, "--url", server.url, "--concurrency", 1)
        job = threads.submit(tool, "batch", numbered(tmp_path, 2), *flags)
        try:
            wait_for(lambda: server.log.count("status=429") > 8 or job.done())
            assert not job.done()
            if engine_dies:
                server.children[0].kill()
        finally:
            engine.release()
        assert job.result(60) == status


def test_a_draining_server_gives_no_row_an_error(start_fake, engine, impatient, tmp_path):
    server, output = start_fake(), tmp_path / "out.jsonl"
    engine.hold()
    with server.begin(noul_request()):
        server.wait_accepted(1)
        server.process.terminate()
        wait_for(lambda: "Draining" in server.log)
        assert tool("batch", numbered(tmp_path, 3), "--output", output, "--url", server.url) == 3
    assert output.read_text() == ""


def test_after_a_full_queue_fewer_rows_are_sent_and_the_oldest_first(monkeypatch):
    """The server holds three rows, answers them in turn, and refuses any more."""
    held, answered, refused = [], [], []

    async def send_once(self, path, body):
        if len(held) == 3:
            refused.append(body["row"])
            return client.Reply(429, {"x-fev-class": "bulk", "retry-after-ms": "1"}, None, "")
        held.append(body["row"])
        self._in_flight.add(body["row"])
        while held[0] != body["row"]:
            await asyncio.sleep(0)
        await asyncio.sleep(0.005)
        self._in_flight.remove(body["row"])
        answered.append(held.pop(0))
        return client.Reply(200, {}, {}, "")

    async def job():
        sender, rows = client.Client("http://127.0.0.1:1", "FEV_API_KEY"), iter(range(60))

        async def work():
            for row in rows:
                await sender.send("/", {"row": row})

        await asyncio.gather(*(work() for _ in range(16)))

    monkeypatch.setattr(client.Client, "_send_once", send_once)
    asyncio.run(job())
    assert len(answered) == 60 and len(refused) < 80
    assert max(abs(row - place) for place, row in enumerate(answered)) <= 4


def test_429s_are_waited_out_behind_one_slow_row_of_our_own(other, impatient, tmp_path):
    def full_until_it_has_refused_often(request):
        if request["state"] == "0":
            wait_for(lambda: len(other.requests) > 20)
        return 429 if len(other.requests) <= 20 else None

    other.fault = full_until_it_has_refused_often
    assert tool("batch", numbered(tmp_path, 2), "--output", tmp_path / "out.jsonl", "--url", other.url) == 0


def test_a_server_that_still_loads_has_no_identity_yet(start_fake, engine, impatient, tmp_path, capsys):
    engine.hold()
    url = start_fake(wait="Loading").url
    wait_for(lambda: httpx.get(f"{url}/v1/models").is_success)
    assert tool("batch", numbered(tmp_path, 1), "--output", tmp_path / "out.jsonl", "--url", url) == 3
    assert "still loading" in capsys.readouterr().err


def test_our_server_restarted_with_other_numerics_gives_no_answer(start_fake):
    first = start_fake()

    async def ask_across_a_restart():
        async with remote(first.url, [None], "FEV_API_KEY", []) as [target]:
            await target.decide(validate_request(noul_request()))
            first.__exit__()
            start_fake("--port", first.port, "--dtype", "float32")
            with pytest.raises(TargetLost, match=r"model changed during the run. It was fev-4b .* in bfloat16"):
                await target.decide(validate_request(noul_request()))
            await target.confirm()  # the first answer stands

    asyncio.run(ask_across_a_restart())


@pytest.mark.parametrize("what", ["description", "name"])
def test_another_servers_change_of_model_mixes_nothing(other, tmp_path, monkeypatch, capsys, what):
    monkeypatch.setattr(journal, "_SAVE_CHARACTERS", 1000)
    path, output, before = numbered(tmp_path, 40), tmp_path / "out.jsonl", getattr(other, what)
    other.fault = lambda request: setattr(other, what, "second") if request["state"] == "30" else None
    arguments = ("batch", path, "--output", output, "--url", other.url, "--concurrency", 1)
    assert tool(*arguments) == 3
    assert "model changed" in capsys.readouterr().err
    assert 20 <= len(read_jsonl(output)) <= 30
    assert tool(*arguments) == 2

    for command in (["eval"], ["compare", "--against", other.url]):
        setattr(other, what, before)
        assert tool(*command, path, "--url", other.url) == 3
    setattr(other, what, before)
    other.fault = lambda request: None
    assert tool(*arguments) == 0
    expected = [answer_to(str(number), {"type": "noul"}, "first adapter") for number in range(40)]
    assert [row["response"]["answers"]["q"] for row in read_jsonl(output)] == expected


def test_the_paid_services_key_goes_to_no_other_server(other, monkeypatch):
    monkeypatch.setenv("TYPESAFE_API_KEY", "paid")
    monkeypatch.delenv("FEV_API_KEY", raising=False)
    assert tool("compare", EXAMPLES / "requests.jsonl", "--url", other.url, "--against", other.url) == 0
    assert other.keys == {None}


@pytest.mark.parametrize("own", ["FEV_API_KEY", "FEV_AGAINST_API_KEY"])
def test_which_address_is_the_paid_service(monkeypatch, own):
    """Only the choice of a variable: nothing is sent."""
    monkeypatch.setenv("TYPESAFE_API_KEY", "paid")
    monkeypatch.setenv(own, "own")
    host = "api.typesafe.ai"
    for url in (f"https://{host}", f"HTTPS://{host.upper()}:443/"):
        assert key_variable(httpx.URL(url), own) == "TYPESAFE_API_KEY"
    for url in (f"http://{host}", f"https://{host}.test", f"https://{host}@a.test", f"https://a.test/{host}"):
        assert key_variable(httpx.URL(url), own) == own
    monkeypatch.delenv("TYPESAFE_API_KEY")
    assert key_variable(httpx.URL(f"https://{host}"), own) == own
