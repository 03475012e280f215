"""`Fev4B`, with the fake engine. The examples' test runs it on vLLM."""

import asyncio
import math
import os
import select
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
from typesafe_sdk import Noul

from fev4b_vllm import Fev4B, InferenceError, InvalidRequest, StartupError, Unavailable
from fev4b_vllm.logs import shows_progress_bars
from tests.support.parity import random_requests
from tests.support.server import ROOT, is_gone, noul_request, wait_for

pytestmark = pytest.mark.usefixtures("fake_engine")


def test_it_answers_like_the_server_from_threads_and_inside_a_loop(package, fake):
    requests = random_requests(20)
    expected = [fake.decide(request) for request in requests]

    async def inside_a_loop():
        with Fev4B(str(package)) as fev, ThreadPoolExecutor(4) as threads:
            assert fev.decide(requests[0]) == expected[0]
            assert list(threads.map(fev.decide, requests)) == expected
            assert await asyncio.gather(*map(fev.adecide, requests * 100)) == expected * 100  # and none is refused
            assert fev.decide(noul_request() | {"questions": {"q": Noul(instructions="urgent?")}}) == fake.decide(
                noul_request()
            )

    asyncio.run(inside_a_loop())


def test_each_spelling(package, fake):
    request = noul_request({"text": "late"})
    state, questions = request.values()
    with Fev4B(directory=package, device="cuda:0", execution="reference", adaptation_dir=None) as fev:
        responses = [
            fev.decide(request=request),
            fev.decide(state, questions),
            fev.decide(state=state, questions=questions),
            asyncio.run(fev.adecide(state, questions)),
        ]
        with pytest.raises(TypeError, match="not both"):
            fev.decide(state, request=request)
    with Fev4B(model_dir=package, model_alias=["mine"]) as fev:
        responses.append(fev.decide(request | {"model": "mine"}))
    assert responses == [fake.decide(request)] * 5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"enable_prefix_caching": True}, "Unknown keyword: enable_prefix_caching"),
        ({"max_num_seqs": 0}, "max_num_seqs: Input should be greater than or equal to 1"),
        ({"revision": "v1"}, "revision goes with model."),
        ({"model_dir": "."}, "as directory or as model_dir"),
        ({}, '(hf download murabcd/fev-4b --local-dir fev-4b), or use model="murabcd/fev-4b".'),
    ],
)
def test_start_up_errors_name_keywords(tmp_path, keywords, message):
    folder = tmp_path / "models--org--model"
    folder.mkdir()
    with pytest.raises(StartupError) as refusal:
        Fev4B(folder, **keywords)
    assert message in str(refusal.value)
    assert keywords or str(folder) in str(refusal.value)


def test_refusals_name_fields_and_keywords(package):
    with Fev4B(package, max_model_len=512, max_questions=1) as fev:
        for request, cause in [
            (noul_request({"amount": math.nan}), "state.amount: .*finite"),
            (noul_request({"tags": [{1, 2}]}), "state.tags.0: A set"),
            (noul_request(None), "state: "),
            (noul_request("~" * 512), r"max_tokens_exceeded.*512 \(max_model_len\)"),
            ({"state": "", "questions": {"a": Noul(instructions="a"), "b": {"type": "noul"}}}, r"\(max_questions\)"),
            (noul_request() | {"model": "gpt"}, "with model_alias"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                fev.decide(request)


def test_a_notebook_gets_progress_bars(monkeypatch, capsys):
    assert not shows_progress_bars()
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    assert shows_progress_bars()


def test_decide_many_keeps_the_order_with_errors_in_their_places(package, fake, capsys, monkeypatch):
    requests = random_requests(20)
    expected = [fake.decide(request) for request in requests]
    bad = [noul_request(math.nan), noul_request("~" * 20_000), "no request"]
    with Fev4B(package) as fev:
        results = list(fev.decide_many([*requests, *bad, *requests * 30]))
        assert list(fev.decide_many(requests, progress=True)) == expected
        assert "request" not in capsys.readouterr().err  # a log gets no bar
        monkeypatch.setattr("sys.stderr.isatty", lambda: True)
        assert list(fev.decide_many(requests)) == expected
        assert "request" not in capsys.readouterr().err
        assert list(fev.decide_many(requests, progress=True)) == expected
        assert "20/20" in capsys.readouterr().err
        assert list(fev.decide_many(pd.Series(requests))) == expected
        for not_requests in (requests[0], pd.DataFrame(requests)):
            with pytest.raises(TypeError, match="list or generator"):
                fev.decide_many(not_requests)
    assert results[:20] + results[23:] == expected * 31
    assert [error.problems[0]["type"] for error in results[20:23]] == [
        "finite_number",
        "max_tokens_exceeded",
        "model_type",
    ]


def test_decide_many_raises_the_engines_error(package, engine):
    with Fev4B(package) as fev:
        engine.fault("crash")
        with pytest.raises(InferenceError):
            list(fev.decide_many(noul_request() for _ in range(5)))


FORKING = """
import functools, gc, os, signal, sys, time
from fev4b_vllm import Fev4B, Unavailable
from fev4b_vllm.serving import decider
decider.EngineProcess = functools.partial(decider.EngineProcess, module="tests.support.fake_engine")
request = {"state": "s", "questions": {"q": {"type": "noul"}}}

fev = Fev4B(sys.argv[1])
results = fev.decide_many(iter(lambda: request, None))
before = next(results)
for ending in ("exit", "close", "collect"):
    if not os.fork():
        for call in (lambda: fev.decide(request), lambda: fev.decide_many([request]), results.__next__):
            try:
                call()
            except Unavailable as error:
                assert "forked" in str(error)
            else:
                sys.exit(1)
        if ending == "close":
            fev.close()
        if ending == "collect":
            del fev, results
            gc.collect()
        sys.exit(0)
    assert os.wait()[1] == 0
    assert fev.decide(request) == next(results) == before
    assert len(os.listdir(os.environ["TMPDIR"])) == 1

if not os.fork():
    sys.stdin.read()  # it holds copies of the parent's pipes
    os._exit(0)
print("done", flush=True)
time.sleep(600)
"""


def test_a_forked_child_raises_and_leaves_the_parent_alone(package):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        subprocess.Popen(
            [sys.executable, "-c", FORKING, package],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as parent,
    ):
        try:
            assert select.select([parent.stdout], [], [], 60)[0] and parent.stdout.readline() == b"done\n"
            (engine,) = (each for each in psutil.Process(parent.pid).children() if "-m" in each.cmdline())
        finally:
            parent.kill()
        wait_for(lambda: is_gone(engine))  # while the last fork lives on


def test_closing_ends_the_engine_and_fails_what_is_running(package, engine):
    before = set(psutil.Process().children())
    fev = Fev4B(package)
    (child,) = set(psutil.Process().children()) - before
    engine.hold()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(fev.decide, noul_request())
        wait_for(lambda: engine.started)
        fev.close()
        assert isinstance(running.exception(10), Unavailable)
    fev.close()
    assert is_gone(child)
    with pytest.raises(Unavailable, match="closed"):
        fev.decide(noul_request())
