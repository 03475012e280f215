"""A request body to prompts, within this server's names and limits."""

from fev4b_vllm.api import strict_json
from fev4b_vllm.api.schema import DecisionRequest, validate_request
from fev4b_vllm.engine.interface import Prompt
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.model.description import Model
from fev4b_vllm.prompt import prompter_for
from fev4b_vllm.settings import ModelSettings

_ANY_MODEL = ("auto", "jev-latest")  # what gateways and the SDKs send by default


class Compiler:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self._prompter = prompter_for(model)
        self.model_names = (model.name, *model.aliases, *_ANY_MODEL)
        self._settings = settings
        self._separate = settings.question_mode == "separate"

    def parse(self, body: bytes) -> DecisionRequest:
        document = strict_json.loads(body)
        questions = document.get("questions") if isinstance(document, dict) else None
        if isinstance(questions, dict) and len(questions) > self._settings.max_questions:
            message = f"{len(questions)} questions, and the limit is {self._settings.max_questions} (--max-questions)"
            raise InvalidRequest.at(["questions"], "too_long", message)
        request = validate_request(document)
        if request.model is not None and request.model not in self.model_names:
            message = f"Unknown model. Use one of: {', '.join(self.model_names)}"
            raise InvalidRequest.at(["model"], "unknown_model", message)
        return request

    def sequence_count(self, request: DecisionRequest) -> int:
        return len(request.questions) if self._separate else 1

    def compile(self, request: DecisionRequest, max_prompt_tokens: int) -> list[Prompt]:
        questions = list(request.questions.values())
        prompts: list[Prompt] = []
        total = 0
        for group in [[question] for question in questions] if self._separate else [questions]:
            prompts.append(self._prompter.compile(request.state, group))
            tokens = len(prompts[-1].token_ids)
            total += tokens
            if tokens > max_prompt_tokens:
                raise _too_many(f"the prompt has {tokens} tokens", max_prompt_tokens)
            if self._separate and total > self._settings.max_request_tokens:
                counted = f"{len(prompts)} of the {len(questions)} sequences already have {total} tokens together"
                raise _too_many(counted, self._settings.max_request_tokens)
        return prompts


def _too_many(counted: str, limit: int) -> InvalidRequest:
    # Callers search the text for the type's name.
    return InvalidRequest.at([], "max_tokens_exceeded", f"max_tokens_exceeded: {counted}, and the limit is {limit}")
