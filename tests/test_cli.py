import shutil
import subprocess
import sys

import pytest

from tests.support.server import FAKE, REAL, ROOT, Server, noul_request


def test_help_and_the_front_end_load_neither_torch_nor_vllm():
    script = (
        "import sys, fev4b_vllm.cli, fev4b_vllm.http.server; from fev4b_vllm import Fev4B, create_app;"
        "print({'torch', 'vllm', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
    assert "--tensor-parallel-size" in subprocess.check_output([*REAL, "--help"], text=True)


def test_a_bad_argument_does_not_wait_for_fastapi():
    script = "import sys, fev4b_vllm.cli as cli; print(cli.main(['serve', '--port', 'http']), 'fastapi' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2 False"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give either a folder (--model-dir) or a Hub id (--model)"),
        (["--model-dir", ".", "--device", "mps"], "--device: Write it like cuda:0"),
        (["--model-dir", ".", "--execution", "compiled", "--enforce-eager"], "Give one of them"),
        (["--model-dir", ".", "--device", "cuda:1", "--distributed-executor-backend", "ray"], "Leave --device out"),
        (["--model-dir", ".", "--allowed-origin", "app.example"], "--allowed-origin: Write it like https://"),
        (["--model-dir", ".", "--allowed-origin", "https://app.example/page"], "without a path"),
        (["--model-dir", ".", "--revision", "v1"], "--revision goes with --model"),
        (["--model-dir", ".", "--max-num-seqs", "0"], "--max-num-seqs: Input should be greater"),
        (["--model-dir", ".", "--port", "http"], "--port: Input should be a valid integer"),
        (["--model-dir", ".", "--enable-prefix-caching"], "unrecognized arguments: --enable-prefix-caching"),
        (["--model-dir", ".", "--kv-cache-dtype", "fp8"], "unrecognized arguments: --kv-cache-dtype"),
        (["--model-dir", ".", "--port", "0"], "holds no model"),
    ],
)
def test_bad_arguments_get_one_message(flags, message, tmp_path):
    result = subprocess.run([*REAL, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_speed_benchmark_takes_the_engines_flags():
    assert b"--dtype" in subprocess.check_output([sys.executable, "-m", "benchmarks.speed", "--help"], cwd=ROOT)


def test_the_model_in_the_scripts_folder_is_the_default(package_copy, tmp_path):
    script = shutil.copy(ROOT / "server.py", package_copy)
    elsewhere = subprocess.run(
        [sys.executable, script, "--model-dir", ".", "--port", "0"], cwd=tmp_path, capture_output=True
    )
    assert b"holds no model" in elsewhere.stderr
    with Server([sys.executable, script], cwd=tmp_path, wait="Loading fev-4b") as server:
        assert server.http.get("/v1/models").json()["models"][0]["name"] == "fev-4b"


def test_the_references_command_line(package, fake):
    flags = ("--model-dir", package, "--host", "localhost", "--device", "cuda:1", "--execution", "compiled")
    with Server(FAKE, *flags, env={"CUDA_VISIBLE_DEVICES": "4,6,7"}) as server:
        assert server.children[0].environ()["CUDA_VISIBLE_DEVICES"] == "6"
        assert server.decide(noul_request() | {"model": "fev-4b"}) == fake.decide(noul_request())
