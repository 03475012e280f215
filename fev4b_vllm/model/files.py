"""Read and hash a model's files, with errors that name the file and the remedy."""

import hashlib
import json
import logging
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from fev4b_vllm.errors import StartupError
from fev4b_vllm.logs import shows_progress_bars
from fev4b_vllm.model.schemas import Manifest, ModelFile, WeightIndex

logger = logging.getLogger(__name__)

File = TypeVar("File", bound=ModelFile)

INDEX = "model.safetensors.index.json"
_DOWNLOAD_AGAIN = "Fetch a fresh copy of it (hf download --force-download)."


def damaged(path: Path, how: str, remedy: str = _DOWNLOAD_AGAIN) -> StartupError:
    return StartupError(f"{path} {how}. {remedy}")


@contextmanager
def reading(path: Path, remedy: str = _DOWNLOAD_AGAIN) -> Iterator[None]:
    """Blame `path` for whatever goes wrong while its contents are used."""
    try:
        yield
    except FileNotFoundError:
        raise damaged(path, "is missing", remedy) from None
    except OSError as error:
        raise StartupError(f"{path} can't be read ({error}). Check its permissions.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(path, f"is corrupt or incomplete ({type(error).__name__}: {error})", remedy) from None


def read_bytes(path: Path, remedy: str = _DOWNLOAD_AGAIN) -> bytes:
    with reading(path, remedy):
        return path.read_bytes()


def read_json(path: Path, schema: type[File], remedy: str | None = None) -> File:
    """`remedy` is for a file that the user wrote. Any other is either damaged, or of a model that we can't run."""
    with reading(path, remedy or _DOWNLOAD_AGAIN):
        document = json.loads(path.read_bytes())
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "its content"
        found = "missing" if first["type"] == "missing" else f"{reprlib.repr(first['input'])} ({first['msg']})"
        raise StartupError(f"{path}: {key} is {found}. {remedy or schema.remedy}") from None


def has_any(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def weight_files(folder: Path) -> list[Path]:
    """The index, if there is one, and the shards."""
    if not (folder / INDEX).exists():
        return [folder / (INDEX if any(folder.glob("model*-of-*.safetensors")) else "model.safetensors")]
    shards = set(read_json(folder / INDEX, WeightIndex).weight_map.values())
    return [folder / INDEX, *(folder / shard for shard in sorted(shards))]


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    """Opening also proves that the file is as long as its header says."""
    with reading(path), safe_open(path, "numpy") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def date_of(path: Path) -> str:
    # The API requires a release date, and no model file states one.
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).date().isoformat()


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    shards = {path: tensor_shapes(path) for path in weight_files(folder) if path.name != INDEX}
    if (folder / INDEX).exists():
        for tensor, shard in read_json(folder / INDEX, WeightIndex).weight_map.items():
            if tensor not in shards[folder / shard]:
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


def hash_files(paths: Sequence[Path], manifest: Path | None = None) -> dict[Path, str]:
    """Refuses a file that isn't as `manifest` lists it, or as it was downloaded."""
    listed = check_sizes(paths, manifest) if manifest else {}
    digests = {}
    total = sum(map(file_size, paths))
    logger.info("Checking the files in %s (%.1f GB)", paths[0].parent, total / 1e9)
    with tqdm(total=total, unit="B", unit_scale=True, mininterval=1, disable=not shows_progress_bars()) as progress:
        for path in paths:
            digest = hashlib.sha256()
            with reading(path), path.open("rb") as stream:
                while block := stream.read(1 << 22):
                    digest.update(block)
                    progress.update(len(block))
            digests[path] = digest.hexdigest()
            if _hub_sha256(path) not in (None, digests[path]):
                raise damaged(path, "is corrupt: its SHA-256 isn't the one it was downloaded with")
            if manifest and listed[path] != digests[path]:
                raise damaged(path, f"is corrupt: its SHA-256 isn't the one in {manifest.name}")
    return digests


def check_sizes(paths: Sequence[Path], manifest: Path) -> dict[Path, str]:
    """So that a half download fails before gigabytes are hashed. Returns the digests that `manifest` lists."""
    listed, digests = read_json(manifest, Manifest).files, {}
    for path in paths:
        size = file_size(path)
        entry = listed.get(path.relative_to(manifest.parent).as_posix())
        if entry is None:
            raise damaged(manifest, f"doesn't list {path}")
        if size != entry.bytes:
            raise damaged(path, f"has {size} bytes, where {manifest.name} lists {entry.bytes}")
        digests[path] = entry.sha256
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
