"""Tensors that have a size but no data, so that a model of any size runs in moments, and its memory can be counted.

Operations on floats and on INT8 only allocate their results, in pages that nothing ever touches. Other integers and
booleans are computed as usual. So ids, positions and masks are real, and so is every shape that follows from them.
"""

import functools
import mmap
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.card.graphs import refuse_waiting

_BLOCK = 512  # CUDA's allocator rounds every size up to this
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_VIEW, _REAL = object(), object()  # plans for the operations that run as usual
_NORESERVE = 0x4000  # Linux's MAP_NORESERVE

# All hollow tensors lie at the start of these pages. Pages of their own would cost two system calls for each.
_PAGES = mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE | _NORESERVE)


class _New(NamedTuple):
    """The plan for one new tensor."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    shared_elements: int  # the size of its storage in `_PAGES`, or 0 if it needs memory of its own


class Hollow(TorchDispatchMode):
    """Counts the operations inside it, and the bytes of the tensors that they make."""

    def __init__(self):
        super().__init__()
        self.operations = 0
        self.live_bytes = 0
        self.graph_bytes = 0  # all CUDA graphs share one pool, which keeps the most that any capture needed
        self.peak_bytes = 0  # of both together
        self.capturing = False
        self._captured_bytes = 0
        self._storages = {}
        self._plans = {}

    @classmethod
    def ignore_compile_internals(cls):
        """Or torch.compile would refuse to run inside this mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        """torch would enter `torch.compiler.disable` for each operation. Marking the code once is far cheaper."""
        skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)
        return False

    def reset_peak(self):
        self.peak_bytes = self.live_bytes + self.graph_bytes

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.operations += 1
        if self.capturing:
            refuse_waiting(operation)
        inputs = []
        signature = id(operation), _described(args, inputs), _described(kwargs, inputs) if kwargs else None
        if (plan := self._plans.get(signature)) is None:
            plan = self._plans[signature] = _plan(operation, args, kwargs) if any(map(_is_hollow, inputs)) else _REAL
        if plan is _VIEW:
            return operation(*args, **kwargs)
        if plan is not _REAL:
            return self._allocate(plan, inputs)
        result = operation(*args, **kwargs)
        given = {each.untyped_storage()._cdata for each in inputs}
        for each in _tensors_in(result):
            if each.untyped_storage()._cdata not in given:
                self._count(each)
        return result

    def _allocate(self, plan, inputs):
        if isinstance(plan, int):
            return inputs[plan]
        if isinstance(plan, _New):
            shape, stride, dtype, elements = plan
            if elements:
                return self._count(torch.frombuffer(_PAGES, dtype=dtype, count=elements).as_strided_(shape, stride))
            return self._count(torch.empty_strided(shape, stride, dtype=dtype, device="cpu"))
        return plan and type(plan)([self._allocate(each, inputs) for each in plan])

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        size, key, captured = -(-storage.nbytes() // _BLOCK) * _BLOCK, storage._cdata, self.capturing

        def change(by):
            if captured:
                self._captured_bytes += by
                self.graph_bytes = max(self.graph_bytes, self._captured_bytes)
            else:
                self.live_bytes += by

        def freed(_):
            del self._storages[key]
            change(-size)

        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, freed)
            change(size)
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + self.graph_bytes)
        return tensor


def _is_hollow(tensor):
    return tensor.dtype.is_floating_point or tensor.dtype == torch.int8


def _described(value, tensors):
    """All of `value` that can affect a result's shape. Its tensors are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_described(each, tensors) for each in value])
    if isinstance(value, dict):
        return tuple(value), _described(list(value.values()), tensors)
    return type(value), value


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _plan(operation, args, kwargs):
    """What the operation returns: a `_New` for each new result, and an index for an input that it overwrites."""
    if torch.Tag.inplace_view in operation.tags or operation.overloadpacket.__name__ in ("item", "_local_scalar_dense"):
        return _REAL
    inputs = []

    def on_meta(value):
        if isinstance(value, Tensor):
            storage = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device="meta")
            inputs.append(storage.as_strided(value.shape, value.stride(), value.storage_offset()))
            return inputs[-1]
        if isinstance(value, list | tuple):
            return type(value)(map(on_meta, value))
        return torch.device("meta") if isinstance(value, torch.device) else value

    result = operation(*on_meta(args), **{name: on_meta(value) for name, value in kwargs.items()})
    storages = [each.untyped_storage()._cdata for each in inputs]
    aliased = [each for each in _tensors_in(result) if each.untyped_storage()._cdata in storages]
    if aliased and operation._schema.is_mutable:
        return storages.index(result.untyped_storage()._cdata)
    return _VIEW if aliased else _to_allocate(result)


def _to_allocate(result):
    if not isinstance(result, Tensor):
        return result and type(result)(map(_to_allocate, result))
    span = 1 + sum((size - 1) * stride for size, stride in zip(result.shape, result.stride(), strict=True))
    return _New(result.shape, result.stride(), result.dtype, span if result.numel() and _is_hollow(result) else 0)


def hollow_kernels(hollow, patch=setattr):
    """Triton's launches are counted, and held to CUDA's limits on a grid. Floats claim to be on the card."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    def launch(kernel, *args, grid, warmup, **kwargs):
        hollow.operations += 1
        sizes = grid(kwargs | dict(zip(kernel.arg_names, args, strict=False))) if callable(grid) else grid
        if any(size > limit for size, limit in zip(sizes, _GRID_LIMITS, strict=False)):
            raise RuntimeError(f"CUDA would refuse the grid {sizes} of {kernel.__name__}")

    patch(JITFunction, "run", launch)
    patch(Autotuner, "run", lambda self, *a, **k: self.fn.run(*a, **k, **self.configs[0].all_kwargs()))
    patch(Tensor, "is_cpu", property(lambda tensor: not _is_hollow(tensor)))
    # Dynamo's guards and recompilations are real. Nothing is fused, so temporaries count that a GPU never holds.
    patch(torch, "compile", functools.partial(torch.compile, backend="eager"))


def hollow_graphs(hollow):
    """A capture runs the step once, in the graphs' pool. A replay is one launch."""

    class Graph:
        def capture_begin(self, pool=None):
            hollow.capturing = True
            self._stance = torch.compiler.set_stance("fail_on_recompile")  # compiling waits for the device

        def capture_end(self):
            self._stance.__exit__(None, None, None)
            hollow.capturing = False

        def replay(self):
            hollow.operations += 1

    torch.cuda.CUDAGraph = Graph
