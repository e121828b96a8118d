"""Checkpoints of NVFP4 and MXFP4 experts, made without the package."""

import json
import re

import torch
from reference import decode_nvfp4
from safetensors.torch import save_file

PREFIX = "model.layers.1.mlp.experts"
EXPERTS, DIM, INNER = 12, 96, 160
SHAPES = {"gate": (INNER, DIM), "up": (INNER, DIM), "down": (DIM, INNER)}
CONVENTIONS = ("modelopt", "compressed-tensors")


def checkpoint(convention="modelopt"):
    """Random tensors by name, and the `gate_up` and `down` that they stand for, in FP64."""
    tensors, values = (
        {"model.layers.10.mlp.experts.0.up_proj.weight": torch.ones(3)},
        {part: [] for part in SHAPES},
    )
    for expert in range(EXPERTS):
        for part, (rows, k) in SHAPES.items():
            stem, factor = f"{PREFIX}.{expert}.{part}_proj.", torch.rand(()) / 2000 + 1e-4
            codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
            scales = torch.randint(0x50, 0x7F, (rows, k // 16), dtype=torch.uint8)
            tensors[stem + "weight_scale"] = scales.view(torch.float8_e4m3fn)
            if convention == "modelopt":
                tensors |= {
                    stem + "weight": codes,
                    stem + "weight_scale_2": factor,
                    stem + "input_scale": torch.ones(()),
                }
            else:
                tensors |= {stem + "weight_packed": codes, stem + "weight_global_scale": 1 / factor[None]}
            values[part].append(decode_nvfp4(codes, scales).double() * factor)
    gate, up, down = (torch.stack(experts) for experts in values.values())
    return tensors, (torch.cat([gate, up], 1), down)


def fused(tensors):
    """With the gate's global scale for both halves."""

    def stack(part, suffix):
        return torch.stack([tensors[f"{PREFIX}.{expert}.{part}_proj.{suffix}"] for expert in range(EXPERTS)])

    result = {}
    for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        stem = f"{PREFIX}.{name}_proj"
        result[stem] = torch.cat([stack(part, "weight") for part in parts], 1)
        result[f"{stem}_weight_scale"] = torch.cat([stack(part, "weight_scale") for part in parts], 1)
        result[f"{stem}_weight_scale_2"] = stack(parts[0], "weight_scale_2")
    return result


def mxfp4(*shape, span=18):
    """Each row has the whole span of scales. One block of zeros has a scale far outside it."""
    *rows, width = shape
    codes = torch.randint(256, (*rows, width // 32, 16), dtype=torch.uint8) | 1
    scales = torch.randint(span, (*rows, width // 32))
    scales[..., 0], scales[..., 1] = 0, span - 1
    scales += torch.randint(90, 110, (*rows, 1)) if span > 3 else 120
    codes[..., 0, -1, :], scales[..., 0, -1] = 0x80, 3
    return codes, scales.to(torch.uint8)


def decode_mxfp4(codes, scales):
    """The values of codes `[..., K/2]` or `[..., K/32, 16]` with scales `[..., K/32]`, in FP64."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    codes = codes.view(torch.uint8).reshape(*scales.shape, 16).long()
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
    return (values * (scales.view(torch.uint8).double() - 127).exp2()[..., None]).flatten(-2)


def assert_same_mxfp4(got, want):
    """Two files' experts have the same names, dtypes and bytes, except that blocks of zeros get scale 0."""
    got, want = ({name: file[name] for name in file if ".experts." in name} for file in (got, want))
    assert got.keys() == want.keys() and any("scale" in name for name in want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        tensor = tensor.view(torch.uint8)
        if "scale" in name:
            stem = re.sub("(weight_)?scales?$", "", name)
            (codes,) = [
                want[stem + end] for end in ("weight", "weight_packed", "blocks") if stem + end in want
            ]
            tensor = tensor.where(decode_mxfp4(codes, tensor).view(*tensor.shape, 32).any(-1), 0)
        assert torch.equal(got[name].view(torch.uint8), tensor), name


def write(folder, tensors, shards=0):
    if not shards:
        return save_file(tensors, folder / "model.safetensors")
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def assert_holds(loaded, values):
    for weight, want in zip(loaded, values, strict=True):
        torch.testing.assert_close(weight.dequantize().cpu().double(), want, rtol=2**-8, atol=0)


def parts(weights):
    return [part for weight in weights for part in weight.state_dict().values()]
