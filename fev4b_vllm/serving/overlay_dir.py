"""Serves each subfolder of --overlay-dir under its name, and follows the changes to that folder.

A new version is loaded into a free adapter slot and checked there. Only then does its name point to that slot. The old
version's slot becomes free when the last request that chose it has ended.
"""

import asyncio
import contextlib
import logging
import os
from pathlib import Path
from typing import Self

from fev4b_vllm.engine.interface import Engine
from fev4b_vllm.errors import FevError, StartupError
from fev4b_vllm.file_version import version_or_none
from fev4b_vllm.model import overlay
from fev4b_vllm.model.spec import DecisionModel, Model, OverlayBase
from fev4b_vllm.serving.registry import ModelRegistry, ServedModel
from fev4b_vllm.settings import ModelSettings, check_overlay_name

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class OverlayDir:
    def __init__(self, folder: Path, base: OverlayBase, slots: range, registry: ModelRegistry, engine: Engine) -> None:
        self._folder, self._base, self._slots, self._registry, self._engine = folder, base, slots, registry, engine
        self._served: dict[str, ServedModel] = {}
        self._retired: list[ServedModel] = []  # replaced or removed, but perhaps still answering
        self._last_seen: dict[str, object] = {}  # each subfolder's version at the last poll
        self._handled: dict[str, object] = {}  # the version that was loaded or refused
        self._asked_to_reload = asyncio.Event()
        self.broken: set[str] = set()  # subfolders whose present version isn't served; "" for the folder itself
        self.failures = 0

    @classmethod
    def of(cls, settings: ModelSettings, model: Model, registry: ModelRegistry, engine: Engine) -> Self | None:
        if not (settings.overlay_dir and isinstance(model, DecisionModel) and model.overlay_base):
            return None
        # Not resolved, so that a symlink can be pointed at another folder.
        folder, slots = settings.overlay_dir.expanduser().absolute(), range(len(model.variants), model.slots)
        return cls(folder, model.overlay_base, slots, registry, engine)

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked_to_reload.wait(), POLL_SECONDS)
            at_once = self._asked_to_reload.is_set()
            self._asked_to_reload.clear()
            await self.poll(at_once)

    def reload(self) -> None:
        self._asked_to_reload.set()

    async def poll(self, at_once: bool = False) -> None:
        """Acts on a change when two polls have seen the same, so that a copy under way is seldom taken for a fault.

        With `at_once`, it reads every subfolder now, whether or not it seems to have changed.
        """
        try:
            found = await asyncio.to_thread(_versions, self._folder)
        except OSError as error:  # perhaps a network mount that will return, so nothing is removed
            if "" not in self.broken:
                self._report("", f"It can't be read ({error.strerror}). The overlays stay as they are.")
            return
        self.broken.discard("")
        earlier, self._last_seen = found if at_once else self._last_seen, found
        for name in {*self._served, *self.broken} - found.keys() - earlier.keys():
            self._remove(name)
        if at_once:
            self._handled.clear()
        for name, version in found.items():
            if version == earlier.get(name) != self._handled.get(name) and (slot := self._free_slot()):
                self._handled[name] = version
                await self._load(name, slot)

    async def _load(self, name: str, slot: int) -> None:
        current = self._served.get(name)
        for nested in await asyncio.to_thread(overlay.nested_in, self._folder / name):
            logger.warning("--overlay-dir: %s isn't served. To serve it as %s, move its files up", nested, name)
        try:
            if current is None:
                self._check_new_name(name)
            adapter, weights = await asyncio.to_thread(overlay.read_overlay, name, self._folder / name, self._base)
            entry = self._registry.overlay_entry(adapter, slot)
            if current is None or entry.identity != current.identity:
                if fault := await self._engine.load_adapter(slot, weights):
                    raise StartupError(f"It failed its check: {fault}.")
                self._retire(name)
                self._served[name] = entry
                self._registry.put(entry)
                logger.info("Now serving %s", entry.identity.model)
            self.broken.discard(name)
        except Exception as error:  # whatever a subfolder holds, the others must still be followed
            fault = str(error) if isinstance(error, FevError | ValueError) else f"{error!r}."
            self._report(name, f"{fault} {'Its previous version keeps serving.' if current else 'It is not served.'}")

    def _check_new_name(self, name: str) -> None:
        check_overlay_name(name)
        if name in self._registry.names:
            raise ValueError("Another model already has this name.")
        if len(self._served) >= len(self._slots) - 1:  # one slot stays free for a replacement
            raise ValueError(f"The limit of {len(self._served)} overlays is reached (--max-overlays).")

    def _remove(self, name: str) -> None:
        self.broken.discard(name)
        self._handled.pop(name, None)
        if name in self._served:
            self._retire(name)
            self._registry.remove(name)
            logger.info("No longer serving %s", name)
            for waiting in self.broken - self._served.keys():  # it may have been refused for lack of room
                self._handled.pop(waiting, None)

    def _retire(self, name: str) -> None:
        if name in self._served:
            self._retired.append(self._served.pop(name))

    def _free_slot(self) -> int | None:
        self._retired = [entry for entry in self._retired if entry.requests]
        taken = {entry.adapter for entry in (*self._served.values(), *self._retired)}
        return next((slot for slot in self._slots if slot not in taken), None)

    def _report(self, name: str, fault: str) -> None:
        self.broken.add(name)
        self.failures += 1
        logger.error("--overlay-dir %s: %s", self._folder / name, fault)


def _versions(folder: Path) -> dict[str, object]:
    """A subfolder whose name begins with a dot is left out, so that an overlay can be prepared there.

    What can't be examined, such as a dangling symlink, counts as a broken subfolder and not as a removed one.
    """
    return {
        each.name: ([version_or_none(each / name) for name in overlay.FILES], overlay.nested_in(each))
        for each in sorted(folder.iterdir())
        if not each.name.startswith(".") and each.name != "lost+found" and not os.path.isfile(each)
    }
