"""A served model's identity: all that makes its answers differ from another model's."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

IDENTITY_HEADER = "x-fev-identity"

# What a description says about the prior bias: by default, and with each flag that keeps some of it.
BIAS_REMOVED = "; lean: removed from nouls and choices"
BIAS_KEPT = {"--keep-choice-lean": "; lean: removed", "--keep-lean": ""}


@dataclass(frozen=True)
class Identity:
    """Other System One servers give only a name and a description."""

    name: str
    description: str
    numerics: str | None = None  # the dtype, and any quantization
    temperature: float | None = None  # --temperature
    prompt: str | None = None  # a digest of our part of the prompt

    @property
    def model(self) -> str:
        return f"{self.name} ({self.description})"  # batch's records hold this text

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self}; prompt: {self.prompt}".encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.model} in {self.numerics}" if self.numerics else self.model
