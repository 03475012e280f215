"""The real engine with one fault put in, named by FAULT. vLLM's spawned workers import this module too."""

import os

import torch

from fev4b_vllm.engine import fev_model, host, lora
from fev4b_vllm.engine.pooler import OptionPooler

match os.environ["FAULT"]:
    case "attention":
        fev_model.make_noncausal = lambda *_: None
    case "adapter":  # loaded, but not in the path that serves
        lora.add_update = lambda output, *_: output
    case "batch":  # as if attention ran across the boundaries between prompts
        read = OptionPooler.forward

        def leak(self, hidden, pooling_metadata):
            first = int(pooling_metadata.prompt_lens[0])
            leaked = torch.cat([hidden[:first], hidden[first:] + 0.5 * hidden[first - 1]])
            return read(self, leaked, pooling_metadata)

        OptionPooler.forward = leak

if __name__ == "__main__":
    host.main(host.vllm_engine)
