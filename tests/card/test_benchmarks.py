"""`benchmarks.first_start` at Fev's full size, and rehearsals of `benchmarks.gpu`. They need the `cuda` extra."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.card.driver import CUDA_WHEEL
from tests.support.server import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CUDA_WHEEL, reason="needs the cuda extra")]

GIB_OF_16_GB, GIB_OF_24_GB = 15, 22


def benchmark(name, *arguments, status=0, **env):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == status, result.stderr
    return result.stdout


def phases(report):
    """Each phase's operations, compilations and peak GiB."""
    rows = re.findall(r"^\| (.+?) \| \d+ \| ([\d,]+) \| (\d+) \| ([\d.]+) \|", report, re.MULTILINE)
    return {name: (int(count.replace(",", "")), int(compiled), float(peak)) for name, count, compiled, peak in rows}


@pytest.mark.parametrize("flags", [[], ["--max-overlays", 32, "--profiling-step"]], ids=["alone", "overlays"])
def test_fev_starts_at_full_length(flags):
    report = benchmark("first_start", "--card-gib", GIB_OF_16_GB, *flags)
    assert report.endswith("fused backend in CUDA graphs, for prompts of up to 16384 tokens.\n")
    operations, compilations, peaks = zip(*phases(report).values(), strict=True)
    assert ("vLLM's profiling step" in phases(report)) == ("Loading an overlay" in phases(report)) == bool(flags)
    assert sum(compilations) == 12  # each function once, whatever lengths and dtypes vLLM and our checks pass
    assert sum(operations) < 4e6 and 8 < min(peaks) < max(peaks) - 1


def test_int8_starts_where_the_bf16_weights_would_not_fit():
    report = benchmark("first_start", "--card-gib", 7.7, "--quantization", "int8", "--max-model-len", 8192)
    assert report.endswith("int8, fused backend in CUDA graphs, for prompts of up to 8192 tokens.\n")
    assert phases(report)["Loading the weights"][2] < 5  # in BF16 they take 7.9 GiB


def test_the_27b_of_v13_starts_at_full_length_on_an_80_gb_card():
    report = benchmark("first_start", "--card-gib", 79, "--model", "v1.3", "--size", "27b")
    assert report.endswith("fused backend in CUDA graphs, for prompts of up to 32768 tokens.\n")


def test_the_27b_needs_int8_for_a_48_gb_card():
    report = benchmark("first_start", "--card-gib", 44.5, "--size", "27b", status=1)
    assert re.search(r"needs at least (49|5\d)\.\d GiB.*--quantization", report)


def test_the_fallback_starts_at_full_length():
    flags = ("--enforce-eager", "--profiling-step", "--overlays", 2)
    report = benchmark("first_start", "--card-gib", GIB_OF_16_GB, *flags)
    assert report.endswith("reference backend, for prompts of up to 16384 tokens.\n")
    assert phases(report)["vLLM's profiling step"][0] < 2e6  # with a sequence for each token, it is over 12 million


def test_a_step_that_outgrows_the_card_fails_the_start(tmp_path):
    """The fault: each token of the profiling step becomes a sequence, for which fla allocates 1 MiB."""
    (tmp_path / "sitecustomize.py").write_text("from fev4b_vllm.backbone import layout; layout.SHORTEST_PROMPT = 1")
    flags = ("--card-gib", GIB_OF_24_GB, "--profiling-step")
    report = benchmark("first_start", *flags, status=1, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert "FAIL: it runs out of memory" in report.splitlines()[-1] and phases(report)["vLLM's profiling step"][2] > 24


@pytest.mark.parametrize("flags", [[], ["--quantization", "int8"]], ids=str)
def test_the_gpu_benchmark_rehearses_the_server(flags):
    report = benchmark("gpu", "--rehearse", "--minutes", 30, *flags)
    assert ("int8, fused backend" in report) == bool(flags)
    assert report.splitlines()[-1].startswith("PASS") and "times our latency" in report
    assert report.count("The server over HTTP, on the fused backend") == report.count("The backends agree") == 2


@pytest.mark.xdist_group("inductor")
@pytest.mark.parametrize("flag", ["--profile", "--backbone"])
def test_the_gpu_benchmark_rehearses_the_backbone(flag, tmp_path_factory):
    """Here Inductor's kernels run too, built for the CPU. The second case finds them in the cache."""
    cache = str(tmp_path_factory.getbasetemp() / "inductor")
    report = benchmark("gpu", "--rehearse", "--minutes", 30, flag, REHEARSAL_CACHE=cache)
    assert report.splitlines()[-1].startswith("PASS") and "vLLM's profiling step" in report
    assert "times our latency" in report and ("One prompt of 70 tokens" in report) == (flag == "--profile")
    assert "With 2 overlays" in report and "of one adapter's throughput" in report


def test_the_gpu_benchmark_stops_in_time():
    assert benchmark("gpu", "--rehearse", "--minutes", 0, status=1).splitlines()[-1].startswith("UNFINISHED")
