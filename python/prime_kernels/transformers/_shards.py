"""Finds a model's files, and writes tensors as the shards of a checkpoint."""

import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

# Other copies of the weights, which would not be quantized and which an engine might load instead.
_OTHER_WEIGHTS = (
    "pytorch_model*.bin*",
    "consolidated*",
    "*.gguf",
    "original/*",
    "metal/*",
    "checkpoint-*/*",
    "optimizer.pt",
)
_NOT_THE_MODELS = ".git/*", ".cache/*", ".unfinished-*"
_WEIGHTS = re.compile(r"model(\.\w+)?(-\d+-of-\d+)?\.safetensors(\.index(\.\w+)?\.json)?")


def size_in_bytes(max_shard_size: int | str) -> int:
    """Parses a size such as "5GB". The units are powers of 1000, as in `save_pretrained`."""
    if not (found := re.fullmatch(r"(\d+\.?\d*) *(|KB|MB|GB|TB)", str(max_shard_size).strip().upper())):
        raise ValueError(f"max_shard_size must be a size such as '5GB', but got {max_shard_size!r}")
    return int(float(found[1]) * 1000 ** ("", "KB", "MB", "GB", "TB").index(found[2]))


def folder_of(name: str, revision: str | None) -> Path:
    if os.path.isdir(name):
        return Path(name)
    return Path(snapshot_download(name, revision=revision, ignore_patterns=list(_OTHER_WEIGHTS)))


def weights_in(folder: Path) -> Path:
    """Returns the file or the index that transformers would load."""
    for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(
        f"{folder} has no {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}: save_pretrained writes those"
    )


def other_files(folder: Path, skipped: Iterable[Path]) -> list[Path]:
    """Returns the model's files that hold none of its weights, relative to `folder`."""
    skipped, found = {path.resolve() for path in skipped}, []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if Path(parent, name).resolve() not in skipped]
        found += [Path(parent, name) for name in files if Path(parent, name).resolve() not in skipped]
    names = [file.relative_to(folder) for file in found]
    return [
        name
        for name in names
        if not _WEIGHTS.fullmatch(str(name))
        and not any(fnmatch(str(name), pattern) for pattern in _OTHER_WEIGHTS + _NOT_THE_MODELS)
    ]


def write_shards(folder: Path, groups: Iterable[dict[str, Tensor]], limit: int) -> None:
    """Writes `groups` as numbered shards with an index, or as one file if they all fit in `limit` bytes.

    One shard is held in memory at a time. A group is never split, so a shard exceeds `limit` only if a single
    group does.
    """
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        (file := folder / f"{len(shards)}.shard").touch()
        # Safetensors creates files that only their owner can read, so restore an ordinary file's permissions.
        mode = file.stat().st_mode
        save_file(held, file, {"format": "pt"})
        file.chmod(mode)
        shards.append(list(held))
        held.clear()

    for group in groups:
        more = sum(tensor.nbytes for tensor in group.values())
        if held and size + more > limit:
            flush()
            size = 0
        held |= group
        size, total = size + more, total + more
    flush()
    count = len(shards)
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    for index, file in enumerate(files if count > 1 else [SAFE_WEIGHTS_NAME]):
        (folder / f"{index}.shard").rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2, sort_keys=True)
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(text + "\n")
