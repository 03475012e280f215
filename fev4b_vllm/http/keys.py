"""The server's API keys and their names, from FEV_API_KEY and from a file that is reloaded when it changes."""

import asyncio
import hashlib
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from fev4b_vllm.errors import StartupError
from fev4b_vllm.file_version import file_version

logger = logging.getLogger(__name__)

NAME_OF_THE_VARIABLES_KEY = "default"
# Rejects a stray line such as "Not Found", and swapped columns, which would log a key as a name.
MIN_KEY_LENGTH = 16

_LINE = re.compile(r"([A-Za-z0-9_.@-]{1,64})[ \t]+([!-~]+)(?:[ \t]+#.*)?")
_POLL_SECONDS = 0.25


@dataclass
class KeyFile:
    names: dict[bytes, str] = field(default_factory=dict)  # by the key's digest
    faults: list[str] = field(default_factory=list)  # these never quote a line, because it may hold a key

    @classmethod
    def read(cls, path: Path) -> "KeyFile":
        if not path.is_file():
            return cls(faults=["it is not a file"])
        text = path.read_text("utf-8-sig", errors="replace")
        found = cls()
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if line and not line.startswith("#") and (fault := found._add(line)):
                found.faults.append(f"line {number} {fault}")
        if not found.names and not found.faults:
            found.faults.append("it holds no key")
        return found

    def _add(self, line: str) -> str | None:
        if not (written := _LINE.fullmatch(line)):
            return "is not NAME KEY in ASCII, with a name of letters, digits and _.@-"
        name, key = written.groups()
        if len(key) < MIN_KEY_LENGTH:
            return f"has a key of under {MIN_KEY_LENGTH} characters. Make one with `openssl rand -hex 24`"
        if self.names.setdefault(_digest(key), name) != name:
            return "gives an earlier line's key another name"
        return None


class Keys:
    def __init__(self, key: str | None, path: Path | None) -> None:
        if key is not None and not re.fullmatch(r"\s*[!-~]+\s*", key):
            raise StartupError("FEV_API_KEY must be printable ASCII without spaces, and not empty. Or unset it.")
        self.required = key is not None or path is not None  # stays true if the file is emptied or deleted
        self.file_is_broken = False
        self._fixed = {} if key is None else {_digest(key): NAME_OF_THE_VARIABLES_KEY}
        self._path = path
        self._from_file: dict[bytes, str] = {}
        if path is not None:
            self._version_read = _version(path)
            file = KeyFile.read(path)
            if file.faults:
                raise StartupError(f"--api-key-file {path}: {file.faults[0]}.")
            self._from_file = file.names

    def name_of(self, key: str) -> str | None:
        digest = _digest(key)  # so that the lookup's timing reveals nothing about a key
        return self._from_file.get(digest) or self._fixed.get(digest)

    async def follow_file(self) -> None:
        last_seen = None
        while self._path is not None:
            await asyncio.sleep(_POLL_SECONDS)
            last_seen = await asyncio.to_thread(self.poll, self._path, last_seen)

    def poll(self, path: Path, last_seen: object) -> object:
        """Reloads a changed file only after two polls see the same version, so as not to read a half-written key."""
        version = _version(path)
        if version != last_seen or version == self._version_read:
            return version
        try:
            file = KeyFile.read(path)
        except OSError as error:  # it may be temporary, so the next poll tries again
            if self._from_file or not self.file_is_broken:
                self._adopt(KeyFile(faults=[f"it can't be read ({error.strerror})"]))
            self._version_read = None
            return version
        if _version(path) == version:
            self._version_read = version
            self._adopt(file)
        return version

    def _adopt(self, file: KeyFile) -> None:
        self.file_is_broken = bool(file.faults)
        if not file.faults:
            self._from_file = file.names
            logger.info("Read %s again. Its keys: %d", self._path, len(file.names))
            return
        # Keep the old keys that are still listed: a typo must not lock everyone out, or keep a revoked key alive.
        self._from_file = {digest: name for digest, name in self._from_file.items() if digest in file.names}
        message = "--api-key-file %s: %s. Until that is mended, only earlier keys that it still lists work: %d"
        logger.error(message, self._path, file.faults[0], len(self._from_file))


def _version(path: Path) -> object:
    try:
        return file_version(path)
    except OSError:
        return "missing"


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
