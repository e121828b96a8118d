"""A wrong argument is refused by name, before any work."""

import copy
import inspect
import re

import pytest
import torch
from op_samples import OPS, sample_arguments
from support import PackedProblem, Problem, assert_refused, each_module, ops, run_python

from prime_kernels import mxfp8_moe, nvfp4_moe


def named_arguments(name, device):
    """All of them, and the tensors among them."""
    names = [argument.name for argument in getattr(ops, name).default._schema.arguments]
    arguments = dict(zip(names, sample_arguments(device)[name], strict=False))
    return arguments, {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("name", OPS)
def test_a_raw_op_names_a_tensor_of_the_wrong_dtype_rank_or_device(device, name):
    op, (arguments, tensors) = getattr(ops, name), named_arguments(name, device)
    for argument, tensor in tensors.items():
        with pytest.raises(TypeError, match=rf"^{argument} must have dtype \w+.*, but has float64"):
            op(**arguments | {argument: tensor.new_empty(tensor.shape, dtype=torch.float64)})
        # A single value, and what is cast, may have any rank.
        if tensor.numel() > 1 and name != "cast_fp8":
            with pytest.raises(ValueError, match=rf"^{argument} must have shape .*, but got shape \[1, 1, "):
                op(**arguments | {argument: tensor[None, None]})
        for elsewhere in {"cpu", "meta"} - {device.type} if len(tensors) > 1 else ():
            with pytest.raises(ValueError, match=rf"(?=.*\b{argument}\b).* must be on "):
                op(**arguments | {argument: tensor.to(elsewhere)})


@pytest.mark.parametrize("name", [name for name in OPS if not re.match("quantize|grouped_bf16|_|moe", name)])
def test_a_raw_op_names_scales_of_the_wrong_size(device, name):
    arguments, tensors = named_arguments(name, device)
    for argument in (argument for argument in tensors if argument.endswith("scales")):
        tensor = arguments[argument]
        for wrong in (tensor[:-1], tensor[..., :-1]):
            message = f"{argument} must have shape {list(tensor.shape)} to match the other arguments, but got"
            with pytest.raises(ValueError, match=re.escape(f"{message} shape {list(wrong.shape)}")):
                getattr(ops, name)(**arguments | {argument: wrong})


def test_raw_ops_refuse_shapes_past_their_limits(device):
    def values(*shape):
        return torch.zeros((), dtype=torch.bfloat16, device=device).expand(shape)

    def offsets(count):
        return torch.zeros(count, dtype=torch.int32, device=device)

    activations, weights = ops.quantize_nvfp4_activations, ops.quantize_nvfp4_weights
    packed = PackedProblem.random().arguments(device)
    for op, arguments, message in [
        (activations, (values(4, 48), offsets(1)), "matrix must have K a positive multiple of 32"),
        (activations, (values(4, 0), offsets(1)), "matrix must have K a positive multiple of 32"),
        (activations, (values(4, 2**21), offsets(1)), "matrix must have K of at most 1048576"),
        (activations, (values(2**30 + 1, 32), offsets(1)), "matrix must have at most 1073741824 rows"),
        (activations, (values(4, 32), offsets(1025)), "offsets must have from 1 to 1024 experts"),
        (activations, (values(4, 32), offsets(0)), "offsets must have from 1 to 1024 experts"),
        (activations, (values(4, 32), offsets(1), False, "ieee"), "arithmetic must be one of .*'ieee'"),
        (ops.quantize_mxfp8_rows, (values(4, 48),), "x must have K a multiple of 32"),
        (
            ops.dequantize_mxfp8_rows,
            (*ops.quantize_mxfp8_rows(values(4, 32)), torch.int8),
            "dtype must be .*int8",
        ),
        (
            ops.quantize_mxfp8_activations,
            (values(4, 12), offsets(1)),
            "matrix must have K a positive multiple of 8",
        ),
        (ops.quantize_mxfp8_weights, (values(1, 8, 8), "diagonal"), "along must be one of .*'diagonal'"),
        (ops.quantize_mxfp8_weights, (values(1, 8, 8), "rows", "twice"), "rebase must be one of .*'twice'"),
        (
            ops.grouped_mxfp8_weight_gradient,
            (*sample_arguments(device)["grouped_mxfp8_weight_gradient"][:4], offsets(12)),
            "gradient must have P = M",
        ),
        (weights, (values(1, 12, 32),), "weight_rows must have N a positive multiple of 8"),
        (weights, (values(1025, 8, 32),), "weight_rows must have from 1 to 1024 experts"),
        (weights, (values(1, 2**20, 2**20),), "weight_rows must have at most 17179869184 values"),
        (
            ops.grouped_bf16_gemm,
            (values(4, 32), values(2, 40, 8), offsets(2)),
            r"weight must have shape \[2, 32, 8\]",
        ),
        (
            ops.grouped_bf16_weight_gradient,
            (values(4, 8), values(5, 8), offsets(2)),
            r"matrix must have shape \[4, 8\]",
        ),
        (
            ops.grouped_nvfp4_gemm,
            (packed | {"weight": packed["weight"][:, :64]}).values(),
            "weight must have shape",
        ),
        (
            ops.grouped_nvfp4_gemm,
            (packed | {"weight": packed["weight"][1:]}).values(),
            "weight must have shape",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)


@each_module
def test_grouped_gemm_refuses_wrong_operands_before_it_quantizes(device, module):
    problem = Problem.random(device)
    matrix, weight, offsets = problem.matrix, problem.weight, problem.offsets
    x, w, offs = list(inspect.signature(module.grouped_gemm).parameters)[:3]
    quantized, narrow = module.quantize_weights(weight), module.quantize_weights(weight[..., :8])
    cut = copy.copy(quantized)
    cut.block_scales = cut.block_scales[:, :-4]
    other_format = (nvfp4_moe if module is mxfp8_moe else mxfp8_moe).quantize_weights(weight)
    cases = [
        ({x: matrix.float()}, TypeError, f"{x} must have dtype torch.bfloat16, but has torch.float32"),
        ({x: matrix.tolist()}, TypeError, f"{x} must be a tensor, but got list"),
        ({x: matrix[None]}, ValueError, f"{x} must have shape [M, K]"),
        ({offs: offsets.long()}, TypeError, f"{offs} must have dtype torch.int32, but has torch.int64"),
        ({offs: offsets[1:]}, ValueError, f"{w} must have E = 6, the length of {offs}"),
        ({offs: offsets.to("meta")}, ValueError, f"{offs} must be on"),
        ({w: weight.half()}, TypeError, f"{w} must have dtype"),
        ({w: weight[0]}, ValueError, f"{w} must have shape [E, K, N]"),
        ({w: weight[:, :128]}, ValueError, f"{w} must be [E, K, N] with K = 160"),
        ({w: weight[..., :12]}, ValueError, "N a positive multiple of 8"),
        ({w: weight[:, :48], x: matrix[:, :48]}, ValueError, "K a positive multiple of 32"),
        ({w: weight[:1].expand(1025, -1, -1)}, ValueError, f"{w} must have from 1 to 1024 experts"),
        ({w: weight.to("meta")}, ValueError, f"{w} must be on"),
        ({w: other_format}, TypeError, f"{w} must be a result of {module.__name__[-9:]}.quantize_weights"),
        ({w: nvfp4_moe.quantize_activations(matrix, offsets)}, TypeError, f"{w} must be a result of"),
        ({w: cut}, ValueError, f"{w}.block_scales must have shape {list(quantized.block_scales.shape)}"),
        ({w: quantized, "weight_quantized": quantized}, ValueError, "weight_quantized must be None"),
        ({"weight_quantized": narrow}, ValueError, f"weight_quantized must have the shape of {w}"),
        ({"weight_quantized": weight}, TypeError, "weight_quantized must be a result of"),
    ]
    assert_refused(module.grouped_gemm, {x: matrix, w: weight, offs: offsets}, cases)


def test_grouped_gemm_refuses_wrong_options(device):
    forward = Problem.random(device).forward
    nvfp4_cases = [
        ({"backward": "fp8"}, ValueError, "backward must be one of 'dequant_bf16', 'bf16'"),
        ({"arithmetic": "ieee"}, ValueError, "arithmetic must be one of"),
        ({"four_over_six": "yes"}, TypeError, "four_over_six must be a bool or a FourOverSix, but got 'yes'"),
    ]
    assert_refused(forward, {}, nvfp4_cases)
    mxfp8_cases = [
        ({flag: 1}, TypeError, f"{flag} must be a bool") for flag in ("exact", "high_precision_wgrad")
    ]
    assert_refused(forward, {"gemm": mxfp8_moe.grouped_gemm}, mxfp8_cases)


def test_the_quantizers_use_their_callers_names(device):
    problem = Problem.random(device)
    with pytest.raises(TypeError, match=r"^offsets must be a tensor"):
        nvfp4_moe.quantize_activations(problem.matrix, [3, 5])
    with pytest.raises(ValueError, match=r"^weight must be \[E, K, N\] with K a positive multiple of 32"):
        nvfp4_moe.quantize_weights(problem.weight.mT)


def test_unsupported_shape_reason():
    assert nvfp4_moe.TOKEN_GROUP_ALIGNMENT == 32
    assert nvfp4_moe.unsupported_shape_reason(2048, 32) is None
    assert re.search(r"\bdim .* 32.* got 48", nvfp4_moe.unsupported_shape_reason(48, 768))
    assert re.search(r"hidden_dim .* got 0", nvfp4_moe.unsupported_shape_reason(2048, 0))
    assert [nvfp4_moe.unsupported_shape_reason(*widths) for widths in ((2**17, 2**16), (32, 2**19))] == [
        None
    ] * 2
    for dim, hidden_dim in ((2**17, 2**16 + 32), (32, 2**19 + 32)):
        assert f"would be [{2 * hidden_dim}, {dim}]" in nvfp4_moe.unsupported_shape_reason(dim, hidden_dim)


ON_ANOTHER_DEVICE = """
import torch, prime_kernels
torch.utils.backend_registration._setup_privateuseone_for_python_backend("other")
x = torch._C._acc.create_empty_tensor((8, 32), torch.bfloat16)
try:
    prime_kernels.mxfp8_moe.quantize_rows(x)
except ValueError as error:
    print(error)
"""


def test_another_kind_of_device_is_not_taken_for_the_cpu():
    printed = run_python("-c", ON_ANOTHER_DEVICE).stdout
    assert "x must be on the CPU or an NVIDIA GPU, but got other:0" in printed
