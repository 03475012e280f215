"""Each interface's own time, through real vLLM with a free model: `python -m benchmarks.interfaces TOKENIZER_JSON`."""

import argparse
import functools
import itertools
import json
import os
import random
import re
import subprocess
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import uvloop

from benchmarks.front_end import run_once
from benchmarks.host import free_model
from benchmarks.load import Pool, print_table
from fev4b_vllm import Fev4B
from fev4b_vllm.serving import decider
from tests.support.package import WORDS
from tests.support.server import FAKE, FAKE_CLI, PATIENT, Server, post_bytes

Request = dict[str, Any]

SECONDS = 0.7  # for each cell
VARIANTS = 20  # states of each input. Its questions stay the same, as most callers' do

_drawing = random.Random(0)


def words(count: int) -> str:
    return " ".join(_drawing.choices(WORDS, k=count))


def records(count: int) -> list[dict[str, Any]]:
    return [{"id": index, "note": words(4), "paid": True, "sum": index / 4} for index in range(count)]


def choices(count: int, options: int) -> dict[str, Any]:
    def choice() -> dict[str, Any]:
        return {"type": "choice", "instructions": words(8), "criteria": {f"o{n}": words(2) for n in range(options)}}

    return {f"q{index}": choice() for index in range(count)}


def variants(state: Callable[[], object], questions: dict[str, Any]) -> list[Request]:
    return [{"state": state(), "questions": questions} for _ in range(VARIANTS)]


INPUTS = {
    "short": variants(lambda: words(20), choices(1, 2)),
    "long text": variants(lambda: words(11000), choices(1, 2)),
    "300 JSON records": variants(lambda: records(300), choices(1, 2)),
    "64 questions": variants(lambda: words(200), choices(64, 3)),
    "255 options": variants(lambda: words(20), choices(1, 255)),
    "4 x 255 options": variants(lambda: words(20), choices(4, 255)),
}


def as_openai(request: Request) -> bytes:
    questions = [
        {
            "type": "choice",
            "name": name,
            "instructions": question["instructions"],
            "choices": [{"value": value, "description": text} for value, text in question["criteria"].items()],
        }
        for name, question in request["questions"].items()
    ]
    text = request["state"] if isinstance(request["state"], str) else json.dumps(request["state"])
    body = {"model": "auto", "input": text, "questions": questions}
    return post_bytes(body).replace(b"/v1/systemone", b"/v1/decisions", 1)


async def http_ms(server: Server, messages: list[bytes]) -> float:
    pool = Pool(server.port)
    run = await run_once(pool, itertools.cycle(messages), 1, SECONDS)
    pool.close()
    return run.p50_ms


def ms_each(answer: Callable[[list[Request]], object], requests: list[Request]) -> float:
    """The slope between a few requests and many, which leaves out what a run costs to begin."""

    def seconds(count: int) -> float:
        started = time.perf_counter()
        answer(list(itertools.islice(itertools.cycle(requests), count)))
        return time.perf_counter() - started

    count = max(8 * VARIANTS, 300_000 // len(json.dumps(requests[0])))
    few = seconds(VARIANTS)
    return 1000 * (seconds(VARIANTS + count) - few) / count


def run_batch(folder: Path, url: str, requests: list[Request]) -> None:
    source = folder / f"{time.time_ns()}.jsonl"
    source.write_text("".join(json.dumps(request) + "\n" for request in requests))
    command = [*FAKE_CLI, "batch", source, "--output", f"{source}-out.jsonl", "--url", url]
    subprocess.run(command, check=True, capture_output=True)


def print_start(server: Server, launched: float) -> None:
    lines = re.findall(r"^([\d-]+ [\d:,]+) INFO (.*?)(?: at http.*)?$", server.log, re.MULTILINE)
    marks = [(datetime.fromisoformat(when).timestamp(), text) for when, text in lines]
    marks.insert(0, (launched, "(Python starts)"))
    rows = [[text, end - begin] for (begin, text), (end, _) in itertools.pairwise(marks)]
    print_table(["the start, from this line of the log to the next", "seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="checkpoint/tokenizer.json of the Fev package")
    columns: dict[str, list[Any]] = {}

    def fill(name: str, measure: Callable[[list[Request]], object]) -> None:
        columns[name] = list(map(measure, INPUTS.values()))

    def over_http(server: Server, encode: Callable[[Request], bytes]) -> Callable[[list[Request]], float]:
        return lambda requests: uvloop.run(http_ms(server, list(map(encode, requests))))

    with free_model(parser.parse_args().tokenizer) as (package, env):
        launched = time.time()
        with Server(FAKE, "--model-dir", package, *PATIENT, env=env) as server:
            print_start(server, launched)
            fill("tokens", lambda requests: server.decide(requests[0])["usage"]["input_tokens"])
            fill("/v1/systemone", over_http(server, post_bytes))
            fill("/v1/decisions", over_http(server, as_openai))
            fill("batch --url", functools.partial(ms_each, functools.partial(run_batch, package.parent, server.url)))

        with Server(FAKE, "--model-dir", package, "--question-mode", "separate", *PATIENT, env=env) as server:
            fill("separate mode", over_http(server, post_bytes))

        free = functools.partial(decider.EngineProcess, module=env["ENGINE"])
        with mock.patch.dict(os.environ, env), mock.patch.object(decider, "EngineProcess", free), Fev4B(package) as fev:
            fill("Fev4B.decide", functools.partial(ms_each, lambda requests: list(map(fev.decide, requests))))
            fill("decide_many", functools.partial(ms_each, lambda requests: list(fev.decide_many(requests))))

    print("Milliseconds a request. `batch` and `decide_many` have several under way, and the others one.\n")
    print_table(["input", *columns], [list(row) for row in zip(INPUTS, *columns.values(), strict=True)])


if __name__ == "__main__":
    main()
