"""`fev4b-vllm` with the fake engine in vLLM's place."""

import functools
import sys

from fev4b_vllm import cli, decider

if __name__ == "__main__":
    decider.EngineProcess = functools.partial(decider.EngineProcess, module="tests.support.fake_engine")
    sys.exit(cli.main())
