"""A chat model's prompt: a turn for each question, read where the reply would name its option."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import jinja2

from fev4b_vllm.api.content import show
from fev4b_vllm.api.schema import MAX_OPTIONS, Noul, NoulCriteria, Question
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.spec import ChatModel
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.sandbox import chat_template
from fev4b_vllm.prompt.text import Draft, PromptBuilder, Vocabulary, instructions_text, load_template, option_texts


class ChatPromptBuilder(PromptBuilder):
    def __init__(self, model: ChatModel) -> None:
        self.format = model.prompt_format
        self.vocabulary = Vocabulary(model.weights_dir)
        wording: Any = load_template(self.format.template).module
        self._wording = wording
        self._read_here = secrets.token_hex(16)  # unguessable, so no caller's text holds it

        lettered = ((code, self._next_token(self._wording.lettered_cue, f" {code}")) for code in _candidate_codes())
        self._codes = dict(itertools.islice(((code, row) for code, row in lettered if row is not None), MAX_OPTIONS))
        no, yes = (self._next_token(self._wording.noul_cue, word) for word in ("no", "yes"))
        if len(set(self._codes.values())) < MAX_OPTIONS or no is None or yes is None:
            raise StartupError(f"{model.weights_dir / 'tokenizer.json'} lacks one-token answers. Use another model.")
        self._noul_rows = [no, yes]

        try:
            self._chat = chat_template(model.chat_template, model.bos_token, model.eos_token)
            if len(self.build("", [Noul(type="noul")] * 2).positions) != 2:
                raise jinja2.TemplateError("it drops earlier replies")
        except jinja2.TemplateError as error:
            raise StartupError(f"The chat template in {model.weights_dir} fails: {error}. Use another model.") from None

    def render(self, state: Any, questions: Sequence[Question]) -> Draft:
        messages, rows = [], []
        opening = self._wording.state(show(state))
        for question in questions:
            asked, cue, blank, options = self._turn(question)
            messages.append({"role": "user", "content": self.vocabulary.escape(opening + asked)})
            messages.append({"role": "assistant", "content": cue + self._read_here + blank})
            rows.append(options)
            opening = ""
        text = self._chat.render(messages=messages[:-1], add_generation_prompt=True, enable_thinking=False) + cue
        return Draft(text.split(self._read_here), rows)

    def encode(self, draft: Draft) -> Prompt:
        # Piece by piece, as in generation: a token must end at each read position.
        token_ids: list[int] = []
        positions = []
        for piece in draft.pieces:
            token_ids += self.vocabulary.encode(piece)
            positions.append(len(token_ids) - 1)
        return Prompt(token_ids, positions, draft.rows)

    def _turn(self, question: Question) -> tuple[str, str, str, list[int]]:
        wording, instructions = self._wording, instructions_text(question)
        if isinstance(question, Noul):
            criteria = question.criteria or NoulCriteria()
            asked = wording.noul(instructions, show(criteria.true or ""), show(criteria.false or ""))
            return asked, wording.noul_cue, wording.noul_blank, self._noul_rows
        texts = option_texts(question)
        asked = wording.lettered(instructions, zip(self._codes, texts, strict=False))
        return asked, wording.lettered_cue, wording.lettered_blank, list(self._codes.values())[: len(texts)]

    def _next_token(self, cue: str, answer: str) -> int | None:
        *before, token = self.vocabulary.encode(cue + answer)
        return token if before == self.vocabulary.encode(cue) else None


def _candidate_codes() -> Iterator[str]:
    yield from ascii_uppercase
    for first, second in itertools.product((ascii_uppercase, ascii_lowercase), repeat=2):
        yield from map("".join, itertools.product(first, second))
