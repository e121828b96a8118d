"""Gives a merged export the tokenizer that was saved with its adapter, since training may have changed it."""

import json
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from transformers import AutoTokenizer

from ._host import find_file

# If the base model's copies of these files were kept, they would override the new tokenizer's settings.
_SETTINGS = "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"


class TrainedTokenizer:
    """The tokenizer in an adapter's folder. If there is none, the methods change nothing."""

    def __init__(self, adapter: str | None) -> None:
        is_saved = adapter is not None and find_file(adapter, "tokenizer_config.json")
        self._tokenizer = AutoTokenizer.from_pretrained(adapter) if is_saved else None

    def kept(self, files: Iterable[Path]) -> list[Path]:
        """Returns the base model's `files`, without those that would override this tokenizer."""
        patterns = () if self._tokenizer is None else _SETTINGS
        return [file for file in files if not any(fnmatch(str(file), pattern) for pattern in patterns)]

    def write(self, folder: Path) -> None:
        """Saves the tokenizer, and makes generation stop at its EOS token too, as `Trainer` does."""
        if self._tokenizer is None:
            return
        self._tokenizer.save_pretrained(folder)
        if not (file := folder / "generation_config.json").exists():
            file = folder / "config.json"
        settings, end = json.loads(file.read_bytes()), self._tokenizer.eos_token_id
        ends = settings.get("eos_token_id")
        ends = [ends] if isinstance(ends, int) else ends or []
        if end is not None and end not in ends:
            file.write_text(json.dumps(settings | {"eos_token_id": [end, *ends]}, indent=2) + "\n")
