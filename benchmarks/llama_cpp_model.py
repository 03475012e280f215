"""llama.cpp as a peer: a model of random weights in a given Qwen3.5 shape, and its prefill."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from llama_cpp import _internals as llama
from llama_cpp import llama_backend_init, llama_context_default_params, llama_model_default_params
from llama_cpp._logger import set_verbose

from tests.support.package import tensor_shapes

LONGEST_PROMPT = 2048


def write_gguf(path: Path, config: Mapping[str, Any], precision: str) -> None:
    """`config` is transformers' text config."""
    kind, rng = gguf.GGMLQuantizationType[precision], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen35")
    _write_sizes(writer, config)

    @functools.cache  # layers may hold equal values, since each still gets memory of its own
    def matrix(*shape: int) -> np.ndarray:
        return gguf.quantize(rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32), kind)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config["num_hidden_layers"])
    for ours, shape in tensor_shapes(config).items():
        name = names.get_name("model." + ours.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        if len(shape) == 2:
            writer.add_tensor(name, matrix(*shape), raw_dtype=kind)
        elif len(shape) == 3:
            writer.add_tensor(name, rng.normal(0, 0.5, shape)[:, 0].astype(np.float32))
        else:
            writer.add_tensor(name, np.full(shape, -0.1 if ours.endswith("A_log") else 1, np.float32))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


def _write_sizes(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    rope = config["rope_parameters"]
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


class Prefill:
    """Each prompt is one batch, from an empty cache, with logits for its last token alone."""

    def __init__(self, path: Path, threads: int) -> None:
        set_verbose(False)
        llama_backend_init()
        self._model = llama.LlamaModel(path_model=str(path), params=llama_model_default_params(), verbose=False)
        sizes = llama_context_default_params()
        sizes.n_ctx, sizes.n_batch, sizes.n_ubatch = [LONGEST_PROMPT] * 3
        sizes.n_threads, sizes.n_threads_batch = threads, threads
        self._context = llama.LlamaContext(model=self._model, params=sizes, verbose=False)
        self._batch = llama.LlamaBatch(n_tokens=LONGEST_PROMPT, embd=0, n_seq_max=1, verbose=False)

    def __call__(self, token_ids: list[int]) -> float:
        self._context.kv_cache_clear()
        self._batch.set_batch(token_ids, n_past=0, logits_all=False)
        self._context.decode(self._batch)
        return float(self._context.get_logits()[0])  # this waits for the result
