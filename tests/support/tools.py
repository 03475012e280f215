import csv
import json
import subprocess

from fev4b_vllm import cli
from tests.support.server import ROOT, wait_for

EXAMPLES = ROOT / "examples"
QUESTIONS = json.loads((EXAMPLES / "questions.json").read_bytes())


def tool(*arguments):
    """The exit status of `fev4b-vllm ARGUMENTS`."""
    return cli.main(list(map(str, arguments)))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def kill_midway(command, output, lines):
    """SIGKILL `command` once `output` has that many lines."""
    with subprocess.Popen(list(map(str, command)), cwd=ROOT) as process:
        try:
            wait_for(
                lambda: process.poll() is not None or (output.exists() and output.read_bytes().count(b"\n") >= lines),
                600,
            )
            assert process.poll() is None, "it ended before the kill"
        finally:
            process.kill()
