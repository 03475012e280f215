"""The prompt builder for each model family."""

from fev4b_vllm.model.description import Model
from fev4b_vllm.prompt.chat import ChatPromptBuilder
from fev4b_vllm.prompt.fev import FevPromptBuilder
from fev4b_vllm.prompt.text import PromptBuilder


def builder_for(model: Model) -> PromptBuilder:
    return FevPromptBuilder(model.weights_dir, model.readout) if model.readout else ChatPromptBuilder(model)
