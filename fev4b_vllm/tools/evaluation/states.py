"""Hashes that tell whether two rows have the same state."""

import hashlib
import json
import unicodedata
from typing import Any


def exact_hash(state: Any) -> str:
    """The hash by which Fev's trainer lists its rows in adaptation.json."""
    text = json.dumps(state, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def loose_hash(state: Any) -> int:
    """Ignores case, spacing, and how a letter is encoded."""
    return int(exact_hash(_normalised(state)), 16)


def _normalised(value: Any) -> Any:
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    if isinstance(value, dict):
        return {key: _normalised(each) for key, each in value.items()}
    return list(map(_normalised, value)) if isinstance(value, list) else value
