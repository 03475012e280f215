"""From parsed flags to a running server."""

import argparse

from fev4b_vllm.cli.flags import given, read_flags
from fev4b_vllm.model.locate import holds_a_model
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.settings import EngineSettings, HttpSettings, ModelSettings, QueueSettings


def run_serve(arguments: argparse.Namespace) -> int:
    names_a_model = given(ModelSettings, arguments).keys() & {"model", "model_dir"}
    if not names_a_model and arguments.script_folder and holds_a_model(arguments.script_folder):
        arguments.model_dir = arguments.script_folder
    model = read_flags(ModelSettings, arguments)
    engine = read_flags(EngineSettings, arguments)
    queue = read_flags(QueueSettings, arguments)
    http = read_flags(HttpSettings, arguments)
    from fev4b_vllm.http.server import serve  # here, so that a bad argument doesn't wait for FastAPI to load

    serve(http, queue, lambda: Decider.load(model, engine, queue))
    return 0
