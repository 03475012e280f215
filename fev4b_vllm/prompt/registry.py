"""The prompt builder for each model family."""

from fev4b_vllm.model.description import Model
from fev4b_vllm.prompt.chat import ChatPrompter
from fev4b_vllm.prompt.fev import FevPrompter
from fev4b_vllm.prompt.text import Prompter


def prompter_for(model: Model) -> Prompter:
    return FevPrompter(model.weights_dir, model.readout) if model.readout else ChatPrompter(model)
