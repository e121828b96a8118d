"""The benchmark's rows for `linear`, `rmsnorm_quantize`, plain FP8 and AdamW."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import fp8
from ..dense import linear, quantize_weight, rmsnorm_quantize
from ..optim import AdamW
from .row import Row, Timing
from .shapes import Model
from .timing import Call, by_turns_us, copy_bytes_per_us, device_us, graph_us

_FEW_ROWS = (1, 8)
# The bits that a format stores for each value, block scales included.
_BITS = {"nvfp4": 4.5, "nvfp4_a16": 4.5, "mxfp8": 8.25, "fp8": 8, None: 0}
# `[N, K]` of a down projection that has few output tiles, and so gains from splitting K.
_LONG_SHAPE = 2048, 32768
# For the optimizer's rows: the shapes of the parameters in one layer of a small model.
_PARAMETER_SHAPES = (6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192), (2048,), (2048,)
_LAYERS = 8


@dataclass(frozen=True)
class Dense:
    """The case of the dense rows: one input `[tokens, hidden]` and one weight `[intermediate, hidden]`."""

    model: Model
    device: torch.device

    @cached_property
    def x(self) -> Tensor:
        return self.normal(self.model.tokens, self.model.hidden)

    @cached_property
    def weight(self) -> Tensor:
        return self.normal(self.model.intermediate, self.model.hidden) / self.model.hidden**0.5

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def linear(self, recipe: str, **options: Any) -> Call:
        return partial(
            linear, self.x, quantize_weight(self.weight, recipe, forward_only=True), recipe=recipe, **options
        )

    def fp8_operands(self) -> tuple[Tensor, Tensor]:
        return fp8.cast(self.x, torch.float8_e4m3fn), fp8.cast(
            self.weight, torch.float8_e4m3fn, scale=64.0
        ).mT

    def versus(self, ours: Call, against: Call) -> Timing:
        """Times two calls that each multiply `x` by `weight`."""
        ours_us, against_us = by_turns_us([ours, against], 45)
        return Timing(ours_us, against_us, 2 * len(self.x) * self.weight.numel() / ours_us / 1e6, "TFLOP/s")

    def streaming(self, moved: float, ours_us: float) -> Timing:
        """Compares our time with the time that a device copy needs to move `moved` bytes."""
        return Timing(ours_us, moved / copy_bytes_per_us(self.device), moved / ours_us / 1e3, "GB/s")


def linear_few_rows(recipe: str, case: Dense) -> Timing:
    return case.streaming(case.weight.numel() * _BITS[recipe] / 8, graph_us(case.linear(recipe)))


def linear_many_rows(recipe: str, case: Dense) -> Timing:
    return case.versus(case.linear(recipe), partial(torch.nn.functional.linear, case.x, case.weight))


def epilogue(recipe: str, case: Dense, activation: str | None = None, quantizes: bool = False) -> Timing:
    """Times `linear` with a bias and the given epilogue, against `linear` with neither."""
    bias, bound = case.normal(len(case.weight)), case.x.new_full((1,), 16) if quantizes else None
    ours = case.linear(
        recipe, bias=bias, activation=activation, quantize_output=quantizes, output_bound=bound
    )
    return case.versus(ours, case.linear(recipe))


def split(case: Dense) -> Timing:
    """Times `linear` when it may split K, against `linear` when it may not."""
    x = case.normal(case.model.tokens, _LONG_SHAPE[1])
    weight = quantize_weight(case.normal(*_LONG_SHAPE), "nvfp4")
    ours_us, whole_us = (graph_us(partial(linear, x, weight, batch_invariant=kept)) for kept in (False, True))
    return Timing(ours_us, whole_us, 2 * x.numel() * _LONG_SHAPE[0] / ours_us / 1e6, "TFLOP/s")


def fp8_cast(case: Dense) -> Timing:
    ours = partial(fp8.cast, case.x, torch.float8_e4m3fn, scale=case.x.new_ones(()).float(), return_amax=True)
    return case.streaming(3 * case.x.numel(), device_us(ours, case.device))


def fp8_few_rows(case: Dense) -> Timing:
    return case.streaming(case.weight.numel(), graph_us(partial(fp8.matmul, *case.fp8_operands())))


def fp8_matmul(dtype: torch.dtype, case: Dense) -> Timing:
    (a, b), one = case.fp8_operands(), case.x.new_ones(()).float()
    ours = partial(fp8.matmul, a, b, scale_a=one, scale_b=one, out_dtype=dtype)
    return case.versus(ours, partial(torch._scaled_mm, a, b, one, one, out_dtype=dtype))


def rmsnorm(recipe: str, case: Dense) -> Timing:
    ours = partial(
        rmsnorm_quantize, case.x, case.normal(case.x.shape[1]), torch.randn_like(case.x), recipe=recipe
    )
    return case.streaming(
        3 * case.x.nbytes + case.x.numel() * _BITS[recipe] / 8, device_us(ours, case.device)
    )


def _parameters(case: Dense, dtype: torch.dtype) -> list[Tensor]:
    params = [case.normal(*shape).to(dtype) for shape in _PARAMETER_SHAPES * _LAYERS]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def adamw(dtype: torch.dtype, weight_copy: str | None, case: Dense) -> Timing:
    """Times a step against a device copy of the same traffic.

    A step reads the weight, the gradient and both moments, and writes all of them but the gradient.
    """
    params = _parameters(case, dtype)
    moved = sum(7 * param.nbytes + param.numel() * _BITS[weight_copy] / 8 for param in params)
    return case.streaming(
        moved, device_us(AdamW(params, moment_dtype=dtype, weight_copy=weight_copy).step, case.device)
    )


def adamw_stochastic(moment_dtype: torch.dtype, case: Dense) -> Timing:
    params = _parameters(case, torch.bfloat16)
    ours_us, against_us = by_turns_us(
        [AdamW(params, moment_dtype=moment_dtype, stochastic_rounding=flag).step for flag in (True, False)]
    )
    moved = sum(param.numel() * (3 * param.itemsize + 4 * moment_dtype.itemsize) for param in params)
    return Timing(ours_us, against_us, moved / ours_us / 1e3, "GB/s")


def adamw_beside_torch(dtype: torch.dtype, case: Dense) -> Timing:
    params = _parameters(case, dtype)
    ours_us, against_us = by_turns_us(
        [AdamW(params, moment_dtype=dtype).step, torch.optim.AdamW(params, fused=True).step]
    )
    return Timing(ours_us, against_us, sum(7 * param.nbytes for param in params) / ours_us / 1e3, "GB/s")


def _row(
    name: str, against: str, measure: Callable[[Dense], Timing], kernel: str = "dense", **options: Any
) -> Row:
    return Row(name, kernel, against, measure, parts=("dense",), **options)


_COPY, _BARE = "device copy", "our linear with no epilogue"
_RECIPES, _FORMATS = ("nvfp4", "nvfp4_a16", "mxfp8"), ("nvfp4", "mxfp8")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_EPILOGUES: dict[str, dict[str, Any]] = {
    "bias": {},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "quantize": {"quantizes": True},
    "gelu_quantize": {"activation": "gelu", "quantizes": True},
}


def narrow_step(case: Dense) -> Timing:
    """Times the forward and the backward of a small weight on very many rows.

    The step is timed in a CUDA graph, because in eager mode our kernels would wait for the host.
    """
    x, weight, gradient = case.normal(1 << 18, 256), case.normal(256, 256), case.normal(1 << 18, 256)

    def step(function: Callable[..., Tensor]) -> object:
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(function(*leaves), leaves, gradient)

    functions = partial(linear, recipe="bf16"), torch.nn.functional.linear
    ours_us, against_us = (graph_us(partial(step, function)) for function in functions)
    return Timing(ours_us, against_us, 6 * x.numel() * len(weight) / ours_us / 1e6, "TFLOP/s")


DENSE_ROWS = (
    *[
        _row(f"linear_decode_{name}", _COPY, partial(linear_few_rows, name), tokens=_FEW_ROWS)
        for name in _RECIPES
    ],
    *[_row(f"linear_{name}", "cuBLAS BF16", partial(linear_many_rows, name)) for name in _RECIPES],
    *[
        _row(f"linear_{recipe}_{name}", _BARE, partial(epilogue, recipe, **options))
        for recipe in _FORMATS
        for name, options in _EPILOGUES.items()
    ],
    _row("linear_split", "our linear with no split", split, tokens=(1, 16, 128, 512)),
    _row("linear_step_narrow", "cuBLAS BF16", narrow_step),
    _row("fp8_cast", _COPY, fp8_cast, "fp8"),
    _row("fp8_decode", _COPY, fp8_few_rows, "fp8", tokens=_FEW_ROWS),
    *[
        _row(f"fp8_matmul_{name}", "torch._scaled_mm", partial(fp8_matmul, dtype), "fp8", backends=("sm90",))
        for name, dtype in _DTYPES.items()
    ],
    *[_row(f"rmsnorm_{name}", _COPY, partial(rmsnorm, name)) for name in _FORMATS],
    *[_row(f"adamw_{name}", _COPY, partial(adamw, dtype, None), "optim") for name, dtype in _DTYPES.items()],
    *[
        _row(f"adamw_bf16_{kind}", _COPY, partial(adamw, torch.bfloat16, kind), "optim")
        for kind in ("fp8", "mxfp8")
    ],
    *[
        _row(f"adamw_{name}_torch", "torch's fused AdamW", partial(adamw_beside_torch, dtype), "optim")
        for name, dtype in _DTYPES.items()
    ],
    *[
        _row(
            f"adamw_stochastic_{name}",
            "our AdamW, rounding to nearest",
            partial(adamw_stochastic, dtype),
            "optim",
        )
        for name, dtype in _DTYPES.items()
    ],
)
