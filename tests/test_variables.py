"""Flags from FEV_* variables."""

import os
import re
import subprocess

import pytest

from fev4b_vllm import cli
from fev4b_vllm.cli.variables import add_variables
from tests.support.server import FAKE, REAL, Server, noul_request
from tests.support.tools import EXAMPLES, read_jsonl, tool

COMMANDS = {"serve": [], "compare": ["in.csv"], "eval": ["in.csv"], "batch": ["in.csv"]}


def settings_from(command, *flags):
    arguments = cli._parser().parse_args([command, *COMMANDS[command], *flags])
    add_variables(arguments)
    return {name: value for name, value in vars(arguments).items() if name in arguments.fields}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_a_variable(command, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        tool(command, "--help")
    flags = re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert len(flags) > 25
    prefix = "FEV_" if command == "serve" else f"FEV_{command.upper()}_"
    for flag in flags:
        monkeypatch.setenv(prefix + flag.upper().replace("-", "_"), "7")
    found = settings_from(command)
    assert found.keys() == {flag.replace("-", "_") for flag in flags}
    assert all(value in ("7", ["7"]) for value in found.values())


def test_a_server_set_up_by_variables_in_a_pod(package):
    variables = {
        "FEV_MODEL_DIR": str(package),
        "FEV_MODEL_ALIAS": "one, two",
        "FEV_NO_PLAYGROUND": "true",
        "FEV_KEEP_LEAN": "0",
        "FEV_TEMPERATURE": "2",
        "FEV_MAX_QUESTIONS": "",
        "FEV_SERVICE_HOST": "10.0.0.1",
        "FEV_PORT_8000_TCP": "tcp://10.0.0.1:8000",
        "FEV_QUEUE_TIMOUT": "1",
    }
    with Server(FAKE, env=variables) as server:
        server.decide(noul_request() | {"model": "two"})
        assert server.http.get("/v1/models").json()["models"][0]["temperature"] == 2
        assert server.http.get("/").status_code == 404
        assert "From the environment: FEV_MODEL_DIR, FEV_MODEL_ALIAS," in server.log
        assert re.findall(r"WARNING (.*)", server.log) == [
            "FEV_QUEUE_TIMOUT sets nothing. Did you mean FEV_QUEUE_TIMEOUT?"
        ]


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ({"FEV_PORT": "tcp://10.0.0.1:8000"}, [], {}),
        ({"FEV_PORT": "81"}, [], {"port": "81"}),
        ({"FEV_PORT": "81"}, ["--port", "82"], {"port": "82"}),
        ({"FEV_MODEL_ALIAS": "a,b"}, ["--model-alias", "c"], {"model_alias": ["c"]}),
        ({"FEV_MODEL": "org/a", "FEV_REVISION": "v1"}, ["--model-dir", "b"], {"model_dir": "b"}),
        ({"FEV_MODEL": "org/a", "FEV_REVISION": "v1"}, ["--revision", "v2"], {"model": "org/a", "revision": "v2"}),
        ({"FEV_EXECUTION": "compiled"}, ["--enforce-eager"], {"enforce_eager": True}),
    ],
)
def test_a_flag_comes_first(monkeypatch, variables, flags, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert settings_from("serve", *flags) == expected


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FEV_PORT", "http", "FEV_PORT: Input should be a valid integer"),
        ("FEV_NO_AUTH", "maybe", "FEV_NO_AUTH: Input should be a valid boolean"),
        ("FEV_LOG_FORMAT", "xml", "FEV_LOG_FORMAT: Input should be 'text' or 'json'"),
        ("FEV_API_KEY_FILE", "", "it is not a file"),
    ],
)
def test_a_bad_variable_stops_the_start(variable, value, message):
    environment = os.environ | {"FEV_MODEL_DIR": ".", "FEV_PORT": "0", variable: value}
    result = subprocess.run(REAL, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr


def test_a_tool_reads_its_own_variables_and_not_the_servers(fake, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FEV_MODEL_DIR", "/no/such/model")
    monkeypatch.setenv("FEV_BATCH_URL", fake.url)
    assert tool("batch", EXAMPLES / "requests.jsonl") == 2
    assert "--output: Field required" in capsys.readouterr().err
    monkeypatch.setenv("FEV_BATCH_OUTPUT", str(tmp_path / "out.jsonl"))
    assert tool("batch", EXAMPLES / "requests.jsonl") == 0
    assert len(read_jsonl(tmp_path / "out.jsonl")) == 4
