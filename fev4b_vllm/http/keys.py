"""The server's API keys and their names, from FEV_API_KEY and from a file that is reloaded when it changes."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fev4b_vllm.errors import StartupError
from fev4b_vllm.file_version import version_or_none

logger = logging.getLogger(__name__)

NAME_OF_THE_VARIABLES_KEY = "default"
# Rejects a stray line such as "Not Found", and swapped columns, which would log a key as a name.
MIN_KEY_LENGTH = 16

_LINE = re.compile(r"([A-Za-z0-9_.@-]{1,64})[ \t]+([!-~]+)((?:[ \t]+[^#\s]\S*)*)(?:[ \t]+#.*)?")
_MODELS = re.compile(r"models=([^,]+(?:,[^,]+)*)")
_LONGEST_JOIN = 4096  # characters
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Key:
    """What a key may do. It doesn't hold the key itself."""

    name: str
    bulk: bool = False  # whether all its requests are bulk
    models: frozenset[str] | None = None  # the only ones that it can see and use


@dataclass
class KeyFile:
    keys: dict[bytes, Key] = field(default_factory=dict)  # by digest
    disputed: set[bytes] = field(default_factory=set)  # keys whose lines differ in their limits
    faults: list[str] = field(default_factory=list)  # these never quote a line, because it may hold a key

    @classmethod
    def read(cls, path: Path, earlier: Mapping[bytes, Key]) -> "KeyFile":
        if not path.is_file():
            return cls(faults=["it is not a file"])
        text = path.read_text("utf-8-sig", errors="replace")
        found = cls()
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if line and not line.startswith("#") and (fault := found._add(line, earlier)):
                found.faults.append(f"line {number} {fault}")
        if not found.keys and not found.faults:
            found.faults.append("it holds no key")
        return found

    def _add(self, line: str, earlier: Mapping[bytes, Key]) -> str | None:
        entry = _parse(line)
        if isinstance(entry, str):
            if first := _first_of_joined(line, earlier):
                self.keys.setdefault(*first)
                return "holds two keys, because the file had no final line break when one was added. Split the line"
            return entry
        digest, key = entry
        first_listed = self.keys.setdefault(digest, key)
        if replace(first_listed, name=key.name) != key:
            self.disputed.add(digest)
            return "gives an earlier line's key other limits"
        return None if first_listed == key else "gives an earlier line's key another name"


def _parse(line: str) -> tuple[bytes, Key] | str:
    """The key's digest and what it may do, or the line's fault."""
    if not (written := _LINE.fullmatch(line)):
        return "is not NAME KEY in ASCII, with a name of letters, digits and _.@-"
    name, secret, rest = written.groups()
    if len(secret) < MIN_KEY_LENGTH:
        return f"has a key of under {MIN_KEY_LENGTH} characters. Make one with `openssl rand -hex 24`"
    key = Key(name)
    for word in rest.split():
        if word == "bulk":
            key = replace(key, bulk=True)
        elif key.models is None and (listed := _MODELS.fullmatch(word)):
            key = replace(key, models=frozenset(listed[1].split(",")))
        else:
            return "has more after its key than `bulk` and one `models=NAME,NAME`, or lacks a line break"
    return _digest(secret), key


def _first_of_joined(line: str, earlier: Mapping[bytes, Key]) -> tuple[bytes, Key] | None:
    """The earlier entry that `line` begins with, if another entry was appended straight to it.

    `_parse` refuses a part that begins or ends with a space, so a mistyped limit after a key is never taken for this.
    """
    for cut in range(min(len(line), _LONGEST_JOIN)):
        first = _parse(line[:cut])
        if isinstance(first, tuple) and first in earlier.items() and isinstance(_parse(line[cut:]), tuple):
            return first
    return None


class Keys:
    def __init__(self, key: str | None, path: Path | None) -> None:
        if key is not None and not re.fullmatch(r"\s*[!-~]+\s*", key):
            raise StartupError("FEV_API_KEY must be printable ASCII without spaces, and not empty. Or unset it.")
        self.required = key is not None or path is not None  # stays true if the file is emptied or deleted
        self.file_is_broken = False
        self._fixed = {} if key is None else {_digest(key): Key(NAME_OF_THE_VARIABLES_KEY)}
        self._path = path
        self._from_file: dict[bytes, Key] = {}
        if path is not None:
            self._version_read = _version(path)
            file = KeyFile.read(path, {})
            if file.faults:
                raise StartupError(f"--api-key-file {path}: {file.faults[0]}.")
            self._from_file = file.keys

    def find(self, key: str) -> Key | None:
        digest = _digest(key)  # so that the lookup's timing reveals nothing about a key
        return self._from_file.get(digest) or self._fixed.get(digest)

    def reload(self) -> None:
        """Has the next poll read the file, even if it seems unchanged."""
        self._version_read = None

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
            file = KeyFile.read(path, self._from_file)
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
            self._from_file = file.keys
            logger.info("Read %s again. Its keys: %d", self._path, len(file.keys))
            return
        # Keep the old keys that are still listed: a typo must not lock everyone out, or keep a revoked key alive.
        kept = (self._from_file.keys() & file.keys.keys()) - file.disputed
        self._from_file = {digest: file.keys[digest] for digest in kept}
        message = "--api-key-file %s: %s. Until that is mended, only earlier keys that it still lists work: %d"
        logger.error(message, self._path, file.faults[0], len(self._from_file))


def _version(path: Path) -> object:
    return version_or_none(path) or "missing"


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
