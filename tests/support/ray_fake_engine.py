"""Each Ray worker imports this first. Its `Fev4B` then gets the fake engine."""

import functools

from fev4b_vllm.serving import decider

decider.EngineProcess = functools.partial(decider.EngineProcess, module="tests.support.fake_engine")
decider.check_requirements = lambda settings: None
