"""What the two prompt builders share: how a caller's values become text that stays text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from tokenizers import Tokenizer

from fev4b_vllm.api.content import show
from fev4b_vllm.api.schema import Choice, Noul, Question
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import files
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt_formats import PromptFormat

_PACKAGE = Path(__file__).parent.parent
_FULL_WIDTH = str.maketrans("<>[]", "\uff1c\uff1e\uff3b\uff3d")


class Draft(NamedTuple):
    """A prompt's text, in pieces that are tokenized one by one, and the option rows of each question."""

    pieces: list[str]
    rows: list[list[int]]


class PromptBuilder(ABC):
    format: PromptFormat
    vocabulary: "Vocabulary"

    @abstractmethod
    def render(self, state: Any, questions: Sequence[Question]) -> Draft: ...

    @abstractmethod
    def encode(self, draft: Draft) -> Prompt: ...

    def build(self, state: Any, questions: Sequence[Question]) -> Prompt:
        return self.encode(self.render(state, questions))


def load_template(name: str) -> jinja2.Template:
    # A wheel has the templates inside the package, and a checkout beside it.
    loader = jinja2.FileSystemLoader([_PACKAGE / "templates", _PACKAGE.parent / "templates"])
    template = jinja2.Environment(
        loader=loader, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    ).get_template(name)
    template.globals = dict(template.globals)  # each render copies them, which is slow from Jinja's ChainMap
    return template


def instructions_text(question: Question) -> str:
    return show(question.instructions or "Choose the best matching option.")


def option_texts(question: Question) -> list[str]:
    if isinstance(question, Noul):
        criteria = question.criteria
        return [show((criteria and criteria.false) or "No / false"), show((criteria and criteria.true) or "Yes / true")]
    if isinstance(question, Choice):
        return [name if text is None else f"{name}: {show(text)}" for name, text in question.criteria.items()]
    return [show(level) for level in question.criteria]


class Vocabulary:
    """A model's tokenizer.json, and the escaping that keeps callers from writing its control tokens."""

    def __init__(self, folder: Path, reserved: Iterable[str] = ()) -> None:
        # AutoTokenizer may choose a class with another split pattern, so the file is loaded as it is.
        path = folder / "tokenizer.json"
        with files.reading(path):
            self._tokenizer = Tokenizer.from_buffer(path.read_bytes())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

        special = (token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special)
        self._escaped = {token: token.translate(_FULL_WIDTH) for token in (*special, *reserved)}
        self._control = re.compile("|".join(map(re.escape, sorted(self._escaped, key=len, reverse=True))) or "(?!)")
        for token, escaped in self._escaped.items():
            if (token_id := self._tokenizer.token_to_id(token)) is None:
                raise files.damaged(path, f"lacks the token {token}")
            if token_id in self.encode(escaped):
                raise StartupError(f"{path}: callers could write the control token {token!r}. Use another model.")

    def escape(self, text: str) -> str:
        return self._control.sub(lambda match: self._escaped[match[0]], text)

    def encode(self, text: str) -> list[int]:
        # Unlike encode(), this skips offsets and releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def decode(self, token_ids: list[int]) -> str:
        # Unlike decode(), this releases the GIL.
        text: str = self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text
