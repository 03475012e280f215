"""The SDK, the conformance suite and the examples."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from typesafe_sdk import AsyncTypeSafeClient, Choice, Noul, Score, TypeSafeAuthenticationError, TypeSafeClient

from fev4b_vllm.http import playground
from tests.support.parity import assert_parity
from tests.support.server import ROOT, Server

EXAMPLE = json.loads((ROOT / "examples/typed-request.json").read_bytes())
QUESTIONS = {
    name: {"noul": Noul, "choice": Choice, "score": Score}[question["type"]](**question)
    for name, question in EXAMPLE["questions"].items()
}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("compression", [False, "zstd"])
def test_the_sdk(real, reference, asynchronous, compression):
    state = EXAMPLE["state"] * 12
    options = {"base_url": real.url, "api_key": "any", "compression": compression}

    async def ask():
        async with AsyncTypeSafeClient(**options) as client:
            return await client.system_one(state, QUESTIONS), await client.models.list()

    if asynchronous:
        response, listing = asyncio.run(ask())
    else:
        with TypeSafeClient(**options) as client:
            response, listing = client.system_one(state, QUESTIONS), client.models.list()
    assert response.raw_http_response.request.headers.get("content-encoding", False) == compression
    assert response.model == listing.models[0].name == "fev-4b"
    assert_parity([response.model_dump()], [reference.probabilities(EXAMPLE | {"state": state})])


def test_the_sdk_with_a_key(keyed_overlay):
    with TypeSafeClient(base_url=keyed_overlay.url, api_key="secret") as client:
        assert client.system_one("hello", QUESTIONS).answers.keys() == QUESTIONS.keys()
    with (
        TypeSafeClient(base_url=keyed_overlay.url, api_key="wrong") as client,
        pytest.raises(TypeSafeAuthenticationError),
    ):
        client.system_one("hello", QUESTIONS)


def test_the_openai_client(real, reference):
    state, instructions = EXAMPLE["state"], "Who handles it?"
    question = {"type": "choice", "instructions": instructions, "choices": [{"value": "billing"}, {"value": "other"}]}
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="any") as client:
        (answer,) = client.decisions.create(model="fev-4b", input=state, questions=[question]).answers
    equivalent = {"type": "choice", "instructions": instructions, "criteria": {"billing": None, "other": None}}
    request = {"state": state, "questions": {"q": equivalent}}
    response = real.decide(request)
    assert {each.value: each.probability for each in answer.probabilities} == response["answers"]["q"]["probabilities"]
    assert_parity([response], [reference.probabilities(request)])


@pytest.mark.parametrize("with_key", [False, True])
def test_jevcompat(real, keyed_overlay, with_key, tmp_path):
    server = keyed_overlay if with_key else real
    key = ["--key", server.key] if server.key else []
    output = run(Path(sys.executable).with_name("jevcompat"), "test", server.url, *key, "--json", tmp_path / "a.json")
    assert "\nconformant to spec 0.1: MUST 32/32" in output
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    declined = {"request.unknown-fields", "semantics.batching", "semantics.question-order"}  # see docs/api.md
    failed = {result["id"] for result in results if result["status"] == "fail"}
    assert "request.unknown-fields" in failed and failed <= declined  # random weights may pass the other two by chance


def test_the_examples(real, reference, package):
    outputs = [
        run("sh", ROOT / "examples/curl.sh", real.url),
        run(sys.executable, ROOT / "examples/sdk.py", real.url),
        run(sys.executable, ROOT / "examples/in_process.py", package),  # it has no main guard
    ]
    assert_parity(map(json.loads, outputs), [reference.probabilities(EXAMPLE)] * 3)


@pytest.mark.slow
def test_a_wheel_serves_outside_the_checkout(package, reference, tmp_path):
    uv = [sys.executable, "-m", "uv"]
    run(*uv, "build", "--out-dir", tmp_path, ROOT)  # the wheel is built from the sdist
    site = tmp_path / "site"
    run(*uv, "pip", "install", "--no-deps", "--python", sys.executable, "--target", site, *tmp_path.glob("*.whl"))
    env = {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", "import fev4b_vllm as f; print(f.__file__)", cwd=tmp_path, env=env).startswith(
        str(site)
    )
    with Server([site / "bin/fev4b-vllm", "serve"], "--model-dir", package, env=env, cwd=tmp_path) as server:
        assert_parity([server.decide(EXAMPLE)], [reference.probabilities(EXAMPLE)])
        for path in playground.FILES:
            assert server.http.get(path).status_code == 200, path
