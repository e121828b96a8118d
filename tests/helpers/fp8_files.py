"""Folders of tiny models in FP8, as transformers and compressed-tensors write them."""

import re
from unittest.mock import patch

import torch
import transformers
from checkpoints import write
from models import edit_config, pretrained, stored_tensors, tiny
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

# Several squares along each axis of the experts, and whole ones in attention.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 384}
# The first is transformers' quantizer on each weight of a file, which gives what DeepSeek and Qwen publish.
# The others are presets of compressed-tensors, with a scale for each square, channel and tensor.
WRITERS = "fp8", "FP8_BLOCK", "FP8_DYNAMIC", "FP8"


def uneven(kind="qwen3_moe", **changes):
    """Returns a model whose rows and columns differ in size, so that a scale in the wrong place shows."""
    model = tiny(kind, **WIDE | changes)
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3:
            experts, rows, width = weight.shape
            weight.data *= torch.rand(experts, rows, 1) * torch.rand(experts, 1, width)
    return model


def save_by_transformers(folder, **arguments):
    """Quantizes a model as it loads, and saves it. Returns the codes and scales that it held, by key."""
    uneven().save_pretrained(folder)
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    # It asks for a GPU, but quantizes in plain torch.
    with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = pretrained(folder, quantization_config=config)
    model.save_pretrained(folder, **arguments)
    return model.state_dict()


def save_in_fp8(folder, writer, kind="qwen3_moe", targets=r"(_proj|\.w[123])\.weight", **changes):
    """Returns the tensors. `targets` picks the weights to quantize."""
    uneven(kind, **changes).save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    modules = [name.removesuffix(".weight") for name in tensors if re.search(targets, name)]
    ignore = [name.removesuffix(".weight") for name in tensors if not re.search(targets, name)]
    if writer == "fp8":
        config = transformers.FineGrainedFP8Config(modules_to_not_convert=ignore)
        quantize = Fp8Quantize(FineGrainedFP8HfQuantizer(config))
        for module in modules:
            tensors |= quantize.convert({f"{module}.weight": [tensors[f"{module}.weight"]]})
        write(folder, tensors)
        edit_config(folder, quantization_config=config.to_dict())
        return tensors

    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    scheme = preset_name_to_scheme(writer, ["Linear"])
    for module in modules:
        parts = _compressed(tensors[f"{module}.weight"], scheme)
        tensors |= {f"{module}.{ending}": part for ending, part in parts.items()}
    write(folder, tensors)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format="float-quantized",
        quantization_status="compressed",
        ignore=ignore,
    )
    edit_config(folder, quantization_config=config.model_dump(mode="json"))
    return tensors


def _compressed(weight, scheme):
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(weight)
    initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    shared = {"block": (128, 128), "channel": (1, weight.shape[1]), "tensor": weight.shape}
    amax = torch.nn.functional.max_pool2d(weight[None].abs(), shared[scheme.weights.strategy], ceil_mode=True)
    layer.weight_scale.data = calculate_qparams(-amax, amax, scheme.weights)[0].view(layer.weight_scale.shape)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.5)
    compress_module(layer)
    return {name: tensor.clone() for name, tensor in layer.state_dict().items()}


def decoded(codes, scales):
    """Returns one matrix in BF16, from a scale for the tensor, each channel or each square."""
    rows, width = codes.shape
    scales = scales.float().view(len(scales) if scales.ndim else 1, -1)
    row = torch.arange(rows) // {1: rows, rows: 1}.get(len(scales), 128)
    column = torch.arange(width) // (width if scales.shape[1] == 1 else 128)
    return (codes.float() * scales[row[:, None], column]).bfloat16()


def in_bf16(tensors):
    """Returns the checkpoint that FP8 tensors stand for."""
    weights = {name: tensor for name, tensor in tensors.items() if not re.search("_scale(_inv)?$", name)}
    for name, codes in weights.items():
        if codes.itemsize == 1:
            scales = tensors.get(f"{name}_scale_inv", tensors.get(f"{name}_scale"))
            each = map(decoded, codes, scales)
            weights[name] = decoded(codes, scales) if codes.ndim == 2 else torch.stack([*each])
    return weights


def twin_in_bf16(folder, out):
    """Writes the model with the values of the FP8 one in `folder`."""
    out.mkdir()
    write(out, in_bf16(stored_tensors(folder)))
    (out / "config.json").write_bytes((folder / "config.json").read_bytes())
    edit_config(out, quantization_config=None, transformers_weights=None, prime_options=None)
    return out
