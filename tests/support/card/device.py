"""What torch and Triton are told when they ask about the card."""

import contextlib
import gc
from types import SimpleNamespace

import torch

from tests.support.card.graphs import emulate_graphs

NAME = "Stand-in card"
SHARED_MEMORY = {(8, 6): 101376, (9, 0): 232448}  # bytes that one block may use


def returning(value=None):
    return lambda *args, **kwargs: value


@contextlib.contextmanager
def long_imports():
    """They make many lasting objects, which each full collection would walk again."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


class Stream:
    """Or an event: on a CPU, all work is done when its call returns."""

    cuda_stream = 0
    __init__ = wait_stream = wait_event = record = wait = synchronize = returning()
    query = returning(True)


def show_torch_a_card(capability, memory):
    properties = SimpleNamespace(name=NAME, total_memory=memory, multi_processor_count=80, is_integrated=False)
    properties.major, properties.minor = capability
    properties.shared_memory_per_block = properties.shared_memory_per_block_optin = SHARED_MEMORY[capability]
    answers = {
        "device_count": 2,
        "get_device_name": NAME,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "mem_get_info": (memory, memory),
        "get_memory_info": (memory, memory),
        "current_stream": Stream(),
        "memory_stats": {},
        "is_current_stream_capturing": False,
        "stream": contextlib.nullcontext(),
        "device_index": contextlib.nullcontext(),
        "is_available": False,  # or Dynamo would save the card's random state
    }
    answers |= dict.fromkeys(["memory_reserved", "max_memory_reserved", "max_memory_allocated"], 0)
    answers |= dict.fromkeys(["current_device", "current_device_index"], 0)
    answers |= dict.fromkeys(["set_device", "set_device_index", "set_stream", "synchronize", "manual_seed_all"])
    answers |= dict.fromkeys(["empty_cache", "empty_host_cache", "reset_peak_memory_stats"])
    for module in (torch.cuda, torch.accelerator):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, returning(answer))
    torch.cuda.Stream = torch.cuda.Event = Stream
    emulate_graphs()


def show_triton_a_card(capability):
    """fla chooses its kernels' variants by this, when it is imported."""
    import triton
    from triton.backends.compiler import GPUTarget

    major, minor = capability
    properties = {"max_shared_mem": SHARED_MEMORY[capability], "multiprocessor_count": 80}
    driver = SimpleNamespace(
        get_current_target=returning(GPUTarget("cuda", 10 * major + minor, 32)),
        get_current_device=returning(0),
        get_current_stream=returning(0),
        get_benchmarker=returning(),
        utils=SimpleNamespace(get_device_properties=returning(properties)),
    )
    triton.backends.backends["nvidia"].driver.is_active = returning(True)
    triton.runtime.driver.set_active(driver)
