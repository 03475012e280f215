"""The real engine process, with a forward pass that costs nothing.

`benchmarks.host` also runs it in older checkouts, so it uses nothing from `benchmarks` or `tests`.
"""

from typing import Any

from fev4b_vllm.engine.child import host
from fev4b_vllm.settings import EngineSettings


def make_the_model_free() -> None:
    import torch

    from fev4b_vllm.vllm_plugin.fev_model import Fev4BForDecision

    hidden = torch.zeros(1, 256)  # as wide as the tests' small package
    Fev4BForDecision.forward = lambda self, input_ids, positions, **_: hidden.expand(len(input_ids), -1)


async def skip_self_check(*_: object) -> None:
    """Constant logits would fail it."""


def free_engine(model: Any, settings: EngineSettings) -> Any:
    engine = host.vllm_engine(model, settings)  # first, so that its log shows what importing vLLM takes
    from fev4b_vllm.engine.child import vllm_engine

    vllm_engine.self_check = skip_self_check
    make_the_model_free()
    return engine


if __name__ == "__main__":
    host.main(free_engine)
else:  # in a process that vLLM has spawned
    make_the_model_free()
