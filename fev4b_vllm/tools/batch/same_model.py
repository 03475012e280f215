"""Keeps a resumed `batch` run on the model that gave its saved answers."""

from fev4b_vllm.api.identity import BIAS_KEPT, BIAS_REMOVED, Identity
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.batch.record import R, RecordedOutput
from fev4b_vllm.tools.by_row import ByRow
from fev4b_vllm.tools.target import Target

# The prompt digests of all releases from before records and servers stated one: Fev's, and a chat model's with its
# prior bias kept and removed. They describe old releases, so don't update them when a template changes.
_ORIGINAL_PROMPTS = {"5eed5de2b1f2bd8e", "79260e2d09bf5e66", "a6cdc44ddd3d9692"}
_ORIGINAL = "the original one"


def require_same_model(saved: RecordedOutput[R], identity: Identity) -> list[str]:
    """Raises if the model changed. Returns notes for the user on what had to be assumed about an older record."""
    job, notes = saved.record.job, []
    for flag, words in BIAS_KEPT.items():
        if BIAS_REMOVED in identity.model and job.get("model") == identity.model.replace(BIAS_REMOVED, words):
            raise InputError(
                f"Can't resume {saved.output}: its saved answers keep a prior bias that the model now removes. "
                f"To resume, add {flag}; with --url, to the server's command. Or choose another --output."
            )
    if saved.record.rows and identity.numerics and "numerics" not in job:
        notes.append(f"The saved rows' dtype wasn't recorded. It is taken as {identity.numerics}.")
    prompt = identity.prompt
    if "model" in job and "prompt" not in job and prompt:
        job["prompt"] = prompt if prompt in _ORIGINAL_PROMPTS else _ORIGINAL
        notes.append(f"The saved rows' prompt wasn't recorded. It is taken as {_ORIGINAL}.")
    elif "prompt" in job and not prompt and job["prompt"] not in _ORIGINAL_PROMPTS:  # an older server
        prompt = _ORIGINAL
    known = {
        "model": identity.model,
        "numerics": identity.numerics,
        "temperature": identity.temperature,
        "prompt": prompt,
    }
    saved.require({name: str(value) for name, value in known.items() if value is not None})
    return notes


def require_same_answerer(saved: RecordedOutput[R], target: Target, name: str) -> None:
    """`name` is a response's `model`, which may change behind an alias."""
    if not isinstance(target, ByRow):  # its identity covers all its models
        saved.require({"answering model": name})
