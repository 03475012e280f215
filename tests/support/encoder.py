"""The product's prompt for a request, beside a tokenizer that the product hasn't touched."""

from tokenizers import Tokenizer

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.model.checkpoint import describe_decider
from fev4b_vllm.prompt.builders import builder_for


class Encoder:
    def __init__(self, folder):
        self.model = describe_decider(folder, "model")
        self.builder = builder_for(self.model)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()

    def __call__(self, request):
        request = validate_request(request)
        return self.builder.build(request.state, list(request.questions.values()))

    def text(self, request):
        return self.tokenizer.decode(self(request).token_ids, skip_special_tokens=False)
