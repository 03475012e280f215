"""The memory of a step, counted on meta tensors."""

import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from fev4b_vllm.backbone import fast, plain
from tests.support.backbone import step


def measured_step_bytes(backbone, tokens, core):
    """For one prompt. Nothing is fused, so for the fast core this is an upper bound."""
    with (
        mock.patch.object(fast, "_compiled", lambda method: method),
        mock.patch.object(JITFunction, "run", lambda *_, **__: None),
        mock.patch.object(Autotuner, "run", lambda *_, **__: None),
        mock.patch.object(plain, "host_boundaries", lambda *_: [0, tokens]),
        mock.patch.object(fast, "host_boundaries", lambda *_: [0, tokens]),
        _PeakMemory() as memory,
    ):
        backbone(*step([[0] * tokens], device="meta"), core)
    return memory.peak


class _PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside it take at one time."""

    def __init__(self):
        super().__init__()
        self.alive = {}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def _storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
