"""Protocol 3: all questions in one user turn, each followed by the marker at which it is read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fev4b_vllm.engine.protocol import Prompt
from fev4b_vllm.model.description import Readout
from fev4b_vllm.prompt.text import Vocabulary, instructions_text, load_template, option_texts, show
from fev4b_vllm.schema import Question


class FevPrompter:
    def __init__(self, folder: Path, readout: Readout) -> None:
        self._readout = readout
        self._vocabulary = Vocabulary(folder, reserved=[readout.marker])
        (self._marker_id,) = self._vocabulary.encode(readout.marker)
        self._template = load_template("fev.jinja")

    def compile(self, state: Any, questions: Sequence[Question]) -> Prompt:
        escape = self._vocabulary.escape
        options = [option_texts(question) for question in questions]
        text = self._template.render(
            state=escape(show(state)),
            questions=[
                (escape(instructions_text(question)), zip(self._readout.codes, map(escape, texts), strict=False))
                for question, texts in zip(questions, options, strict=True)
            ],
            marker=self._readout.marker,
        )
        token_ids = self._vocabulary.encode(text)  # in one piece: newlines merge across the joins
        positions = [position for position, token in enumerate(token_ids) if token == self._marker_id]
        return Prompt(token_ids, positions, [list(range(len(texts))) for texts in options])
