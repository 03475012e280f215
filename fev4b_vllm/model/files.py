"""Read and hash a model's files, with errors that name the file and the remedy."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from fev4b_vllm.errors import StartupError
from fev4b_vllm.logs import logs_json

INDEX = "model.safetensors.index.json"


def damaged(path: Path, how: str) -> StartupError:
    return StartupError(f"{path} {how}. Fetch a fresh copy of it (hf download --force-download).")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for whatever goes wrong while its contents are used."""
    try:
        yield
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except OSError as error:
        raise StartupError(f"{path} can't be read ({error}). Check its permissions.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(path, f"is corrupt or incomplete ({type(error).__name__}: {error})") from None


@contextmanager
def json_file(path: Path) -> Iterator[dict[str, Any]]:
    with reading(path):
        yield json.loads(path.read_bytes())


def weight_files(folder: Path) -> list[Path]:
    """The index, if there is one, and the shards."""
    if not (folder / INDEX).exists():
        return [folder / (INDEX if any(folder.glob("model*-of-*.safetensors")) else "model.safetensors")]
    with json_file(folder / INDEX) as index:
        return [folder / INDEX, *(folder / shard for shard in sorted(set(index["weight_map"].values())))]


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    """Opening also proves that the file is as long as its header says."""
    with reading(path), safe_open(path, "numpy") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def date_of(path: Path) -> str:
    # The API requires a release date, and no model file states one.
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).date().isoformat()


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    shards = {path.name: tensor_shapes(path) for path in weight_files(folder) if path.name != INDEX}
    if (folder / INDEX).exists():
        with json_file(folder / INDEX) as index:
            for tensor, shard in index["weight_map"].items():
                if tensor not in shards[shard]:
                    raise damaged(folder / shard, f"lacks the tensor {tensor}")
    return {name: shape for shard in shards.values() for name, shape in shard.items()}


def weight_headers(folder: Path) -> list[tuple[str, list[int]]]:
    """Each tensor's dtype, in safetensors' spelling such as BF16, and its shape."""
    headers = []
    for path in weight_files(folder):
        if path.name != INDEX:
            with reading(path), safe_open(path, "numpy") as tensors:
                headers += [(each.get_dtype(), each.get_shape()) for each in map(tensors.get_slice, tensors.keys())]
    return headers


def file_size(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def hash_files(paths: Sequence[Path]) -> dict[Path, str]:
    digests = {}
    total = sum(map(file_size, paths))
    bar = tqdm(total=total, desc="Checking model files", unit="B", unit_scale=True, mininterval=1, disable=logs_json())
    with bar as progress:
        for path in paths:
            digest = hashlib.sha256()
            with reading(path), path.open("rb") as stream:
                while block := stream.read(1 << 22):
                    digest.update(block)
                    progress.update(len(block))
            digests[path] = digest.hexdigest()
            if _hub_sha256(path) not in (None, digests[path]):
                raise damaged(path, "is corrupt: its SHA-256 isn't the one it was downloaded with")
    return digests


def hash_listed_files(paths: Sequence[Path], manifest: Path) -> dict[Path, str]:
    """Refuses a file that isn't as `manifest` lists it. Fev's and pplx-decider's list theirs in the same way."""
    expected = {}
    with json_file(manifest) as content:
        for path in paths:  # sizes first, so that a half download fails before gigabytes are hashed
            size = file_size(path)
            entry = content["files"].get(path.relative_to(manifest.parent).as_posix())
            if entry is None:
                raise damaged(manifest, f"doesn't list {path}")
            if size != entry["bytes"]:
                raise damaged(path, f"has {size} bytes, where {manifest.name} lists {entry['bytes']}")
            expected[path] = entry["sha256"]
    digests = hash_files(paths)
    for path, digest in digests.items():
        if digest != expected[path]:
            raise damaged(path, f"is corrupt: its SHA-256 isn't the one in {manifest.name}")
    return digests


def _hub_sha256(path: Path) -> str | None:
    """The SHA-256 after which a Hub cache names a large file: models--ORG--NAME/blobs/SHA256.

    That blob may itself link to a store that all repositories share, where the names are another kind of hash.
    """
    while path.is_symlink():
        target = path.parent / path.readlink()
        path = target.parent.resolve() / target.name
        if path.match("models--*/blobs/*") and re.fullmatch("[0-9a-f]{64}", path.name):
            return path.name
    return None


def fingerprint(digests: Mapping[Path, str], *more: object) -> str:
    """The same for the same contents, wherever the folder lies."""
    return hashlib.sha256(repr((sorted(digests.values()), more)).encode()).hexdigest()
