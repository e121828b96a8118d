"""Replaces the checkpoint in a folder so that either the old or the new one is on disk whole at all times."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

CONFIG = "config.json"
_SCRATCH = ".unfinished-"


def leftovers(folder: Path) -> list[Path]:
    """Returns the scratch folders of saves that were killed."""
    return list(folder.glob(f"{_SCRATCH}*"))


@contextmanager
def replacing(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """Yields an empty draft folder, whose files replace the checkpoint in `folder` when the block ends.

    The draft lies in a hidden scratch folder inside `folder`. All old files move to the scratch folder's
    `old` before any new file moves in. The config is the first to leave and the last to arrive, so a folder
    that a kill left half changed cannot be loaded by mistake.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # A killed save that had begun to move files may hold the only whole checkpoint. Its scratch folder is
    # kept until this save has succeeded.
    _remove([scratch for scratch in leftovers(folder) if not (scratch / "old").exists()])
    scratch = Path(tempfile.mkdtemp(dir=folder, prefix=_SCRATCH))
    try:
        # The draft has the folder's name, because `push_to_hub` takes the repository's name from it.
        (draft := scratch / "new" / folder.resolve().name).mkdir(parents=True)
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        moves = _moves(folder, draft, scratch / "old", variant)
        (scratch / "old").mkdir()
    except BaseException as error:
        _remove([scratch])
        if isinstance(error, SafetensorError):
            raise OSError(f"{folder} cannot be written: {error}") from None
        raise
    try:
        _move(moves)
    finally:
        # If Ctrl-C interrupted the renames, finish the few that remain.
        _move(moves)
        _remove(leftovers(folder))


def _moves(folder: Path, draft: Path, old: Path, variant: str | None) -> list[tuple[Path, Path]]:
    """Returns the renames, in order, that move the old checkpoint into `old` and the draft into `folder`."""
    tag = "" if variant is None else re.escape(f".{variant}")
    weights = re.compile(
        rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json|hf_quant_config\.json"
    )
    new = sorted((file.name for file in draft.iterdir()), key=lambda name: name == CONFIG)
    gone = [file.name for file in folder.iterdir() if file.name in new or weights.fullmatch(file.name)]
    gone.sort(key=lambda name: name != CONFIG)
    return [(folder / name, old / name) for name in gone] + [(draft / name, folder / name) for name in new]


def _move(moves: list[tuple[Path, Path]]) -> None:
    """Performs the renames, and removes each from the list, so that a second call resumes the first."""
    while moves:
        if os.path.lexists(moves[0][0]):
            moves[0][0].replace(moves[0][1])
        del moves[0]


def _remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
