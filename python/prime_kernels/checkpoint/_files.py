"""Reads tensors from safetensors files, and rewrites one such file atomically."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .._runtime.checks import wrong_shape

_SUFFIX = ".safetensors"
_INDEX = "*.safetensors.index.json"
# A safetensors file starts with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8


class Checkpoint(ExitStack):
    """Looks up a checkpoint's tensors by name. As a context manager, it closes its files on exit.

    The source is a safetensors file, an index, a folder that holds either, a list of files, or a dict of
    tensors. `files` maps each tensor's name to its file. A shard that an index lists is opened when it is
    first needed, and a tensor's bytes are read when they are first used.
    """

    def __init__(self, source: str | os.PathLike[str] | Sequence[str] | Mapping[str, Tensor]) -> None:
        super().__init__()
        self._open_files: dict[Path, Any] = {}
        self._tensors = dict(source) if isinstance(source, Mapping) else {}
        self.path, self.folder = Path("the given tensors"), None
        self.files = dict.fromkeys(self._tensors, self.path)
        if isinstance(source, Mapping):
            return
        sources = [Path(source)] if isinstance(source, str | os.PathLike) else [*map(Path, source)]
        self.folder = sources[0] if sources[0].is_dir() else sources[0].parent
        self.path = sources[0] if len(sources) == 1 else self.folder
        if not self.path.exists():
            raise FileNotFoundError(f"There is no checkpoint at {self.path}")
        if sources[0].is_dir():
            sources = sorted(self.path.glob(_INDEX)) or sorted(self.path.glob(f"*{_SUFFIX}"))
        # Skip the hidden "._" file that macOS leaves beside each file that it copies.
        for file in (file for file in sources if not file.name.startswith("._")):
            found = (
                _read_index(file) if file.suffix == ".json" else dict.fromkeys(self._open(file).keys(), file)
            )
            if twice := found.keys() & self.files.keys():
                name = min(twice)
                raise ValueError(
                    f"{name} is in both {self.files[name]} and {found[name]}: name the file or index to read"
                )
            self.files |= found

    def read(self, name: str) -> Tensor:
        """Returns a tensor as it is stored. Raises `ValueError` if the tensor is missing or truncated."""
        if name not in self.files:
            raise ValueError(f"{name} is missing from {self.path}")
        if name in self._tensors:
            return self._tensors[name]
        try:
            return self._open(self.files[name]).get_tensor(name)
        except (FileNotFoundError, SafetensorError, ValueError) as error:
            raise ValueError(f"{name} cannot be read from {self.files[name]}: {error}") from None

    def add(self, name: str, tensor: Tensor, like: str) -> None:
        """Makes `tensor`, a slice of the stored tensor `like`, readable as `name`. No file changes."""
        self._tensors[name], self.files[name] = tensor, self.files[like]

    def dtype(self, name: str) -> torch.dtype | None:
        """Returns a tensor's dtype, or None if there is no such tensor."""
        return self.read(name).dtype if name in self.files else None

    def read_bytes(self, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """Reads a tensor that must have one of `dtypes` and, if any are given, one of `shapes`.

        A tensor with one-byte elements is returned as uint8.
        """
        tensor = self.read(name)
        if tensor.dtype not in dtypes:
            raise ValueError(
                f"{name} must have dtype {dtypes[0]}, as in quantized weights, but has {tensor.dtype}"
            )
        if shapes and tensor.shape not in shapes:
            raise wrong_shape(name, tensor.shape, f"have shape {list(shapes[0])}")
        return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor

    def metadata(self) -> dict[str, str]:
        """Returns the merged metadata of the safetensors files that have been opened so far."""
        return {
            key: value for file in self._open_files.values() for key, value in (file.metadata() or {}).items()
        }

    def _open(self, file: Path) -> Any:
        if file not in self._open_files:
            try:
                self._open_files[file] = self.enter_context(safe_open(file, "pt"))
            except SafetensorError as error:
                cut = _first_truncated(file)
                cause = f"is truncated in {cut}" if cut else f"is not a whole safetensors file ({error})"
                raise ValueError(f"{file} {cause}") from None
        return self._open_files[file]


def file_to_write(path: Path, prefix: str) -> Path:
    """Returns the file in which to save the layer `prefix`.

    If `path` is a folder, that is the file which already holds the layer, or else `model.safetensors`.
    """
    folder = path.parent if path.suffix == _SUFFIX else path
    if index := next(folder.glob(_INDEX), None):
        raise ValueError(f"path must not be in a sharded checkpoint, but {index} lies beside it")
    if path.suffix == _SUFFIX:
        return path
    default, holders = folder / f"model{_SUFFIX}", []
    for file in sorted(folder.glob(f"[!.]*{_SUFFIX}")):
        with Checkpoint(file) as checkpoint:
            holders += [file] * any(name.startswith(prefix) for name in checkpoint.files)
    if len(holders) > 1:
        raise ValueError(f"path must name one file, since {holders[0]} and {holders[1]} both have {prefix}")
    return holders[0] if holders else default


def rewrite(path: Path, prefix: str, change: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
    """Atomically replaces a file's tensors under `prefix` with the result of `change`.

    `change` takes and returns names without the prefix. A lock file makes concurrent writers take turns.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(path.with_name(f".{path.name}.lock")),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder,
    ):
        draft, tensors = Path(folder, path.name), {}
        metadata: dict[str, str] | None = {"format": "pt"}
        # Safetensors creates files that only their owner can read. Keep the old file's permissions instead,
        # or those of an ordinary new file.
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        if path.exists():
            with Checkpoint(path) as old:
                tensors, metadata = {name: old.read(name) for name in old.files}, old.metadata() or None
        layer = {
            name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)
        }
        save_file(
            tensors | {prefix + name: tensor for name, tensor in change(layer).items()}, draft, metadata
        )
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def _read_index(index: Path) -> dict[str, Path]:
    try:
        return {
            name: index.parent / file for name, file in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{index} must be JSON with a weight_map of tensors to files, but gave {error!r}"
        ) from None


def _first_truncated(file: Path) -> str | None:
    """Returns the first tensor that extends past the end of the file, or None if the header shows none."""
    size = file.stat().st_size - _LENGTH_BYTES
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > size:
            return None
        try:
            ends = [
                (entry["data_offsets"][1], name)
                for name, entry in json.loads(stream.read(length)).items()
                if name != "__metadata__"
            ]
            return min(cut for cut in ends if cut[0] > size - length)[1]
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
