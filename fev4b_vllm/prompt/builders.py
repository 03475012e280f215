"""The prompt builder for each model family."""

from fev4b_vllm.model.spec import DecisionModel, Model
from fev4b_vllm.prompt.chat import ChatPromptBuilder
from fev4b_vllm.prompt.decision import DecisionPromptBuilder
from fev4b_vllm.prompt.text import PromptBuilder


def builder_for(model: Model) -> PromptBuilder:
    return DecisionPromptBuilder(model) if isinstance(model, DecisionModel) else ChatPromptBuilder(model)
