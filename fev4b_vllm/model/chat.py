"""A folder with an ordinary chat model."""

import ast
import importlib.util
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model import files
from fev4b_vllm.model.schemas import ChatConfig, TokenizerConfig
from fev4b_vllm.model.spec import ChatModel

CHAT_FILES = ("tokenizer_config.json", "chat_template.jinja")


def describe_chat_model(folder: Path, name: str) -> ChatModel:
    """From the small files alone, so without a fingerprint."""
    if (stray := folder / "adapter_config.json").exists():
        raise StartupError(f"{stray}: a chat model's adapter would be left out. Merge it into the weights first.")
    architecture = files.read_json(path := folder / "config.json", ChatConfig).architectures[0]
    if not architecture.endswith("ForCausalLM"):
        raise StartupError(
            f"{path} describes a {architecture}. "
            "Use Fev, a pplx-decider checkpoint or a text-only chat model (...ForCausalLM)."
        )
    if architecture not in vllm_architectures():
        raise StartupError(
            f"vLLM has no layers of its own for {architecture}, and a model's code is never run. Use another model."
        )
    tokenizer = files.read_json(folder / "tokenizer_config.json", TokenizerConfig)
    return ChatModel(
        name=name,
        version=f"chat model, {architecture}",
        release_date=files.date_of(path),
        weights_dir=folder,
        architecture=architecture,
        chat_template=_chat_template(folder, tokenizer),
        bos_token=tokenizer.bos_token or "",
        eos_token=tokenizer.eos_token or "",
    )


def verify_chat_model(model: ChatModel) -> ChatModel:
    folder = model.weights_dir
    files.weight_shapes(folder)
    small = (folder / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json"))
    digests = files.hash_files([*small, *files.weight_files(folder)])
    return replace(model, fingerprint=files.fingerprint(digests, model.chat_template))


def vllm_architectures() -> set[str]:
    """Read from vLLM's source, because importing it would load torch into the front end and take many seconds."""
    vllm = importlib.util.find_spec("vllm")
    registry = Path(str(vllm and vllm.origin)).parent / "model_executor/models/registry.py"
    for statement in ast.parse(registry.read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="_TEXT_GENERATION_MODELS")], value=table):
                return set(ast.literal_eval(table))
    raise StartupError(f"{registry} lists no models. Install vLLM again.")


def _chat_template(folder: Path, tokenizer: TokenizerConfig) -> str:
    if (path := folder / "chat_template.jinja").exists():
        with files.reading(path):
            return path.read_text(encoding="utf-8")
    listed = tokenizer.chat_template
    template = {each.name: each.template for each in listed}.get("default") if isinstance(listed, list) else listed
    if template is None:
        missing = "has no chat template, and chat_template.jinja is missing"
        raise files.damaged(folder / "tokenizer_config.json", missing, "Use an instruction-tuned model.")
    return template
