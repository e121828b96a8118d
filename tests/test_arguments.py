"""A wrong argument is refused by name, before any work."""

import re

import pytest
import torch
from prime_kernels import nvfp4_moe
from support import PackedProblem, Problem, ops
from test_torch import OPS, sample_arguments
from torch.utils._python_dispatch import TorchDispatchMode


class RefuseKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace != "prime_rl", f"{op} ran before the call was refused"
        return op(*args, **kwargs or {})


def tensor_arguments(name, device):
    names = [argument.name for argument in getattr(ops, name).default._schema.arguments]
    pairs = zip(names, sample_arguments(device)[name], strict=False)
    return {name: value for name, value in pairs if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("name", OPS)
def test_a_raw_op_names_a_tensor_of_the_wrong_dtype_rank_or_device(device, name):
    op, arguments = getattr(ops, name), tensor_arguments(name, device)
    for argument, tensor in arguments.items():
        with pytest.raises(TypeError, match=rf"^{argument} must have dtype \w+.*, but has float64"):
            op(**arguments | {argument: tensor.new_empty(tensor.shape, dtype=torch.float64)})
        with pytest.raises(ValueError, match=rf"^{argument} must have shape .*, but got shape \[1, 1, "):
            op(**arguments | {argument: tensor[None, None]})
        for elsewhere in {"cpu", "meta"} - {device.type} if len(arguments) > 1 else ():
            with pytest.raises(ValueError, match=rf"(?=.*\b{argument}\b).* must be on "):
                op(**arguments | {argument: tensor.to(elsewhere)})


@pytest.mark.parametrize(
    "name", ["grouped_nvfp4_gemm", "dequantize_nvfp4_activations", "dequantize_nvfp4_weights"]
)
def test_a_raw_op_names_scales_of_the_wrong_size(device, name):
    arguments = tensor_arguments(name, device)
    for argument in (argument for argument in arguments if argument.endswith("scales")):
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


def test_grouped_gemm_refuses_before_it_quantizes(device):
    problem = Problem.random(device)
    matrix, weight, offs = problem.matrix, problem.weight, problem.offsets
    quantized, narrow = nvfp4_moe.quantize_weights(weight), nvfp4_moe.quantize_weights(weight[..., :8])
    cut = nvfp4_moe.NVFP4Tensor(quantized.data, quantized.block_scales[:, :-4], quantized.global_scales)
    activations = nvfp4_moe.quantize_activations(matrix, offs)
    for change, kind, message in [
        (
            {"matrix": matrix.float()},
            TypeError,
            "matrix must have dtype torch.bfloat16, but has torch.float32",
        ),
        ({"matrix": matrix.tolist()}, TypeError, "matrix must be a tensor, but got list"),
        ({"matrix": matrix[None]}, ValueError, "matrix must have shape [M, K]"),
        ({"offs": offs.long()}, TypeError, "offs must have dtype torch.int32, but has torch.int64"),
        ({"offs": offs[1:]}, ValueError, "weight must have E = 6, the length of offs"),
        ({"offs": offs.to("meta")}, ValueError, "offs must be on"),
        ({"weight": weight.half()}, TypeError, "weight must have dtype"),
        ({"weight": weight[0]}, ValueError, "weight must have shape [E, K, N]"),
        ({"weight": weight[:, :128]}, ValueError, "weight must be [E, K, N] with K = 160"),
        ({"weight": weight[..., :12]}, ValueError, "N a positive multiple of 8"),
        ({"weight": weight[:, :48], "matrix": matrix[:, :48]}, ValueError, "K a positive multiple of 32"),
        ({"weight": weight[:1].expand(1025, -1, -1)}, ValueError, "weight must have from 1 to 1024 experts"),
        ({"weight": weight.to("meta")}, ValueError, "weight must be on"),
        ({"weight": activations}, TypeError, "weight must be a result of quantize_weights"),
        ({"weight": cut}, ValueError, "weight.block_scales must have shape [7, 3072]"),
        ({"weight": quantized, "weight_quantized": quantized}, ValueError, "weight_quantized must be None"),
        ({"weight_quantized": narrow}, ValueError, "weight_quantized must have the shape of weight"),
        ({"weight_quantized": weight}, TypeError, "weight_quantized must be a result of quantize_weights"),
        ({"backward": "fp8"}, ValueError, "backward must be one of 'dequant_bf16', 'bf16'"),
        ({"arithmetic": "ieee"}, ValueError, "arithmetic must be one of"),
        ({"four_over_six": "yes"}, TypeError, "four_over_six must be a bool, but got 'yes'"),
    ]:
        with RefuseKernels(), pytest.raises(kind, match=re.escape(message)):
            nvfp4_moe.grouped_gemm(**{"matrix": matrix, "weight": weight, "offs": offs} | change)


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
