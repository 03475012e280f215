"""What stands in for the fused backend's kernels."""

import dataclasses
import functools
import itertools
import math
import os
import sys
from unittest import mock

import numpy as np
import torch

from fev4b_vllm.backbone import int8, projection
from tests.support.backbone import step
from tests.support.card.device import long_imports, show_triton_a_card
from tests.support.card.graphs import as_launch

ATTENTION_DTYPE = torch.bfloat16

_library = torch.library.Library("aten", "IMPL")


def _flash_attention(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, *_, **options):
    """Under torch's own schema, with the conditions that the CUDA kernel puts on its arguments."""
    assert query.dtype == key.dtype == value.dtype == ATTENTION_DTYPE and query.shape[-1] <= 256
    assert all(each.stride(-1) == 1 and each.stride(0) % 8 == 0 for each in (query, key, value))
    assert cum_seq_q.dtype == cum_seq_k.dtype == torch.int32 and not (dropout_p or options)
    assert cum_seq_q.diff().max() <= max_q and cum_seq_k.diff().max() <= max_k and cum_seq_q[-1] <= len(query)
    assert max_q > 1 or len(query) == len(cum_seq_q) - 1  # it takes that for decoding: one token a sequence
    output = torch.full_like(query, torch.nan)
    group = query.shape[1] // key.shape[1]
    sequences = zip(itertools.pairwise(cum_seq_q.tolist()), itertools.pairwise(cum_seq_k.tolist()), strict=True)
    for (start, end), seen in sequences:
        keys, values = (each[slice(*seen)].float().repeat_interleave(group, 1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) / query.shape[-1] ** 0.5
        if is_causal:
            scores += torch.full_like(scores, -torch.inf).triu(1 + len(keys) - (end - start))
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    return output, *(query.new_empty(0) for _ in range(4))


_library.impl("_flash_attention_forward", _flash_attention, "CPU")


def compile_with(backend):
    """The product's own call of torch.compile, with another backend."""
    from fev4b_vllm.backbone import fused

    compiled = fused._compiled

    @functools.cache
    def with_backend(method):
        with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend)):
            return as_launch(compiled(method))

    fused._compiled = with_backend


def as_on_a_gpu(capability, backend="eager"):
    """fla's kernels are interpreted, and the weights laid out as for CUDA. Call it before Triton is imported."""
    interpret_triton(capability)
    compile_with(backend)
    with_a_gpus_products()


def with_a_gpus_products(patch=setattr):
    def int_mm(x, weight):
        """With the conditions that torch and cuBLAS put on its arguments. Sums of this size are exact in FP64."""
        if not torch.compiler.is_compiling():  # there, asking would fix the length, and each would compile again
            assert x.dtype == weight.dtype == torch.int8 and x.is_contiguous() and weight.T.is_contiguous()
            assert len(x) > 16 and weight.shape[0] % 8 == weight.shape[1] % 8 == 0
        return (x.double() @ weight.double()).int()

    patch(projection, "_onednn_takes", lambda weight: False)
    patch(int8, "product_for", lambda weight: int8.CublasProduct)
    patch(torch, "_int_mm", int_mm)


@long_imports()
def interpret_triton(capability):
    assert "triton" not in sys.modules
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    show_triton_a_card(capability)
    precisions = (*interpreter_builder.options.allowed_dot_input_precisions, "bf16x3")  # it computes all in FP32
    # It would compute each integer sum twice, for an assertion that only its debug mode makes.
    interpreter_builder.options = dataclasses.replace(
        interpreter_builder.options, allowed_dot_input_precisions=precisions, sanitize_overflow=False
    )

    def untuned(self, *args, **kwargs):
        largest = max(self.configs, key=lambda config: sum(config.kwargs.values()))  # the fewest programs
        return self.fn.run(*args, **kwargs, **largest.all_kwargs())

    execute, patch_language, patched = GridExecutor.__call__, interpreter._patch_lang, {}

    def once_a_launch(function):
        """The interpreter would patch Triton's language again at each call that a kernel makes."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def in_fp32(self, *args, **kwargs):
        """The interpreter would do integer arithmetic on the bits of BF16 values."""
        patched.clear()
        kwargs |= dict(zip(self.arg_names, args, strict=False))
        narrow = {name: each for name, each in kwargs.items() if getattr(each, "dtype", None) is torch.bfloat16}
        wide = {name: each.float() for name, each in narrow.items()}
        with np.errstate(all="ignore"):
            execute(self, **kwargs | wide)
        for name, each in narrow.items():
            each.copy_(wide[name])

    Autotuner.run, interpreter._patch_lang = untuned, once_a_launch
    GridExecutor.__call__ = as_launch(in_fp32)

    from fla.ops.common import chunk_delta_h

    def tensor_range(*bounds):
        """Compiled, a loop's variable is a tensor, and this kernel calls a method of it."""
        numbers = (each.handle.data.item() if isinstance(each, tl.tensor) else each for each in bounds)
        return (tl.full([], each, tl.int32) for each in range(*numbers))

    chunk_delta_h.range = tensor_range


def quick_delta_rule(patch=setattr):
    """In fla's place, for tests that need many steps. Like it, this leaves rows outside all sequences undefined."""
    from fev4b_vllm.backbone import fused
    from fev4b_vllm.backbone.reference import ReferenceBackend

    def forward(query, key, value, elapsed, beta, cu_seqlens, *_):
        output = torch.full_like(value, torch.nan)
        for start, end in itertools.pairwise(cu_seqlens.tolist()):
            if end > start:
                chunks = elapsed[0, start:end].split(fused.CHUNK)
                log_decay = torch.cat([each.diff(dim=0, prepend=each[:1] * 0) for each in chunks]) * math.log(2)
                alone = ReferenceBackend(*step([[0] * (end - start)]))
                inputs = (each[0, start:end] for each in (query, key, value))
                output[0, start:end] = alone.delta_rule(*inputs, log_decay, beta[0, start:end])
        return output

    patch(fused, "fla_delta_rule", as_launch(forward))
