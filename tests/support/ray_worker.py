"""Each Ray worker imports this first. It gets the stand-in card, and reports where it computes."""

import importlib
import json
import os
import sys
from pathlib import Path

importlib.import_module("tests.support.card.host")


def report_after_loading():
    import ray
    from vllm.distributed import get_tp_group
    from vllm.v1.worker.gpu_worker import Worker

    load_model = Worker.load_model

    def reporting(worker, *arguments, **options):
        load_model(worker, *arguments, **options)
        report = {
            "rank": get_tp_group().rank_in_group,
            "ranks": get_tp_group().world_size,
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "environment": dict(os.environ),
            "path": sys.path,
        }
        Path(os.environ["REPORTS"], f"{os.getpid()}.json").write_text(json.dumps(report))

    Worker.load_model = reporting


report_after_loading()
