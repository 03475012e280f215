"""What a user may set. The command line's flags and `Fev4B`'s keywords both come from these classes."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fev4b_vllm.errors import Setting, StartupError

MIN_STEP_TOKENS = 1024  # the self-check needs three prompts in one step
MAX_OVERLAYS = 32  # each adds about 0.4% to every token's arithmetic

WORKERS = Setting("tensor_parallel_size"), " times ", Setting("data_parallel_size")  # for messages

# Marks the flags that the tools lack, and is their heading in --help. A tool's results must come from one model.
SERVER_ONLY = "Overlays that change while the server runs"

QuestionMode = Literal["joint", "separate"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def of(cls, variables: Mapping[str, str] | None = None, /, **values: Any) -> Self:
        """`variables` names the environment variables that some of the values came from."""
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if not first["loc"]:
                raise StartupError(message) from None
            name = str(first["loc"][0])
            raise StartupError((variables or {}).get(name) or Setting(name), f": {message}") from None


class Overlay(NamedTuple):
    name: str
    folder: Path


def check_overlay_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/-]{0,99}", name)):
        raise ValueError(f"{name!r} is no name. Use up to 100 ASCII letters and digits, with _ . : / - between.")


def _read_overlays(given: object) -> list[Overlay]:
    """A list of NAME=DIR, or from Python also a mapping."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple):
        pairs = [str(each).partition("=")[::2] for each in given]
    else:
        raise ValueError('Give a mapping of names to folders, such as {"support": "overlays/support"}.')

    overlays: dict[str, Overlay] = {}
    for name, folder in pairs:
        if not (folder and isinstance(folder, str | os.PathLike)):
            raise ValueError(f"{name!r} needs a name and a folder, as in support=overlays/support.")
        check_overlay_name(name)
        if name in overlays:
            raise ValueError(f"Two overlays are called {name}.")
        overlays[name] = Overlay(name, Path(folder))
    if len(overlays) > MAX_OVERLAYS:
        raise ValueError(f"{len(overlays)} overlays, and the limit is {MAX_OVERLAYS}. Spread them over more servers.")
    return list(overlays.values())


class ModelSettings(Settings):
    """Model"""

    model_dir: Path | None = Field(None, description="a Fev package, a pplx-decider checkpoint or a chat model")
    model: str | None = Field(None, description="a Hugging Face Hub id, downloaded if need be")
    revision: str | None = Field(None, description="branch, tag or commit of --model")
    adaptation_dir: Path | None = Field(None, description="an overlay that replaces Fev's adapter and temperature")
    overlay: Annotated[list[Overlay], BeforeValidator(_read_overlays)] = Field(
        [],
        title="NAME=DIR",
        description=f"an overlay to serve beside Fev, for requests whose model is NAME; up to {MAX_OVERLAYS} times",
    )
    overlay_dir: Annotated[Path | None, SERVER_ONLY] = Field(
        None, description="serves each subfolder as an overlay under its name, and follows changes without a restart"
    )
    max_overlays: Annotated[int, SERVER_ONLY] = Field(
        8, ge=1, le=MAX_OVERLAYS, description="overlays of --overlay-dir to reserve room for"
    )
    served_model_name: str | None = Field(None, min_length=1, description="the name in requests and responses")
    model_alias: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="another name that requests may use, such as jev-1.13.0; repeatable"
    )
    question_mode: QuestionMode | None = Field(
        None, description="one sequence for a request's questions, or one for each (default: joint; for v1.3, separate)"
    )
    temperature: float = Field(
        1.0, ge=0.001, le=1000, description="multiplies the default model's own temperature; eval fits one"
    )
    keep_lean: bool = Field(False, description="don't remove a chat model's prior bias from its answers")
    keep_choice_lean: bool = Field(False, description="remove a chat model's prior bias from its nouls only")
    max_questions: int = Field(64, ge=1, description="questions in one request")
    max_request_tokens: int = Field(65536, ge=1, description="tokens in all sequences of a request in separate mode")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        folder, hub_id = Setting("model_dir"), Setting("model")
        if (self.model_dir is None) == (self.model is None):
            raise StartupError("Give either a folder (", folder, ") or a Hub id (", hub_id, ").")
        if self.revision and not self.model:
            raise StartupError(Setting("revision"), " goes with ", hub_id, ".")
        return self

    @model_validator(mode="after")
    def _room_for_overlays(self) -> Self:
        if "max_overlays" in self.model_fields_set and not self.overlay_dir:
            raise StartupError(Setting("max_overlays"), " goes with ", Setting("overlay_dir"), ".")
        if self.overlay_dir and len(self.overlay) + self.max_overlays > MAX_OVERLAYS:
            both = Setting("overlay"), " and ", Setting("max_overlays")
            raise StartupError(both, f" together may have up to {MAX_OVERLAYS} overlays.")
        return self


def _device_name(device: object) -> str:
    name = str(device)  # a torch.device too
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ValueError("Write it like cuda:0, cuda or cpu.")
    return name


class EngineSettings(Settings):
    """vLLM engine (only the flags that keep answers right)"""

    device: Annotated[str, BeforeValidator(_device_name)] | None = Field(
        None, description="cuda:N for the first GPU to use, or cpu (default: cuda:0, or cpu with vLLM's CPU build)"
    )
    tensor_parallel_size: int = Field(1, ge=1, description="GPUs that share one copy of the model")
    data_parallel_size: int = Field(1, ge=1, description="copies of the model")
    max_model_len: int | None = Field(
        None, ge=512, description="tokens in a prompt (default: 16384, and 32768 for v1.3; less if memory is short)"
    )
    max_num_seqs: int = Field(64, ge=1, description="prompts that run at once, in one step or two that overlap")
    max_num_batched_tokens: int | None = Field(
        None, ge=MIN_STEP_TOKENS, description="tokens in one step (default: --max-model-len)"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="the arithmetic's precision; auto is bfloat16, or float32 on a CPU that lacks BF16"
    )
    enforce_eager: bool | None = Field(
        None, description="no compilation, CUDA graphs or Fev's fused kernels (default: on CPU only)"
    )
    execution: Literal["reference", "compiled"] | None = Field(
        None, description="the reference server's flag: reference is --enforce-eager, and compiled is our default"
    )
    fast_path_timeout: float = Field(
        600, gt=0, description="seconds that a start on the fused backend may make no progress, before it falls back"
    )
    quantization: Literal["int8", "fp8"] | None = Field(
        None, description="int8 for Fev and its checkpoints, fp8 for chat models; lossy: changes probabilities"
    )
    distributed_executor_backend: Literal["mp", "ray"] | None = Field(None, description="ray spans several hosts")

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.execution and self.enforce_eager is not None:
            both = Setting("execution"), " and ", Setting("enforce_eager")
            raise StartupError(both, " choose the same thing. Give one of them.")
        if self.first_gpu and self.on_ray:
            raise StartupError("Ray chooses the GPUs itself. Leave ", Setting("device"), " out.")
        return self

    @property
    def eager(self) -> bool | None:
        return True if self.execution == "reference" else self.enforce_eager

    @property
    def first_gpu(self) -> int:
        return int((self.device or "").partition(":")[2] or 0)

    @property
    def on_ray(self) -> bool:
        return self.distributed_executor_backend == "ray"

    @property
    def workers(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size


class QueueSettings(Settings):
    """Load"""

    queue_timeout: float = Field(9, gt=0, description="a request that can't be answered in this many seconds gets 429")
    bulk_queue_timeout: float = Field(
        20, gt=0, description="a bulk request that hasn't started in this many seconds gets 429, which the tools retry"
    )
    max_queued_requests: int | None = Field(
        None, ge=1, description="requests of one class waiting or running before a 429 (default: no limit)"
    )
    stall_timeout: float = Field(30, gt=0, description="seconds without progress before the probes fail")


def _origin(origin: str) -> str:
    """As a browser writes it."""
    written = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?", origin.lower())
    if written:
        scheme, host, port = written.groups("")
        is_default = (scheme, port) in (("http", ":80"), ("https", ":443"))
        return f"{scheme}://{host}{'' if is_default else port}"
    if origin != "*":
        raise ValueError("Write it like https://app.example.com or http://localhost:3000, without a path. Or give *.")
    return origin


class HttpSettings(Settings):
    """HTTP (a single key comes from the environment variable FEV_API_KEY)"""

    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on; 0 picks a free one")
    api_key_file: Path | None = Field(None, description="lines of NAME KEY; it is read again when it changes")
    no_auth: bool = Field(False, description="listen beyond loopback without a key, because a proxy checks callers")
    allowed_host: list[str] = Field([], description="a Host header that a keyless loopback server accepts; repeatable")
    allowed_origin: list[Annotated[str, AfterValidator(_origin)]] = Field(
        [], description="a site whose pages may call from a browser, such as http://localhost:3000; repeatable"
    )
    read_timeout: float = Field(10, gt=0, description="seconds for a request to arrive, or for a pause in reading")
    drain_timeout: float = Field(60, gt=0, description="seconds for accepted requests to finish after SIGTERM")
    no_playground: bool = Field(False, description="don't serve the page at /")
    log_format: Literal["text", "json"] = Field("text", description="the format of the log on standard error")
