"""The real engine with one fault put in, named by FAULT. vLLM's spawned workers import this module too."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention

from fev4b_vllm.backbone import int8, weights
from fev4b_vllm.backbone.projection import Factors
from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.engine.child import host
from fev4b_vllm.vllm_plugin.pooler import OptionPooler

match os.environ["FAULT"]:
    case "attention":

        def causal(self, query, key, value, at_reads):
            if at_reads:  # each read sees the tokens up to itself
                query = query.new_zeros(len(key), *query.shape[1:]).index_copy(0, self.read_tokens, query)
                return causal(self, query, key, value, False)[self.read_tokens]
            inputs = (query, key, value)
            inputs = (each.transpose(0, 1)[None] for each in inputs)
            return scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)[0].transpose(0, 1)

        ReferenceBackend.attention = causal
    case "adapter":  # loaded, but not in the path that serves
        weights.Factors = lambda a, b: Factors(a, 0 * b)
    case "int8":  # under three bits
        scale = int8._scale
        int8._scale = lambda x: 40 * scale(x)
    case "batch":  # the boundaries between prompts are lost
        begin = ReferenceBackend.__init__

        def as_one_prompt(self, tagged_ids, positions, *rest):
            begin(self, tagged_ids, torch.arange(len(positions), device=positions.device), *rest)

        ReferenceBackend.__init__ = as_one_prompt
    case "tell":  # no fault: it shows which prompts vLLM has really run
        read = OptionPooler.read

        def tell(self, hidden_states, lengths, reads):
            print("ran", *lengths, sep=" ran ", end=" \n", flush=True)
            return read(self, hidden_states, lengths, reads)

        OptionPooler.read = tell

if __name__ == "__main__":
    host.main(host.vllm_engine)
