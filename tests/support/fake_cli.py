"""`fev4b-vllm` with the module that ENGINE names as its engine process: by default, the fake one."""

import functools
import os
import sys

from fev4b_vllm import cli
from fev4b_vllm.serving import decider

if __name__ == "__main__":
    module = os.environ.get("ENGINE", "tests.support.fake_engine")
    decider.EngineProcess = functools.partial(decider.EngineProcess, module=module)
    if "ENGINE" not in os.environ:
        decider.check_requirements = lambda settings: None  # the fake engine runs on any --device
    sys.exit(cli.main())
