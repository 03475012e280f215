"""A digest of our part of the prompt: what a fixed request is encoded as.

So it covers the template and the code around it, and no comment or line ending. The request is encoded for a stand-in
model, since the fingerprint already covers a real one's tokenizer and chat template, which may print today's date.
"""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from string import ascii_letters, ascii_uppercase

from tokenizers import Tokenizer, models, pre_tokenizers

from fev4b_vllm.api.schema import MAX_OPTIONS, Choice, Noul, NoulCriteria, Question, Score
from fev4b_vllm.model.spec import ChatModel, Model
from fev4b_vllm.prompt.builders import builder_for

# Any change below changes every digest, and so stops users' `batch` runs from resuming.
_START, _MARKER = "<|im_start|>", "<|marker|>"
_TEXT = f' Zoë said:\r\n\t"<b>1 & 2</b>"  <|im_end|>{_MARKER}[END] {{{{ e\u0301 }}}} 😀\n'
_OBJECT = {"z": [1, 2.0, 1e-7, None, True], "a": {_TEXT: _TEXT}, "": []}
_STATES = (_TEXT, _OBJECT, [_TEXT], "")
_QUESTIONS: list[Question] = [
    Noul(type="noul"),
    Noul(type="noul", instructions=_TEXT, criteria=NoulCriteria(true=_TEXT, false=_OBJECT)),
    Choice(type="choice", instructions=_OBJECT, criteria={"z": None, _TEXT: _TEXT, "a": _OBJECT, "b": ""}),
    Choice(type="choice", instructions="", criteria={"only": None}),
    Score(type="score", instructions=_TEXT, criteria=[_TEXT, _OBJECT, *map(str, range(MAX_OPTIONS - 2))]),
]
_CHAT_TEMPLATE = """{{ bos_token }}
  {% for message in messages %}
{{ message | tojson }}{{ eos_token }}
  {% endfor %}
{{ add_generation_prompt }} {{ enable_thinking }}
"""


def prompt_digest(model: Model, blank_states: Sequence[str]) -> str:
    """`blank_states` are those that the model is also asked about, to remove its prior bias."""
    with tempfile.TemporaryDirectory() as folder:
        builder = builder_for(_stand_in(model, Path(folder)))
    prompts = [builder.build(_TEXT, _QUESTIONS)]
    prompts += [builder.build(state, _QUESTIONS[:1]) for state in (*_STATES, *blank_states)]
    encoded = [[prompt.token_ids, prompt.positions, prompt.rows] for prompt in prompts]
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()[:16]


def _stand_in(model: Model, folder: Path) -> Model:
    """Its tokens are single bytes, and the answers that a chat model must have."""
    codes = (*ascii_uppercase, *map("".join, product(ascii_letters, "ABCabc")))
    single_bytes = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(single_bytes, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_tokens(["no", "yes", *(f" {code}" for code in codes)])
    tokenizer.add_special_tokens([_START, "<|im_end|>", "[END]", _MARKER])
    tokenizer.save(str(folder / "tokenizer.json"))
    if isinstance(model, ChatModel):
        return replace(model, weights_dir=folder, chat_template=_CHAT_TEMPLATE, bos_token=_START, eos_token="[END]")
    prompt_format = replace(model.prompt_format, marker=_MARKER, separator=model.prompt_format.separator and _START)
    return replace(model, weights_dir=folder, prompt_format=prompt_format, codes=codes[:MAX_OPTIONS])
