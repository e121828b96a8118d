"""Seeded expert layers, and what they should give by FP64 autograd."""

from dataclasses import dataclass, replace

import pytest
import torch
from reference import round_for_fp8, round_to_fp8_block, round_to_mxfp4, round_to_mxfp8
from support import offsets_of
from torch.nn.functional import gelu, relu, silu

from prime_kernels import ClampedSwiGLU, SoftCappedSwiGLU, moe, nvfp4_moe, quantize_experts

RECIPES = ("bf16", "mxfp8", "fp8_block", "nvfp4", "nvfp4_a16", "nvfp4_a8", "mxfp4_a16", "mxfp4_a8")
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
# Slow tests take these. In Python, "mxfp4_a8" has both the format of "mxfp4_a16" and the path of "nvfp4_a8".
MAIN_RECIPES = tuple(recipe for recipe in RECIPES if recipe not in ("nvfp4_a8", "mxfp4_a16"))
each_main_recipe = pytest.mark.parametrize("recipe", MAIN_RECIPES)


def has_fp8_rows(recipe):
    """Whether the activations are in FP8, as the gradients then are too."""
    return "fp8" in recipe or recipe.endswith("_a8")


def clamped_swiglu(gate, up, limit=7, slope=1.702, offset=1):
    # At the limit itself, versions of torch give `clamp` different slopes.
    gate, up = gate.where(gate <= limit, limit), up.where(up.abs() <= limit, limit * up.sign())
    return (up + offset) * gate * torch.sigmoid(slope * gate)


ACTIVATIONS = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "swiglu_clamped": clamped_swiglu,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "relu2": lambda up: relu(up).square(),
    "gelu": gelu,
    "gelu_tanh": lambda up: gelu(up, approximate="tanh"),
}
UNGATED = "relu2", "gelu", "gelu_tanh"
# The limits are low, so that they bite.
WITH_PARAMETERS = {
    ClampedSwiGLU(1.25): lambda gate, up: clamped_swiglu(gate, up, 1.25, 1, 0),
    ClampedSwiGLU(1.5, 2.5, -0.5): lambda gate, up: clamped_swiglu(gate, up, 1.5, 2.5, -0.5),
    ClampedSwiGLU(0.75, after_silu=True): lambda gate, up: (
        silu(gate).clamp(max=0.75) * up.where(up.abs() <= 0.75, 0.75 * up.sign())
    ),
    SoftCappedSwiGLU(1.5, 2): lambda gate, up: 3 * (gate / 1.5).tanh() * gate.sigmoid() * (up / 2).tanh(),
    SoftCappedSwiGLU(0.5): lambda gate, up: 0.5 * (gate / 0.5).tanh() * gate.sigmoid() * up,
}
EVERY_ACTIVATION = ACTIVATIONS | WITH_PARAMETERS


def with_value(tensor, value):
    """Has `value`, and the gradient of `tensor`."""
    return tensor + (value - tensor).detach()


def rounded(tensor):
    return with_value(tensor, tensor.bfloat16().double())


def exactly(quantized, for_fp8=False):
    """An NVFP4 tensor's values, before they are rounded to BF16, or as "nvfp4_a8" multiplies them."""
    scales, quantized.global_scales = quantized.global_scales, torch.ones_like(quantized.global_scales)
    values = quantized.dequantize().double()
    return (round_for_fp8(values) if for_fp8 else values) * scales.view(-1, *[1] * (values.ndim - 1))


def quantized_values(rows, expert, recipe, four_over_six):
    """Of the two operands. The NVFP4 quantizers are the CPU's, which the golden vectors pin."""
    rows, expert = rows.detach(), expert.detach()
    if recipe == "mxfp8":
        return round_to_mxfp8(rows, 1), round_to_mxfp8(expert, 1)
    if recipe == "fp8_block":
        return round_to_fp8_block(rows, False), round_to_fp8_block(expert, True)
    if recipe.startswith("nvfp4"):
        packed = nvfp4_moe.quantize_weights(expert.bfloat16().T[None], four_over_six=four_over_six)
        expert = exactly(packed, recipe == "nvfp4_a8")[0].T
    if recipe.startswith("mxfp4"):
        expert = round_to_mxfp4(expert)
    if recipe.endswith("_a8"):
        rows = round_to_mxfp8(rows, 1)
    if recipe == "nvfp4":
        offsets = offsets_of([len(rows)])
        rows = exactly(nvfp4_moe.quantize_activations(rows.bfloat16(), offsets, four_over_six=four_over_six))
    return rows, expert


@dataclass(frozen=True)
class Layer:
    x: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    topk_weights: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    topk_ids: torch.Tensor
    gradient: torch.Tensor
    activation: str

    @classmethod
    def random(
        cls, device, tokens=150, experts=5, top_k=3, dim=160, inner=192, activation="swiglu", biased=False
    ):
        """One expert is popular, and one has no token."""
        hidden = inner if activation in UNGATED else 2 * inner
        # Large enough for the clamps to bite.
        x = torch.randn(tokens, dim) * (4 if activation == "swiglu_clamped" else 1)
        weights = torch.randn(experts, hidden, dim) / dim**0.5, torch.randn(experts, dim, inner) / inner**0.5
        biases = [torch.randn(experts, width).bfloat16() if biased else None for width in (hidden, dim)]
        ids = torch.randint(max(experts - 1, 1), (tokens, top_k))
        ids[torch.rand(ids.shape) < 0.4] = 0
        parts = (
            x.bfloat16(),
            *(w.bfloat16() for w in weights),
            torch.rand(ids.shape),
            *biases,
            ids,
            torch.randn_like(x).bfloat16(),
        )
        return cls(*(None if part is None else part.to(device) for part in parts), activation)

    def but(self, **changes):
        return replace(self, **changes)

    def frozen(self, recipe, **options):
        gate_up, down = (quantize_experts(weight, recipe, **options) for weight in (self.gate_up, self.down))
        return self.but(gate_up=gate_up, down=down)

    def of_tokens(self, kept):
        return self.but(
            **{name: getattr(self, name)[kept] for name in ("x", "topk_weights", "topk_ids", "gradient")}
        )

    def leaves(self):
        names = "x", "gate_up", "down", "topk_weights", "gate_up_bias", "down_bias"
        return {name: value for name in names if torch.is_tensor(value := getattr(self, name))}

    def arguments(self):
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "gradient"}

    def forward(self, function=moe, **options):
        return function(**self.arguments(), **options)

    def step(self, function=moe, **options):
        """The output, then the gradient of each leaf."""
        leaves = {name: leaf.detach().requires_grad_() for name, leaf in self.leaves().items()}
        out = self.but(**leaves).forward(function, **options)
        return out.detach(), *torch.autograd.grad(out, list(leaves.values()), self.gradient)

    def exact_step(self, **options):
        wide = {name: leaf.cpu().double() for name, leaf in self.leaves().items()}
        return self.but(**wide, topk_ids=self.topk_ids.cpu(), gradient=self.gradient.cpu().double()).step(
            exact_layer, **options
        )


def pairs_for(layer, rank=16, names=("gate_up_lora", "down_lora")):
    """LoRA pairs, each as large as its weight."""

    def pair(experts, n, k):
        a, b = torch.randn(experts, rank, k) / k**0.5, torch.randn(experts, n, rank) / rank**0.5
        return tuple(matrix.to(layer.x) for matrix in (a, b))

    return {name: pair(*getattr(layer, name.removesuffix("_lora")).shape) for name in names}


class Mxfp8Gradients(torch.autograd.Function):
    """`rows @ expert.T * weights`. Each gradient GEMM quantizes its operands along its own contraction."""

    @staticmethod
    def forward(ctx, rows, expert, weights, in_squares):
        ctx.in_squares = in_squares
        ctx.save_for_backward(rows, expert, weights)
        return rows @ expert.T * weights

    @staticmethod
    def backward(ctx, gradient):
        rows, expert, weights = ctx.saved_tensors
        gradient, rows, expert = map(rounded, (gradient, rows, expert))
        along_n = round_to_fp8_block(expert, True) if ctx.in_squares else round_to_mxfp8(expert, 0)
        through = rounded(round_to_mxfp8(gradient, 1) @ along_n)
        grad_expert = round_to_mxfp8(gradient, 0).T @ round_to_mxfp8(rounded(rows * weights), 0)
        return through * weights, grad_expert, (through * rows).sum(1, keepdim=True), None


def exact_layer(
    x, gate_up, down, topk_weights, gate_up_bias, down_bias, topk_ids, activation,
    recipe="bf16", four_over_six=False, backward="dequant_bf16", rounding=rounded, quantizes_gradients=True,
    gate_up_lora=None, down_lora=None,
):  # fmt: skip
    reads_backward = "fp4" in recipe and not has_fp8_rows(recipe)
    in_mxfp8 = quantizes_gradients and ("fp8" in backward if reads_backward else has_fp8_rows(recipe))

    def product(rows, expert, weights):
        """Has the forward's value, and the gradients that the recipe gives."""
        values = quantized_values(rows, expert, recipe, four_over_six)
        if reads_backward and backward.startswith("dequant"):
            rows, expert = with_value(rows, values[0]), with_value(expert, values[1])
        if recipe.endswith("_a8"):
            expert = with_value(expert, values[1])
        seen = (
            Mxfp8Gradients.apply(rows, expert, weights, recipe == "fp8_block")
            if in_mxfp8
            else rows @ expert.T * weights
        )
        return with_value(seen, values[0] @ values[1].T * weights)

    def low_rank(rows, pair, expert):
        return rounding(rounding(rows @ pair[0][expert].T) @ pair[1][expert].T)

    out, gate_up, down = torch.zeros_like(x), gate_up.unbind(), down.unbind()
    for expert in topk_ids[(topk_ids >= 0) & (topk_ids < len(down))].unique():
        tokens, choices = (topk_ids == expert).nonzero().T
        weights = topk_weights[tokens, choices, None]
        first, second = (0 if bias is None else bias[expert] for bias in (gate_up_bias, down_bias))
        hidden = rounding(product(x[tokens], gate_up[expert], torch.ones_like(weights)))
        if gate_up_lora:
            hidden = rounding(hidden + low_rank(x[tokens], gate_up_lora, expert))
        hidden = hidden + first
        activated = rounding(EVERY_ACTIVATION[activation](*hidden.split(down[0].shape[1], -1)))
        second = second + (low_rank(activated, down_lora, expert) if down_lora else 0)
        out = out.index_add(0, tokens, product(activated, down[expert], weights) + second * weights)
    return out
