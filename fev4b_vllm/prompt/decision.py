"""A decision model's prompt: the state, then each question and the marker at which it is read."""

import functools
from collections.abc import Sequence
from typing import Any

from fev4b_vllm.api.content import show
from fev4b_vllm.api.schema import Question
from fev4b_vllm.model.spec import DecisionModel
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.text import Draft, PromptBuilder, Vocabulary, instructions_text, load_template, option_texts

_USER_TURN = "<|im_start|>user"
_MAX_CACHED = 2048  # characters


class DecisionPromptBuilder(PromptBuilder):
    def __init__(self, model: DecisionModel) -> None:
        self.format = model.prompt_format
        self._codes, self._marker, self._separator = model.codes, self.format.marker, self.format.separator
        self.vocabulary = Vocabulary(model.weights_dir, self.format.reserved_tokens)
        (self._marker_id,) = self.vocabulary.encode(self._marker)
        self._encode_cached = functools.lru_cache(256)(self.vocabulary.encode)
        self._template = load_template(self.format.template)

    def render(self, state: Any, questions: Sequence[Question]) -> Draft:
        escape = self.vocabulary.escape
        options = [option_texts(question) for question in questions]
        text = self._template.render(
            state=escape(show(state)),
            questions=[
                (escape(instructions_text(question)), zip(self._codes, map(escape, texts), strict=False))
                for question, texts in zip(questions, options, strict=True)
            ],
            marker=self._marker,
            separator=self._separator,
        )
        # Newlines merge across the template's joins, but nothing merges across an added token. So the system turn
        # and the questions after the first, which are the same in most requests, can be tokenized once.
        opening, *later = text.split(self._marker)
        cut = opening.index(_USER_TURN)
        pieces = [opening[:cut], opening[cut:], *(self._marker + piece for piece in later)]
        return Draft(pieces, [list(range(len(texts))) for texts in options])

    def encode(self, draft: Draft) -> Prompt:
        system, opening, *later = draft.pieces
        token_ids = self._encode_cached(system) + self.vocabulary.encode(opening)
        positions = []
        for marked in later:
            positions.append(len(token_ids))
            token_ids.append(self._marker_id)
            piece = marked.removeprefix(self._marker)
            token_ids += self._encode_cached(piece) if len(piece) <= _MAX_CACHED else self.vocabulary.encode(piece)
        return Prompt(token_ids, positions, draft.rows)
