"""The benchmark's baselines: the code of torch and other libraries that a user would run instead."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from .shapes import Projection
from .timing import Call


def fake_nvfp4(values: Tensor) -> Tensor:
    """Quantizes to NVFP4 with a global scale for each row, in plain torch, and dequantizes to BF16."""
    blocks = values.float().unflatten(-1, (-1, 16))
    amax = blocks.abs().amax(-1, keepdim=True)
    row_scale = amax.amax(-2, keepdim=True).clamp(min=1e-30) / (6 * 448)
    scale = (amax / (6 * row_scale)).clamp(2**-9, 448).to(torch.float8_e4m3fn).float() * row_scale
    v = (blocks / scale).clamp(-6, 6)
    v = torch.where(
        v.abs() < 2, (2 * v).round() / 2, torch.where(v.abs() < 4, v.round(), (v / 2).round() * 2)
    )
    return (v * scale).flatten(-2).bfloat16()


def fake_mxfp8(values: Tensor) -> Tensor:
    """Quantizes to MXFP8 in plain torch, and dequantizes to BF16."""
    blocks = values.float().unflatten(-1, (-1, 32))
    bits = (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).view(torch.int32)
    # Round up to a power of two: carry any mantissa bits into the exponent, and then clear them.
    scale = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2).bfloat16()


def deepgemm_fp8(case: Projection) -> Call:
    """Prepares DeepGEMM in its own recipe: one scale for 128 x 128 weights, and groups padded to 128."""
    deep_gemm = importlib.import_module("deep_gemm")
    padded = replace(case, alignment=128)
    sizes = padded.offsets.diff(prepend=padded.offsets.new_zeros(1))
    codes, scales = deep_gemm.utils.per_token_cast_to_fp8(padded.matrix, False)
    experts = [deep_gemm.utils.per_block_cast_to_fp8(expert, False) for expert in case.weight.mT]
    return partial(
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        (codes, deep_gemm.utils.get_mn_major_tma_aligned_tensor(scales)),
        tuple(torch.stack(parts) for parts in zip(*experts, strict=True)),
        padded.matrix.new_empty(len(codes), case.columns),
        torch.repeat_interleave(sizes).int(),
    )


def humming_gemms(case: Projection, in_fp8: bool = False) -> list[Call]:
    """Prepares Humming's GEMM, once for each of its two ways to describe the groups.

    It multiplies BF16 by NVFP4, or under `in_fp8`, FP8 by MXFP4. Humming repacks the weights first, and the
    activations are quantized beforehand. Neither step is timed.
    """
    layers, data, tune = (
        importlib.import_module(f"humming.{name}") for name in ("layer", "testing.data", "tune")
    )
    experts = case.model.experts
    nvfp4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    mxfp4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    formats = (mxfp4, {"dtype": "float8e4m3"}) if in_fp8 else (nvfp4, {})
    inputs = {"inputs": case.matrix}
    if in_fp8:
        scales = case.matrix.abs().amax(1, keepdim=True).float() / 448
        inputs = {"inputs": (case.matrix / scales).to(torch.float8_e4m3fn), "input_scale": scales}
    with case.device:
        layer = layers.HummingLayer(
            case.columns, case.k, *formats, num_experts=experts, torch_dtype=torch.bfloat16
        )
    schema = layer.weight_schema
    parts = [schema.quant_tensor(some, schema, torch.bfloat16) for some in case.weight.mT.split(4)]
    layer.load_from_tensors({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
    layer.transform()
    ids = torch.repeat_interleave(case.offsets.diff(prepend=case.offsets.new_zeros(1)))[:, None].int()

    def prepare(kind: str) -> Call:
        tuning = tune.get_heuristics_config(layer.humming_config, shape_m=len(ids), gemm_type=kind)
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        routing = dict(
            zip(
                names,
                data.generate_moe_tensors(ids, experts, kind, tuning["block_shape"][0])[1:],
                strict=True,
            )
        )
        return partial(layer, **inputs, compute_config={"gemm_type": kind}, tuning_config=tuning, **routing)

    return [prepare("indexed"), prepare("grouped_contiguous")]


def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Call:
    return lambda: torch.nn.functional.grouped_mm(a, b, offs=offsets)


def fake_quantized_forward(fake: Callable[[Tensor], Tensor], case: Projection) -> Call:
    # Each case has a new shape, and Dynamo stops recompiling a function after eight.
    torch.compiler.reset()
    quantize = torch.compile(fake, dynamic=False)
    return lambda: grouped_mm(quantize(case.matrix), quantize(case.weight.mT).mT, case.offsets)()


def fp32_matmuls(case: Projection) -> Call:
    groups = case.matrix.float().tensor_split(case.offsets[:-1].tolist())
    experts = case.weight.float()
    return lambda: [rows @ expert for rows, expert in zip(groups, experts, strict=True)]


def plain_layer(x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Computes the SwiGLU expert layer with torch's grouped GEMM."""
    sorted_ids, order = topk_ids.flatten().sort()
    experts = torch.arange(len(gate_up), device=x.device, dtype=topk_ids.dtype)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x.index_select(0, order // topk_ids.shape[1]), gate_up.mT, ends).chunk(2, -1)
    activated = torch.nn.functional.silu(gate) * up * topk_weights.flatten()[order, None].to(x.dtype)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (
        torch._grouped_mm(activated, down.mT, ends)
        .index_select(0, inverse)
        .unflatten(0, topk_ids.shape)
        .sum(1)
    )


def loop_layer(x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Computes the SwiGLU expert layer with cuBLAS GEMMs for each expert, as torch must before Hopper."""
    order = topk_ids.flatten().argsort()
    sizes, tokens = topk_ids.flatten().bincount(minlength=len(down)).tolist(), order // topk_ids.shape[1]
    routed = []
    for rows, first, second in zip(x[tokens].split(sizes), gate_up.unbind(), down.unbind(), strict=True):
        gate, up = (rows @ first.T).chunk(2, -1)
        routed.append((torch.nn.functional.silu(gate) * up) @ second.T)
    weighted = torch.cat(routed) * topk_weights.flatten()[order, None].to(x.dtype)
    return torch.zeros_like(x).index_add(0, tokens, weighted)


def compiled_layer(*arguments: Tensor) -> Tensor:
    return _compiled_layer(arguments[0].shape, arguments[1].shape)(*arguments)


@lru_cache(1)
def _compiled_layer(*_: torch.Size) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(plain_layer, dynamic=False)


def sonic_layer(x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Runs SonicMoE's layer on the same tensors.

    SonicMoE reads the gate and up rows as interleaved, so its values differ from ours. The work is the same.
    """
    sonic, enums = importlib.import_module("sonicmoe"), importlib.import_module("sonicmoe.enums")
    tokens = torch.arange(topk_ids.numel(), device=x.device, dtype=torch.int32) // topk_ids.shape[1]
    weights = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    options = (
        len(down),
        torch.cuda.current_stream().cuda_stream,
        enums.ActivationType.SWIGLU,
        not torch.is_grad_enabled(),
    )
    return sonic.moe_general_routing_inputs(
        x, topk_weights.flatten(), tokens, topk_ids.flatten(), *weights, *options
    )[0]
