"""What runs in vLLM's workers. `register` is the `vllm.general_plugins` entry point, which each one calls."""

import multiprocessing
import os

from fev4b_vllm.engine.environment import RAY_VARIABLE, find_checkout
from fev4b_vllm.engine.orphans import ENGINE_VARIABLE, end_group_after
from fev4b_vllm.logs import log_to_stderr

ARCHITECTURE = "Fev4BForDecision"


def register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, Qwen3_5ForCausalLMConfig

    if ENGINE_VARIABLE in os.environ:
        # Given only a name, vLLM's first start would inspect the class in a new process, which imports vLLM again.
        from fev4b_vllm.vllm_plugin.fev_model import Fev4BForDecision

        ModelRegistry.register_model(ARCHITECTURE, Fev4BForDecision)
    elif ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.fev_model:{ARCHITECTURE}")
    # Hooks go by architecture name. This one makes vLLM pass one position a token, not M-RoPE's three.
    MODELS_CONFIG_MAP[ARCHITECTURE] = Qwen3_5ForCausalLMConfig

    if ENGINE_VARIABLE in os.environ and (parent := multiprocessing.parent_process()):
        log_to_stderr()
        end_group_after(parent.join)  # for a `pkill -9` that takes the server and the host at once

    if RAY_VARIABLE in os.environ:
        _prepare_for_ray()


def _prepare_for_ray() -> None:
    import ray

    if not ray.is_initialized():  # the engine, which is about to join the cluster
        # Ray puts our working directory first on its workers' import path, whatever PYTHONSAFEPATH says.
        os.chdir(find_checkout() or "/")
        return
    log_to_stderr()
    # vLLM doesn't pass this variable to Ray's workers, and without it they would probe a public address.
    os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
    if not os.path.isdir(os.environ.get("VLLM_RPC_BASE_PATH", "")):  # only the server's host has the folder
        os.environ.pop("VLLM_RPC_BASE_PATH", None)
