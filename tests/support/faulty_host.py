"""The real engine with one fault put in, named by FAULT. vLLM's spawned workers import this module too."""

import os

import torch

from fev4b_vllm.engine import fev_model, host, lora
from fev4b_vllm.engine.pooler import OptionPooler

read = OptionPooler.forward

match os.environ["FAULT"]:
    case "attention":
        fev_model.make_noncausal = lambda *_: None
    case "adapter":  # loaded, but not in the path that serves
        lora.add_update = lambda output, *_: output
    case "batch":  # as if attention ran across the boundaries between prompts

        def leak(self, hidden_states, pooling_metadata):
            first = int(pooling_metadata.prompt_lens[0])
            leaked = torch.cat([hidden_states[:first], hidden_states[first:] + 0.5 * hidden_states[first - 1]])
            return read(self, leaked, pooling_metadata)

        OptionPooler.forward = leak
    case "tell":  # no fault: it shows which prompts vLLM has really run

        def tell(self, hidden_states, pooling_metadata):
            print("ran", *pooling_metadata.prompt_lens.tolist(), sep=" ran ", end=" \n", flush=True)
            return read(self, hidden_states, pooling_metadata)

        OptionPooler.forward = tell

if __name__ == "__main__":
    host.main(host.vllm_engine)
