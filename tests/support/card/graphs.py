"""CUDA graphs on a CPU. As on a GPU, a replay repeats the captured launches on the captured tensors, and no Python."""

import contextlib
import functools
from typing import ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_WAITS_FOR_THE_DEVICE = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}
_UNINITIALISED = {"empty", "empty_like", "new_empty", "empty_strided"}


def refuse_waiting(operation):
    if (name := operation.overloadpacket.__name__) in _WAITS_FOR_THE_DEVICE:
        raise RuntimeError(f"{name} is not permitted while a graph is captured")


class Graph(TorchDispatchMode):
    capturing = None
    replayed: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.launches = []

    def capture_begin(self, pool=None):
        Graph.capturing = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.capturing = None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        refuse_waiting(operation)
        return self.record(operation.overloadpacket.__name__, operation, args, kwargs or {})

    def record(self, name, function, args, kwargs):
        with _disable_current_modes():
            result = function(*args, **kwargs)
        self.launches.append((name, function, args, kwargs, result))
        return result

    @torch.inference_mode()
    def replay(self):
        Graph.replayed.append(self)
        for name, function, args, kwargs, captured in self.launches:
            if name in _UNINITIALISED:
                captured.fill_(torch.nan if captured.is_floating_point() else -1)
                continue
            for old, new in zip(tree_leaves(captured), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def as_launch(function):
    """A graph records the call as one launch, and doesn't look inside it."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        graph, Graph.capturing = Graph.capturing, None
        if graph is None:
            return function(*args, **kwargs)
        try:
            with torch.compiler.set_stance("fail_on_recompile"):  # compiling times kernels, which a capture forbids
                return graph.record(function.__name__, function, args, kwargs)
        finally:
            Graph.capturing = graph

    return launch


@contextlib.contextmanager
def _capture(graph, pool=None):
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


def emulate_graphs(patch=setattr):
    patch(torch.cuda, "CUDAGraph", Graph)
    patch(torch.cuda, "graph", _capture)
    patch(torch.cuda, "graph_pool_handle", lambda *_: (0, 1))
