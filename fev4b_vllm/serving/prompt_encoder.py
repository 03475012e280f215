"""A request to prompts, within this server's limits."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic_core import to_json

from fev4b_vllm.api.schema import DecisionRequest, Tokenized
from fev4b_vllm.errors import InvalidRequest, Setting
from fev4b_vllm.model.spec import Model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.prompt.length import count_in_windows, tokens_beyond
from fev4b_vllm.prompt.text import Draft
from fev4b_vllm.settings import ModelSettings

_MAX_TOKENIZED_BYTES = 8 << 20  # or 1 MiB of state with 64 questions would hold a thread for a minute


class PromptEncoder:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self._builder = builder_for(model)
        self._settings = settings
        self._separate = model.prompt_format.question_mode(settings) == "separate"

    def check_question_count(self, count: int) -> None:
        if count > self._settings.max_questions:
            message = f"{count} questions, and the limit is {self._settings.max_questions} ("
            raise InvalidRequest.at(["questions"], "too_long", message, Setting("max_questions"), ")")

    def text_size(self, request: DecisionRequest) -> int:
        """About how many bytes `encode` has to tokenize."""
        sequences = len(request.questions) if self._separate else 1
        questions = [vars(question) for question in request.questions.values()]
        return sequences * len(to_json(request.state)) + len(to_json(questions))

    def encode(self, request: DecisionRequest, adapter: int, max_prompt_tokens: int) -> list[Prompt]:
        prompts: list[Prompt] = []
        total = 0
        for draft in self._drafts(request):
            if at_least := tokens_beyond(max_prompt_tokens, draft, self._builder.vocabulary):
                raise _long_prompt(f"at least {at_least}", max_prompt_tokens)
            prompt = self._builder.encode(draft)
            prompts.append(replace(prompt, adapter=adapter) if adapter else prompt)
            tokens = len(prompt.token_ids)
            total += tokens
            if tokens > max_prompt_tokens:
                raise _long_prompt(str(tokens), max_prompt_tokens)
            if self._separate and total > self._settings.max_request_tokens:
                so_far = f"{len(prompts)} of the {len(request.questions)} sequences"
                excess = f"{so_far} already have {total} tokens together"
                raise _too_many(excess, self._settings.max_request_tokens, "max_request_tokens", max_prompt_tokens)
        return prompts

    def tokenize(self, request: DecisionRequest, max_prompt_tokens: int) -> Tokenized:
        if self._separate and self.text_size(request) > _MAX_TOKENIZED_BYTES:
            message = f"The sequences have over {_MAX_TOKENIZED_BYTES} bytes together. Count one question at a time"
            raise InvalidRequest.at(["questions"], "too_long", message)
        counts, texts = zip(*(self._count(draft, max_prompt_tokens) for draft in self._drafts(request)), strict=True)
        # The total at which the longest sequence would be full, if the state, which each one holds, grew or shrank.
        limit = sum(counts) + len(counts) * (max_prompt_tokens - max(counts))
        if self._separate:
            limit = max(0, min(limit, self._settings.max_request_tokens))
        return {"input_tokens": sum(counts), "limit": limit, "prompts": list(texts)}

    def _count(self, draft: Draft, max_prompt_tokens: int) -> tuple[int, str]:
        """With the text. That is decoded from any ids, so it is what the model would read, after normalization."""
        vocabulary = self._builder.vocabulary
        if tokens_beyond(max_prompt_tokens, draft, vocabulary):
            return count_in_windows(draft, vocabulary), "".join(draft.pieces)
        token_ids = self._builder.encode(draft).token_ids
        return len(token_ids), vocabulary.decode(token_ids)

    def _drafts(self, request: DecisionRequest) -> Iterator[Draft]:
        questions = list(request.questions.values())
        for group in [[question] for question in questions] if self._separate else [questions]:
            yield self._builder.render(request.state, group)


def _long_prompt(tokens: str, limit: int) -> InvalidRequest:
    return _too_many(f"the prompt has {tokens} tokens", limit, "max_model_len", limit)


def _too_many(excess: str, limit: int, setting: str, max_prompt_tokens: int) -> InvalidRequest:
    # Jev's callers search the text for the type's name. LiteLLM and Pydantic AI search it for OpenAI's words.
    cause = f"max_tokens_exceeded: {excess}, and the limit is {limit} (", Setting(setting), "); "
    context = f"this model's maximum context length is {max_prompt_tokens} tokens"
    return InvalidRequest.at([], "max_tokens_exceeded", cause, context)
