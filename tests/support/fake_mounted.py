"""`create_app` with the fake engine, mounted in another app under a stock uvicorn. It takes `Server`'s flags."""

import argparse
import functools
import socket

import uvicorn
from fastapi import FastAPI

from fev4b_vllm import Fev4B, create_app
from fev4b_vllm.logs import log_to_stderr
from fev4b_vllm.serving import decider

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-dir")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    decider.EngineProcess = functools.partial(decider.EngineProcess, module="tests.support.fake_engine")
    decider.check_requirements = lambda settings: None
    log_to_stderr()  # a line for each request, as our own server writes
    with Fev4B(arguments.model_dir) as fev, socket.create_server(("127.0.0.1", arguments.port)) as listener:
        app = FastAPI()
        app.mount("/", create_app(fev))
        print(f"Ready at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, access_log=False, timeout_keep_alive=75)).run([listener])
