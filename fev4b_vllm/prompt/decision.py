"""Protocol 3: all questions in one user turn, each followed by the marker at which it is read."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fev4b_vllm.api.content import show
from fev4b_vllm.api.schema import Question
from fev4b_vllm.model.spec import Readout
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.text import Draft, PromptBuilder, Vocabulary, instructions_text, load_template, option_texts

_USER_TURN = "<|im_start|>user"
_MAX_CACHED = 2048  # characters


class DecisionPromptBuilder(PromptBuilder):
    def __init__(self, folder: Path, readout: Readout) -> None:
        self._readout = readout
        self.vocabulary = Vocabulary(folder, reserved=[readout.marker])
        (self._marker_id,) = self.vocabulary.encode(readout.marker)
        self._encode_cached = functools.lru_cache(256)(self.vocabulary.encode)
        self._template = load_template("fev.jinja")

    def render(self, state: Any, questions: Sequence[Question]) -> Draft:
        escape = self.vocabulary.escape
        options = [option_texts(question) for question in questions]
        text = self._template.render(
            state=escape(show(state)),
            questions=[
                (escape(instructions_text(question)), zip(self._readout.codes, map(escape, texts), strict=False))
                for question, texts in zip(questions, options, strict=True)
            ],
            marker=self._readout.marker,
        )
        # Newlines merge across the template's joins, but nothing merges across an added token. So the system turn
        # and the questions after the first, which are the same in most requests, can be tokenized once.
        opening, *later = text.split(self._readout.marker)
        cut = opening.index(_USER_TURN)
        pieces = [opening[:cut], opening[cut:], *(self._readout.marker + piece for piece in later)]
        return Draft(pieces, [list(range(len(texts))) for texts in options])

    def encode(self, draft: Draft) -> Prompt:
        system, opening, *later = draft.pieces
        token_ids = self._encode_cached(system) + self.vocabulary.encode(opening)
        positions = []
        for marked in later:
            positions.append(len(token_ids))
            token_ids.append(self._marker_id)
            piece = marked.removeprefix(self._readout.marker)
            token_ids += self._encode_cached(piece) if len(piece) <= _MAX_CACHED else self.vocabulary.encode(piece)
        return Prompt(token_ids, positions, draft.rows)
