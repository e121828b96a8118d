"""Random calls of every kind, each with what it should give. A seed fixes all of it."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from dense import Dense, activate
from layers import EVERY_ACTIVATION, RECIPES, Layer, exactly, has_fp8_rows
from reference import grouped_gradients, grouped_product, mxfp8_step
from support import GEMMS, TILES, Problem, reversed_axes, shifted, sliced, spaced

from prime_kernels import fp8, nvfp4_moe, optim, rmsnorm_quantize

EDGES = (0, 0, 1, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 96, 97, 127, 128, 129, 191, 255, 256, 257)
# Two roundings to BF16, at their worst.
ROUNDING = 8e-3


@dataclass
class Trial:
    """`run` takes a function that places a tensor. NaN in `want` is wanted too."""

    run: Callable
    want: list | None = None
    limit: float = ROUNDING
    # Part of the message, where the call is refused everywhere, or on the CPU alone.
    refusal: str | None = None
    cpu_refusal: str | None = None


def placed(case, place):
    tensors = {
        field.name: value for field in fields(case) if torch.is_tensor(value := getattr(case, field.name))
    }
    return replace(case, **{name: place(value) for name, value in tensors.items()})


def width(rng, step):
    return step * rng.choice([1, rng.randint(1, 256 // step), rng.randint(1, 640 // step)])


def group_sizes(rng):
    if rng.random() < 0.1:
        sizes = [0] * rng.choice([33, 257, 1024])
        for _ in range(rng.randint(1, 12)):
            sizes[rng.choice([0, -1, rng.randrange(len(sizes))])] += rng.choice(EDGES[:12])
    else:
        sizes = [rng.choice([*EDGES, rng.randrange(700)]) for _ in range(rng.choice([1, 1, 2, 3, 6]))]
    sizes[rng.randrange(len(sizes))] += 1
    return sizes


def grouped_gemm(rng):
    name = rng.choice(["nvfp4-dequant_bf16", "nvfp4-bf16", "nvfp4-weight_only", "mxfp8", "mxfp8-exact"])
    sizes, k, columns, luck = group_sizes(rng), width(rng, 32), width(rng, 8), rng.random()
    if len(sizes) > 6:
        k, columns = 32, 8 * rng.randint(1, 2)
    problem = Problem.random("cpu", sizes, k + 8 * (luck < 0.03), columns, rng.choice([0, 0, 1, 70]))
    trial = Trial(lambda place: placed(problem, place).step(GEMMS[name]))
    matrix, weight, offsets, gradient = vars(problem).values()
    if luck < 0.03:
        return replace(trial, refusal="with K a positive multiple of 32")
    if luck < 0.15:
        offsets[rng.randrange(len(sizes))] = rng.choice([-1, -(2**31), 2**31 - 1, len(matrix) + 1])
        # An empty expert's gradient may still be zero.
        has_rows = offsets.diff(prepend=offsets.new_zeros(1)) != 0
        want = [torch.full(part.shape, torch.nan) for part in (gradient, matrix, weight[has_rows])]

        def run(place):
            out, grad_matrix, grad_weight = trial.run(place)
            return out, grad_matrix, grad_weight.cpu()[has_rows]

        return Trial(run, want, cpu_refusal="offsets must be running totals")
    matrix[sum(sizes) :] = gradient[sum(sizes) :] = torch.nan
    if name.startswith("mxfp8"):
        return replace(trial, want=mxfp8_step(gradient, matrix, weight, offsets))
    left = matrix if name.endswith("only") else exactly(nvfp4_moe.quantize_activations(matrix, offsets))
    right = exactly(nvfp4_moe.quantize_weights(weight))
    saved = (matrix, weight) if name == "nvfp4-bf16" else (left, right)
    return replace(
        trial, want=[grouped_product(left, right, offsets), *grouped_gradients(gradient, *saved, offsets)]
    )


def expert_layer(rng):
    recipe, experts, top_k = rng.choice(RECIPES), rng.choice([1, 2, 5, 9]), rng.randint(1, 4)
    sizes = rng.choice([17, 40, 130, 400]), experts, top_k, 32 * rng.randint(1, 6), 32 * rng.randint(1, 6)
    layer = Layer.random("cpu", *sizes, rng.choice(list(EVERY_ACTIVATION)), rng.random() < 0.3)
    layer.topk_ids[torch.rand(layer.topk_ids.shape) < rng.choice([0, 0.3])] = rng.choice([-1, experts])
    layer = layer.but(topk_ids=layer.topk_ids.to(rng.choice([torch.int32, torch.int64])))
    want = layer.exact_step(recipe=recipe)
    # A value that rounds the other way can take the next code, and MXFP8's gradients quantize their operands.
    limit = 0.15 if has_fp8_rows(recipe) else 0.06 if recipe == "nvfp4" else 0.03

    def run(place):
        case = placed(layer, place)
        return case.forward(recipe=recipe), *case.step(recipe=recipe)

    if rng.random() < 0.85:
        return Trial(run, [want[0], *want], limit)
    layer.topk_ids[3, -1] = rng.choice([-2, experts + 1, 2**31 - 1, -(2**31)])
    want[0][3] = want[1][3] = torch.nan
    return Trial(
        lambda place: run(place)[:3], [want[0], *want[:2]], limit, cpu_refusal="topk_ids must hold ids"
    )


def linear_layer(rng):
    recipe, activation = rng.choice(RECIPES), rng.choice([None, "gelu", "gelu_tanh"])
    k = rng.choice([width(rng, 32), 32 * rng.randint(64, 90)])
    dense = Dense.random("cpu", rng.choice(EDGES[2:]), k, width(rng, 32))
    options = {"recipe": recipe, "activation": activation, "batch_invariant": rng.random() < 0.5}
    want = activate(dense.product(recipe) + dense.bias, activation)
    if rng.random() < 0.7:
        return Trial(
            lambda place: (placed(dense, place).forward(**options), placed(dense, place).step(**options)[0]),
            [want] * 2,
        )
    options |= {"quantize_output": True, "output_bound": 2 * float(want.abs().max())}
    return Trial(lambda place: [placed(dense, place).forward(**options).dequantize()], [want], 0.2)


def fp8_matmul(rng):
    rows, k, columns = rng.choice(EDGES[2:]), rng.randint(1, 700), width(rng, 8)
    a, b, c, scale = (torch.randn(shape) for shape in ((rows, k), (k, columns), (rows, columns), (rows, 1)))
    kinds = [rng.choice([torch.float8_e4m3fn, torch.float8_e5m2]) for _ in range(2)]
    beta, dtype = rng.choice([0, 1]), rng.choice([torch.bfloat16, torch.float32])

    def run(place):
        operands = fp8.cast(place(a), kinds[0]), fp8.cast(place(b), kinds[1], return_amax=True)[0]
        return [fp8.matmul(*operands, scale_a=place(scale), c=place(c), beta=beta, out_dtype=dtype)]

    return Trial(run, [a.to(kinds[0]).double() * scale @ b.to(kinds[1]).double() + beta * c])


def norm(rng):
    recipe, shape = rng.choice(["nvfp4", "mxfp8"]), (rng.choice(EDGES[2:14]), 32 * rng.randint(1, 160))
    x, weight, residual = (torch.randn(size).bfloat16() for size in (shape, shape[1], shape))
    want = torch.nn.functional.rms_norm((x + residual).double(), shape[1:], weight.double(), 1e-6)

    def run(place):
        return [rmsnorm_quantize(*map(place, (x, weight, residual)), recipe=recipe)[0].dequantize()]

    return Trial(run, [want], 0.15 if recipe == "nvfp4" else 0.045)


def optimizer_step(rng):
    shapes = [(rng.randint(1, 9000),), (8 * rng.randint(1, 20), width(rng, 32))]
    params, gradients = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    options, weight_copy = {"lr": 0.5, "amsgrad": rng.random() < 0.3}, rng.choice([None, "fp8", "mxfp8"])

    def run(place, make=lambda placed, **options: optim.AdamW(placed, weight_copy=weight_copy, **options)):
        placed = [place(param.clone()) for param in params]
        for param, gradient in zip(placed, gradients, strict=True):
            param.grad = place(gradient)
        make(placed, **options).step()
        return placed

    return Trial(run, run(torch.Tensor.double, torch.optim.AdamW), 1e-5)


KINDS = [grouped_gemm] * 9 + [expert_layer] * 4 + [linear_layer] * 4 + [fp8_matmul, norm, optimizer_step]


def make_trial(seed):
    """The trial, the tile to force, and a function that gives a `place` for a device."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    trial, tile = KINDS[seed % len(KINDS)](rng), rng.choice([*TILES, "wide", "", ""])
    views = [
        rng.choice([shifted, spaced, sliced, reversed_axes, *[torch.Tensor.contiguous] * 6]) for _ in range(9)
    ]

    def placing(device):
        turns = itertools.cycle(views)
        return lambda tensor: next(turns)(tensor.to(device, non_blocking=True))

    return trial, tile, placing
