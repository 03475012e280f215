"""A request to prompts, within this server's names and limits."""

from pydantic_core import to_json

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.engine.interface import Prompt
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.model.description import Model
from fev4b_vllm.prompt import prompter_for
from fev4b_vllm.settings import ModelSettings

_ANY_MODEL = ("auto", "jev-latest")  # what gateways and the SDKs send by default


class Compiler:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self._prompter = prompter_for(model)
        self.model_names = tuple(dict.fromkeys([model.name, *model.aliases, *settings.model_alias, *_ANY_MODEL]))
        self._settings = settings
        self._separate = settings.question_mode == "separate"

    def check(self, request: DecisionRequest) -> None:
        """What can be refused without tokenizing."""
        if request.model is not None and request.model not in self.model_names:
            message = f"Unknown model. Use one of: {', '.join(self.model_names)}. Or allow this name with --model-alias"
            raise InvalidRequest.at(["model"], "unknown_model", message)
        self.check_question_count(len(request.questions))

    def check_question_count(self, count: int) -> None:
        if count > self._settings.max_questions:
            message = f"{count} questions, and the limit is {self._settings.max_questions} (--max-questions)"
            raise InvalidRequest.at(["questions"], "too_long", message)

    def text_size(self, request: DecisionRequest) -> int:
        """About how many bytes `compile` has to tokenize."""
        sequences = len(request.questions) if self._separate else 1
        questions = [vars(question) for question in request.questions.values()]
        return sequences * len(to_json(request.state)) + len(to_json(questions))

    def compile(self, request: DecisionRequest, max_prompt_tokens: int) -> list[Prompt]:
        questions = list(request.questions.values())
        prompts: list[Prompt] = []
        total = 0
        for group in [[question] for question in questions] if self._separate else [questions]:
            prompts.append(self._prompter.compile(request.state, group))
            tokens = len(prompts[-1].token_ids)
            total += tokens
            if tokens > max_prompt_tokens:
                raise _too_many(f"the prompt has {tokens} tokens", max_prompt_tokens, "--max-model-len")
            if self._separate and total > self._settings.max_request_tokens:
                counted = f"{len(prompts)} of the {len(questions)} sequences already have {total} tokens together"
                raise _too_many(counted, self._settings.max_request_tokens, "--max-request-tokens")
        return prompts


def _too_many(counted: str, limit: int, flag: str) -> InvalidRequest:
    # Callers search the text for the type's name.
    message = f"max_tokens_exceeded: {counted}, and the limit is {limit} ({flag})"
    return InvalidRequest.at([], "max_tokens_exceeded", message)
