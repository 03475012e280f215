import subprocess
import sys

import pytest

from tests.support.server import REAL


def test_help_and_the_front_end_load_neither_torch_nor_vllm():
    script = (
        "import sys, fev4b_vllm.cli, fev4b_vllm.http.server; from fev4b_vllm import Fev4B;"
        "print({'torch', 'vllm', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
    assert "--tensor-parallel-size" in subprocess.check_output([*REAL, "--help"], text=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give either --model-dir DIR or --model HUB_ID"),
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
