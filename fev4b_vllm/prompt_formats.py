"""The prompt formats that models are trained on. A new one takes a template and a row here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fev4b_vllm.errors import Setting, StartupError

if TYPE_CHECKING:  # the backbone reads this table, and must run where torch is the only library
    from fev4b_vllm.settings import ModelSettings, QuestionMode


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    template: str  # a file in templates/
    question_modes: tuple[QuestionMode, ...] = ("joint", "separate")  # the first is the default
    max_prompt_tokens: int = 16384  # the default of --max-model-len, as on the model's own server

    def question_mode(self, settings: ModelSettings) -> QuestionMode:
        mode = settings.question_mode or self.question_modes[0]
        if mode not in self.question_modes:
            advice = " would give wrong answers, because this model isn't trained for it. Leave it out."
            raise StartupError(Setting("question_mode", mode), advice)
        return mode


@dataclass(frozen=True, kw_only=True)
class DecisionFormat(PromptFormat):
    protocol: int  # this and `name` are the `version` and `template` of joint_config.json
    name: str
    marker: str = "<|fim_suffix|>"  # the token that follows each question, and at which its logits are read
    separator: str | None = None  # the token between the state and a question
    shortest_prompt: int = 48  # tokens. These two lower bounds decide how many slots a step needs
    shortest_question: int = 8

    @property
    def reserved_tokens(self) -> list[str]:
        """A caller's text must not hold these, though tokenizer.json doesn't flag them as special."""
        return list(filter(None, [self.marker, self.separator]))


CHAT_FORMAT = PromptFormat(template="chat.jinja")
DECISION_FORMATS = (
    # Fev, and pplx-decider v1.2
    DecisionFormat(protocol=3, name="joint-question-inline-readout-v1", template="fev.jinja"),
    DecisionFormat(
        protocol=4,
        name="joint-chunked-readout-v1",
        template="pplx-decider-v1.3.jinja",
        separator="<|fim_middle|>",
        question_modes=("separate",),
        max_prompt_tokens=32768,
    ),
)
