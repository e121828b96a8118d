"""ModelOpt exports a tiny model of each family into a folder. It patches transformers, so it runs alone."""

import copy
import sys
from pathlib import Path

import modelopt.torch.quantization as quantization
import torch
from modelopt.torch.export import export_hf_checkpoint
from models import FAMILIES, tiny

# Only calibration's forward pass would use it, and it needs a GPU.
quantization.nn.TensorQuantizer._fake_quantize = lambda self, values: values

for name, kind, config in [
    *((kind, kind, quantization.NVFP4_EXPERTS_ONLY_CFG) for kind in FAMILIES),
    ("dense_too", "glm4_moe", quantization.NVFP4_DEFAULT_CFG),
    ("fp8_tensors", "glm4_moe", quantization.FP8_DEFAULT_CFG),
    ("fp8_channels", "glm4_moe", quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG),
]:
    model = tiny(kind)
    model.config.architectures = [type(model).__name__]
    quantization.quantize(
        model, copy.deepcopy(config), lambda model: model(torch.arange(90)[None], use_cache=False)
    )
    export_hf_checkpoint(model, export_dir=Path(sys.argv[1], name))
