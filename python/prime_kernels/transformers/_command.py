"""Makes an NVFP4 checkpoint of a BF16 one, for `python -m prime_kernels quantize`."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ._experts import in_our_layout
from ._host import find_file
from ._load import load_observed

# What a tokenizer or a processor may be made of.
_OTHER_FILES = """added_tokens.json chat_template.jinja chat_template.json merges.txt preprocessor_config.json
processor_config.json special_tokens_map.json tekken.json tokenizer.json tokenizer.model tokenizer_config.json
video_preprocessor_config.json vocab.json vocab.txt"""


def quantize_model(
    name_or_path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    max_shard_size: str = "5GB",
    **options: Any,
) -> str:
    """Writes a BF16 model with its experts in NVFP4, and returns a line on size and error.

    Any `options` take the place of the model's `prime_options`. With neither, the scales are searched.

    Example:
        >>> quantize_model("Qwen/Qwen3-30B-A3B", "qwen3-nvfp4")  # doctest: +SKIP
    """
    name, out = os.fspath(name_or_path), Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"out must be a new or empty folder, but {out} is not")
    config = AutoConfig.from_pretrained(name)
    options = (
        options
        or getattr(config, "prime_options", None)
        or getattr(config.get_text_config(), "prime_options", None)
        or {"scale_search": True}
    )
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as folder:
        sums = _write(name, out, Path(folder), max_shard_size, options)
    for file in _OTHER_FILES.split():
        if found := find_file(name, file):
            shutil.copyfile(found, out / file)
    return (
        f"{out}: the experts went from {sums['before'] / 2**20:.4g} to {sums['after'] / 2**20:.4g} MiB, "
        f"with a relative RMS error of {(sums['error'] / (sums['norm'] or 1)) ** 0.5:.3f}"
        f"{' after a scale search' if options.get('scale_search') else ''}"
    )


def _write(
    name: str, out: Path, scratch: Path, max_shard_size: str, options: dict[str, Any]
) -> dict[str, float]:
    """Each weight waits in a file of `scratch`, so the model need not fit in memory."""
    sums = dict.fromkeys(("before", "after", "error", "norm"), 0.0)
    files = (scratch / str(index) for index in itertools.count())

    def observe(module: Any, name: str, original: Tensor) -> None:
        frozen = getattr(module, name)
        sums["before"] += original.nbytes
        sums["after"] += sum(part.nbytes for part in frozen.buffers())
        for got, want in zip(frozen.dequantize(), in_our_layout(module, name, original), strict=True):
            sums["error"] += (got.float() - want.float()).square().sum().item()
            sums["norm"] += want.float().square().sum().item()
        torch.save(frozen, file := next(files))
        setattr(module, name, torch.load(file, mmap=True, weights_only=True))

    model = load_observed(name, "nvfp4_a16", observe, {"prime_options": options})
    if not sums["before"]:
        raise ValueError(f"the model must have experts in BF16, but those of {name} are in 4 bits already")
    model.save_pretrained(out, max_shard_size=max_shard_size)
    return sums
