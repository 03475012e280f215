"""vLLM's engine arguments for prefill-only work."""

from vllm.config import CompilationConfig, KernelConfig, PassConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.engine.child.families import ModelFamily
from fev4b_vllm.engine.child.hardware import Device
from fev4b_vllm.engine.child.local_client import runs_locally
from fev4b_vllm.engine.child.memory import Lengths
from fev4b_vllm.model.spec import Model
from fev4b_vllm.settings import EngineSettings


def engine_arguments(
    model: Model, family: ModelFamily, lengths: Lengths, settings: EngineSettings, device: Device
) -> AsyncEngineArgs:
    # vLLM's own sizes suit decoding, and end at twice --max-num-seqs.
    graph_sizes = [size for size in BUCKETS if size <= lengths.step] if device.is_gpu and not family.eager else None
    return AsyncEngineArgs(
        model=str(model.weights_dir),
        config_format="hf",
        load_format="safetensors",
        skip_tokenizer_init=True,
        runner="pooling",
        convert="none",
        dtype=family.dtype,
        max_model_len=lengths.prompt,
        max_num_batched_tokens=lengths.step,
        max_num_seqs=min(settings.max_num_seqs, lengths.step),  # vLLM refuses more prompts than tokens
        enable_chunked_prefill=False,
        enable_prefix_caching=False,
        # The host prepares a step while the GPU runs the one before. It is off for a chat model, whose cache holds one
        # step, and for a separate EngineCore process, which would sleep for 1 ms after each step with no successor.
        async_scheduling=family.fused_backend and runs_locally(settings),
        gpu_memory_utilization=0.01,  # with the cache's size given, this only sets how much must be free at start
        tensor_parallel_size=settings.tensor_parallel_size,
        data_parallel_size=settings.data_parallel_size,
        distributed_executor_backend=settings.distributed_executor_backend,
        worker_extension_cls="fev4b_vllm.vllm_plugin.worker.Checks",
        enforce_eager=family.eager,
        cudagraph_capture_sizes=graph_sizes,
        # The JIT warm-up spends minutes on samplers that we never call. FlashInfer's autotuning and its fused
        # all-reduce download and compile kernels at start-up.
        kernel_config=KernelConfig(enable_jit_warmup=False, enable_flashinfer_autotune=False),
        compilation_config=CompilationConfig(pass_config=PassConfig(fuse_allreduce_rms=False)),
        disable_log_stats=True,
        use_tqdm_on_load=False,
        **family.arguments(lengths.step),
    )
