"""`fev4b-vllm` with the fake engine in vLLM's place, or with FAULT set, the real one with that fault."""

import functools
import os
import sys

from fev4b_vllm import cli, decider

if __name__ == "__main__":
    module = "tests.support.faulty_host" if "FAULT" in os.environ else "tests.support.fake_engine"
    decider.EngineProcess = functools.partial(decider.EngineProcess, module=module)
    sys.exit(cli.main())
