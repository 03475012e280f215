"""What the rest of the package knows about a verified model."""

from dataclasses import dataclass
from pathlib import Path

from fev4b_vllm.backbone.config import BackboneConfig


@dataclass(frozen=True)
class Adapter:
    path: Path
    scale: float
    origin: str


@dataclass(frozen=True)
class Readout:
    """A decision checkpoint's own head: at each `marker`, row i scores the option coded `codes[i]`."""

    path: Path
    marker: str
    codes: tuple[str, ...]


@dataclass(frozen=True)
class Model:
    name: str
    version: str
    release_date: str
    weights_dir: Path
    architecture: str
    fingerprint: str = ""  # covers every file that can affect an answer
    temperature: float = 1.0
    readout: Readout | None = None  # None for a chat model
    shape: BackboneConfig | None = None  # None for a chat model
    chat_template: str | None = None
    adapter: Adapter | None = None
    hub_id: str | None = None
    aliases: tuple[str, ...] = ()  # other names that requests may use
    overlays: tuple["Model", ...] = ()  # the same checkpoint, each with its own name, adapter and temperature

    @property
    def variants(self) -> tuple["Model", ...]:
        """All that one engine serves. The first is the default."""
        return (self, *self.overlays)
