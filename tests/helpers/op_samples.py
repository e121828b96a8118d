"""Right arguments for each op."""

import torch
from dense import Dense
from layers import Layer
from support import PackedProblem, Problem, ops

import prime_kernels
from prime_kernels.recipe import Recipe, for_rust

# The layers' own tests have these.
MADE_OF_OTHERS = {
    "fused_moe_bf16",
    "fused_moe_mxfp8",
    "_swizzle_scales",
    "_dequantize_mxfp8_group",
    "_through_activation",
    "_through_rmsnorm",
    "_sum_rows",
    "_one_group",
    "_refuse_create_graph",
    "_no_gradient",
    "_differentiable",
    "_exported_result",
    "_new_cache",
    "_refresh_weight",
    "_refresh_fp8_copies",
    "_mark_copies_current",
    "_fused_moe_mxfp8_result",
}
OPS = sorted(
    {op for kernel in prime_kernels.KERNELS for op in prime_kernels.spec(kernel).ops} - MADE_OF_OTHERS
)
BF16_RECIPE = for_rust(Recipe("bf16"))


def layer_arguments(device):
    layer = Layer.random(device, biased=True)
    offsets, slots, tokens, positions = ops._sort_slots(layer.topk_ids, len(layer.down))
    x, gate_up, down = (("bf16", [tensor]) for tensor in (layer.x, layer.gate_up.mT, layer.down.mT))
    options = offsets, tokens, layer.gate_up_bias, "swiglu", False
    activated, hidden = ops._gather_activate(*x, *gate_up, *options, True, False)
    second = "bf16", [activated], *down, True, offsets, False, None
    rows = ops._multiply(*second)
    frozen = "nvfp4", list(ops.quantize_nvfp4_weights(layer.down))
    saved = hidden, activated, layer.topk_weights.flatten()[slots]
    backward = "bf16", [layer.gradient], *frozen, False, *options, *saved
    routed = layer.topk_ids, layer.topk_weights, layer.gate_up_bias, layer.down_bias, "swiglu"
    return {
        "moe_align": (layer.topk_ids, len(layer.down), 16, 2),
        "_sort_slots": (layer.topk_ids, len(layer.down)),
        "_unsort_slots": (
            *ops.moe_align(layer.topk_ids, len(layer.down)),
            layer.topk_weights,
            len(layer.down),
            128,
        ),
        "_infer": (*x, "bf16", [layer.gate_up], "bf16", [layer.down], *routed, BF16_RECIPE),
        "_multiply": second,
        "_requantize_weights": (*frozen, for_rust(Recipe("nvfp4_a8"))),
        "_gather_activate": (*x, *gate_up, *options, True, False),
        "_gather_differentiate": (*backward, True),
        "_weight_gradient": ("bf16", [activated], [layer.x], offsets, tokens, True, False, True, False),
        "_quantize_gathered_columns": (layer.x, offsets, tokens, False),
        "_transpose_rows": (
            *ops.quantize_mxfp8_activations(layer.x, offsets[:1] * 0 + len(layer.x)),
            offsets,
            tokens,
        ),
        "_combine": (rows, positions, offsets, layer.down_bias, layer.topk_weights),
        "_sum_dots": (
            ops._gather_differentiate(*backward, False)[2],
            positions,
            offsets,
            layer.down_bias,
            layer.gradient,
        ),
    }


def dense_arguments(device):
    dense, one = Dense.random(device), torch.ones((), device=device)
    a, b = dense.x.to(torch.float8_e5m2), dense.weight.to(torch.float8_e4m3fn).mT
    scales = torch.rand(len(a), 1, device=device), one
    operands = "bf16", [dense.x], "bf16", [dense.weight[None]]
    tensors = [[torch.rand(8, 32, device=device)] for _ in range(5)]
    return {
        "rmsnorm_quantize": (dense.x, dense.x[0], dense.x + 1),
        "_linear": (*operands, dense.bias, "gelu", one.bfloat16(), True, True, BF16_RECIPE),
        "cast_fp8": (dense.x, torch.half, one, True),
        "fp8_matmul": (a, b, torch.half, *scales, dense.bias, 2.0, dense.gradient, 0.5, one, True),
        "fp8_accumulate": (dense.gradient.float(), a, b, *scales, dense.bias),
        "_check_adamw_step": ([*(group[0] for group in tensors), one], [1] * 6 + [0] * 3),
        "adamw_step": (*tensors, [one], [], [], [], None, 0.1, 0.9, 0.9, 1e-8, 0.0, False),
    }


def sample_arguments(device):
    problem = Problem.random(device, tail=3)
    matrix, weight, offsets = problem.matrix, problem.weight, problem.offsets
    along_columns = [
        ops.quantize_mxfp8_activations(t, offsets, "columns") for t in (problem.gradient, matrix)
    ]
    codes, block_scales, global_scales = ops.quantize_nvfp4_weights(weight.mT)
    return (
        layer_arguments(device)
        | dense_arguments(device)
        | {
            "quantize_mxfp8_rows": (matrix.T.contiguous().T,),
            "dequantize_mxfp8_rows": (*ops.quantize_mxfp8_rows(matrix), torch.float32),
            "quantize_mxfp8_activations": (problem.gradient, offsets, "both", "gemm"),
            "quantize_mxfp8_weights": (weight.mT, "both", "lossless"),
            "dequantize_mxfp8_weights": tuple(ops.quantize_mxfp8_weights(weight.mT)),
            "grouped_mxfp8_gemm": tuple(PackedProblem.random(kind="mxfp8").arguments(device).values()),
            "grouped_mxfp8_weight_gradient": (
                *(form[part] for part in (0, 1) for form in along_columns),
                offsets,
            ),
            "_quantize_fp8_block_activations": (matrix, offsets),
            "_quantize_fp8_block_weights": (weight.mT, True),
            "_transpose_fp8_block_weights": tuple(ops._quantize_fp8_block_weights(weight.mT)),
            "_dequantize_fp8_block_weights": tuple(ops._quantize_fp8_block_weights(weight.mT)),
            "_quantize_mxfp4_weights": weight.mT.split(68, 1),
            "_dequantize_mxfp4_weights": tuple(ops._quantize_mxfp4_weights(weight.mT)),
            "quantize_nvfp4_activations": (matrix.T.contiguous().T, offsets, True),
            "quantize_nvfp4_weights": (weight.contiguous().mT, False, "prime"),
            "dequantize_nvfp4_activations": (*ops.quantize_nvfp4_activations(matrix, offsets), offsets),
            "dequantize_nvfp4_weights": ops.quantize_nvfp4_weights(weight.mT),
            "_quantize_shuffled": (weight.mT, for_rust(Recipe("nvfp4"))),
            "_shuffle": (codes, False),
            "grouped_nvfp4_gemm": tuple(PackedProblem.random().arguments(device).values()),
            "grouped_nvfp4_weight_only_gemm": (matrix, codes.mT, block_scales, offsets, global_scales),
            "grouped_nvfp4_input_gradient": (problem.gradient, codes, block_scales, offsets, global_scales),
            "grouped_bf16_gemm": (matrix, weight, offsets),
            "grouped_bf16_weight_gradient": (problem.gradient, matrix, offsets),
        }
    )
