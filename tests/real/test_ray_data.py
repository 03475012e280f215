"""examples/ray_data.py, on a Ray cluster that has no network but loopback."""

import statistics
import subprocess
import sys

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.parity import MAX_LIMIT, MEAN_LIMIT
from tests.support.ray_cluster import Cluster, isolated
from tests.support.server import ROOT, is_gone, wait_for
from tests.support.tools import EXAMPLES, QUESTIONS, read_csv

pytestmark = pytest.mark.slow

MESSAGES = [row["message"] for row in read_csv(EXAMPLES / "messages.csv")]


@pytest.fixture
def command(package, tmp_path):
    (tmp_path / "in").mkdir()
    for number, part in enumerate([MESSAGES[:5], [*MESSAGES[5:], None]]):
        pyarrow.parquet.write_table(pyarrow.table({"message": part}), tmp_path / f"in/{number}.parquet")
    files = [package, EXAMPLES / "questions.json", tmp_path / "in"]
    return [sys.executable, ROOT / "examples/ray_data.py", *files, "message", tmp_path / "out"]


def engines():
    """The namespace holds only this test's processes."""
    modules = {"fev4b_vllm.engine.child.host", "tests.support.fake_engine"}
    return [each for each in psutil.process_iter(["cmdline"]) if modules & {*(each.info["cmdline"] or ())}]


@isolated
def test_its_answers_are_the_references(command, reference, tmp_path):
    Cluster(tmp_path, {}, preload=None).start_head(gpus=0, cpus=2)
    subprocess.run(command, check=True, timeout=900)
    table = pyarrow.parquet.read_table(tmp_path / "out")
    rows = {row["message"]: row for row in table.to_pylist()}
    assert rows.keys() == {*MESSAGES, None} and len(table) == len(rows)
    assert rows[None]["refund.noul"] is None and "state" in rows[None]["fev_error"]
    differences = []
    for message in MESSAGES:
        topic, refund, urgency = reference.probabilities({"state": message, "questions": QUESTIONS})
        row, topics = rows[message], dict(zip(QUESTIONS["topic"]["criteria"], topic, strict=True))
        assert row["fev_error"] is None and topics[row["topic.choice"]] > max(topic) - MAX_LIMIT
        mean_level = sum(level * probability for level, probability in enumerate(urgency))
        differences += [abs(row["refund.noul"] - refund[1]), abs(row["urgency.score"] - mean_level) / 2]
    assert max(differences) < MAX_LIMIT and statistics.fmean(differences) < MEAN_LIMIT
    wait_for(lambda: not engines(), 60)


@isolated
def test_each_engine_gets_its_actors_gpu_and_ends_with_that_actor(command, engine, tmp_path):
    """Ray only counts the GPUs, and the fake engine needs none."""
    variables = {"CUDA_VISIBLE_DEVICES": "3,5", "FAKE_SPEED": "1"}  # so slow that the job doesn't end
    Cluster(tmp_path, variables, preload="tests.support.ray_fake_engine").start_head(gpus=2, cpus=2)
    with subprocess.Popen(command) as job:
        try:
            wait_for(lambda: len(engines()) == 2, 600)
            first, second = engines()
            assert {each.environ()["CUDA_VISIBLE_DEVICES"] for each in (first, second)} == {"3", "5"}
            first.parent().kill()
            wait_for(lambda: is_gone(first), 60)
            assert not is_gone(second)
        finally:
            job.kill()
    wait_for(lambda: not engines(), 120)
