"""Seeded linear layers, and their results in FP64."""

from dataclasses import dataclass, replace

import pytest
import torch
from reference import (
    decode_nvfp4,
    round_for_fp8,
    round_to_fp8_block,
    round_to_mxfp4,
    round_to_mxfp8,
    scale_indices,
)
from support import ops

from prime_kernels import linear, quantize_weight

each_activation = pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh"])


def one_group(matrix):
    return torch.tensor([len(matrix)], dtype=torch.int32, device=matrix.device)


def exact_nvfp4(codes, scales, global_scales, for_fp8=False):
    """FP64 values of one matrix, from swizzled scales."""
    scales = scales.cpu().view(torch.uint8).flatten()[scale_indices(len(codes), codes.shape[1] // 8)]
    values = decode_nvfp4(codes.cpu(), scales).double()
    return (round_for_fp8(values) if for_fp8 else values) * global_scales.cpu()[:, None]


def activate(hidden, activation):
    approximate = {"gelu": "none", "gelu_tanh": "tanh"}.get(activation)
    return torch.nn.functional.gelu(hidden, approximate=approximate) if activation else hidden


@dataclass(frozen=True)
class Dense:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    gradient: torch.Tensor

    @classmethod
    def random(cls, device, rows=150, k=160, columns=96):
        tensors = (
            torch.randn(rows, k) * torch.randn(rows, 1).mul(0.5).exp(),
            torch.randn(columns, k) / k**0.5,
            torch.randn(columns),
            torch.randn(rows, columns),
        )
        return cls(*(tensor.bfloat16().to(device) for tensor in tensors))

    def but(self, **changes):
        return replace(self, **changes)

    def frozen(self, recipe, **options):
        return self.but(weight=quantize_weight(self.weight, recipe, **options))

    def forward(self, function=linear, **options):
        return function(self.x, self.weight, self.bias, **options)

    def step(self, function=linear, **options):
        """The output, then the gradients of x, the weight and the bias."""
        leaves = [leaf.detach().requires_grad_() for leaf in (self.x, self.weight, self.bias)]
        out = function(*leaves, **options)
        return out.detach(), *torch.autograd.grad(out, leaves, self.gradient)

    def operands(self, recipe):
        """The FP64 values that the recipe multiplies. The NVFP4 quantizers have tests of their own."""
        x, weight = self.x.cpu(), self.weight.cpu()
        if recipe == "mxfp8":
            return round_to_mxfp8(x, 1), round_to_mxfp8(weight, 1)
        if recipe == "fp8_block":
            return round_to_fp8_block(x, False), round_to_fp8_block(weight, True)
        if recipe.startswith("nvfp4"):
            codes, scales, global_scale = ops.quantize_nvfp4_weights(weight[None])
            weight = exact_nvfp4(codes[0], scales, global_scale, recipe == "nvfp4_a8")
        if recipe.startswith("mxfp4"):
            weight = round_to_mxfp4(weight)
        if recipe.endswith("_a8"):
            x = round_to_mxfp8(x, 1)
        if recipe == "nvfp4":
            x = exact_nvfp4(*ops.quantize_nvfp4_activations(x, one_group(x)))
        return x.double(), weight.double()

    def product(self, recipe):
        x, weight = self.operands(recipe)
        return x @ weight.T
