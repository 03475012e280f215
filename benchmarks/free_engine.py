"""The real engine process, with a forward pass that costs nothing. vLLM's spawned workers import this module too.

`benchmarks.host` also runs it in older checkouts, so it uses nothing from `benchmarks` or `tests`.
"""

import torch

from fev4b_vllm.engine.child import host, vllm_engine
from fev4b_vllm.vllm_plugin.fev_model import Fev4BForDecision

HIDDEN = torch.zeros(1, 256)  # as wide as the tests' small package


async def skip_self_check(*_: object) -> None:
    """Constant logits would fail it."""


Fev4BForDecision.forward = lambda self, input_ids, positions, **_: HIDDEN.expand(len(input_ids), -1)
vllm_engine.self_check = skip_self_check

if __name__ == "__main__":
    host.main(host.vllm_engine)
