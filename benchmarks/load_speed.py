"""Times `load_model` on a random MXFP4 checkpoint with gpt-oss-20b's shapes, and reports the peak memory.

python load_speed.py FOLDER [--layers 24]    # writes 13 GiB to FOLDER, and reuses them on the next run
"""

import argparse
import json
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from prime_kernels.transformers import load_model

BLOCK = 32


def random_tensors(name: str, shape: torch.Size) -> dict[str, Tensor]:
    """Returns random tensors for the weight `name`, as gpt-oss stores it: only experts are in MXFP4."""
    if len(shape) < 3:
        values = torch.empty(shape, dtype=torch.bfloat16)
        return {name: values.fill_(1) if "norm" in name else values.normal_(std=0.02)}
    blocks = shape[0], shape[2], shape[1] // BLOCK
    return {
        f"{name}_blocks": torch.randint(256, (*blocks, BLOCK // 2), dtype=torch.uint8),
        f"{name}_scales": torch.randint(117, 122, blocks, dtype=torch.uint8),
    }


def write(folder: Path, layers: int) -> None:
    """Writes the checkpoint, with one file for each layer and one for each weight outside the layers."""
    config = transformers.AutoConfig.for_model("gpt_oss", num_hidden_layers=layers, num_local_experts=32)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    folder.mkdir(exist_ok=True)
    files: dict[str, str] = {}
    for index, (_, names) in enumerate(groupby(weights, lambda name: name.split(".")[:3])):
        tensors = {
            key: tensor for name in names for key, tensor in random_tensors(name, weights[name].shape).items()
        }
        save_file(tensors, folder / (file := f"model-{index}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)


def measure(folder: Path) -> dict[str, Any]:
    on_gpu, start = torch.cuda.is_available(), time.perf_counter()
    model = load_model(folder, device_map="cuda" if on_gpu else "cpu", use_kernels=False)
    if on_gpu:
        torch.cuda.synchronize()
    report = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "layers": model.config.num_hidden_layers,
        "seconds": time.perf_counter() - start,
        "model_bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
        # The resident set includes the pages of the memory-mapped checkpoint.
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
    }
    with torch.no_grad():
        assert model(torch.arange(8, device=model.device)[None]).logits.isfinite().all()
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=24)
    cli = parser.parse_args()
    if not (cli.folder / "config.json").exists():
        # Another process writes the checkpoint, so that its memory does not count toward this one's peak.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(write, cli.folder, cli.layers).result()
    print(json.dumps(measure(cli.folder)))
