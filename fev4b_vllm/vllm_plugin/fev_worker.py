"""vLLM's worker, with a cheaper step for a model that keeps nothing between steps.

vLLM's runner still loads the model, captures the graphs and owns their inputs. Its own step also does bookkeeping for
decoding: a persistent batch, block tables and sampling state. That is most of a short step's time on the host.
"""

import itertools

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu_model_runner import AsyncGPUPoolingModelRunnerOutput

from fev4b_vllm.model.adapter import under_bare_names
from fev4b_vllm.vllm_plugin.device_worker import Worker
from fev4b_vllm.vllm_plugin.pooler import SPLIT_PROMPT


class FevWorker(Worker):
    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | AsyncModelRunnerOutput:
        if self.use_v2_model_runner:  # its graphs have other inputs
            return super().execute_model(scheduler_output)
        prompts = scheduler_output.scheduled_new_reqs
        lengths = {prompt.req_id: len(prompt.prompt_token_ids) for prompt in prompts}
        if lengths != scheduler_output.num_scheduled_tokens:
            raise RuntimeError(SPLIT_PROMPT)
        if not prompts:
            return EMPTY_MODEL_RUNNER_OUTPUT

        hidden = self._forward([prompt.prompt_token_ids for prompt in prompts])
        reads = [prompt.pooling_params.extra_kwargs for prompt in prompts]
        logits = self.get_model().pooler.read(hidden, list(lengths.values()), reads)
        output = ModelRunnerOutput(list(lengths), {request_id: index for index, request_id in enumerate(lengths)})
        if current_platform.is_cpu():
            output.pooler_output = logits
            return output
        stream = self.model_runner._get_or_create_async_output_copy_stream()
        return AsyncGPUPoolingModelRunnerOutput(output, logits, [True] * len(logits), stream)

    def load_adapter(self, slot: int, weights: bytes) -> None:
        runner = self.model_runner
        # Padding keeps the tags of earlier steps, and must not run on an adapter that hasn't been checked.
        with torch.inference_mode():
            (runner.input_buffers.input_ids if self.use_v2_model_runner else runner.input_ids.gpu).zero_()
        self.get_model().backbone.load_adapter(slot, under_bare_names(load(weights)))

    def _forward(self, prompts: list[list[int]]) -> Tensor:
        """Runs the model on the inputs that vLLM's own step would build. Returns hidden states without padding."""
        runner = self.model_runner
        tokens = sum(map(len, prompts))
        graph_mode, batch = runner.cudagraph_dispatcher.dispatch(num_tokens=tokens)
        padded = batch.num_tokens

        # Each upload is staged in pinned memory of its own, so the next step can't overwrite one that is still queued.
        input_ids, positions = runner.input_ids.gpu[:padded], runner.positions[:padded]
        async_tensor_h2d(np.fromiter(itertools.chain(*prompts), np.int32, tokens), out=input_ids[:tokens])
        counts = [np.arange(len(prompt), dtype=np.int64) for prompt in prompts]
        async_tensor_h2d(np.concatenate([*counts, np.zeros(padded - tokens, np.int64)]), out=positions)

        with set_forward_context(
            None,
            self.vllm_config,
            num_tokens=padded,
            cudagraph_runtime_mode=graph_mode,
            batch_descriptor=batch,
            is_padding=runner._prepare_padding_mask(tokens, padded),
        ):
            hidden: Tensor = runner.model(input_ids=input_ids, positions=positions)
        return hidden[:tokens]
