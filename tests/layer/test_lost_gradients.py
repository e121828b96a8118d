"""Wherever autograd meets us, the gradient is right or something raises."""

import pytest
import torch
from layers import MAIN_RECIPES, Layer, each_recipe
from support import assert_same_bits, ops, relative_error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from prime_kernels import (
    flash_moe,
    fp8,
    linear,
    moe,
    mxfp8_moe,
    nvfp4_moe,
    quantize_experts,
    rmsnorm_quantize,
)

each_format = pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8"])


def leaves(device):
    return [
        torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((40, 64), (2, 64, 64))
    ]


def offsets(x):
    return torch.tensor([7, 19], dtype=torch.int32, device=x.device)


def layer(recipe):
    def call(x, w):
        ids = torch.zeros(x.shape[0], 1, dtype=torch.int64, device=x.device)
        return moe(x, w, w, ids, torch.ones_like(ids).float(), recipe=recipe, activation="relu2")

    return call


def through_norm(recipe):
    return lambda x, w: linear(rmsnorm_quantize(x, w[1, 0], recipe=recipe)[0], w[0], recipe=recipe)


TRAINED = {
    **{f"moe-{recipe}": layer(recipe) for recipe in MAIN_RECIPES},
    **{
        f"linear-{recipe}": lambda x, w, recipe=recipe: linear(x, w[0], recipe=recipe)
        for recipe in MAIN_RECIPES
    },
    **{f"norm-{recipe}": through_norm(recipe) for recipe in ("nvfp4", "mxfp8")},
    "quantized_output": lambda x, w: linear(linear(x, w[0], quantize_output=True, output_bound=99.0), w[1]),
    "nvfp4_moe": lambda x, w: nvfp4_moe.grouped_gemm(x, w.mT, offs=offsets(x)),
    "mxfp8_moe": lambda x, w: mxfp8_moe.grouped_gemm(x, w.mT, offsets(x)),
}
each_trained = pytest.mark.parametrize("call", TRAINED.values(), ids=TRAINED)


@each_trained
def test_a_gradient_penalty_raises(device, call):
    x, weight = leaves(device)
    inner = x * 1
    loss = (call(inner, weight) + inner * inner).sum()
    (want,) = torch.autograd.grad(loss, inner, retain_graph=True)
    (got,) = torch.autograd.grad(loss, inner, create_graph=True)
    assert_same_bits(got, want)
    for source in (weight, inner):
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.grad(got.square().sum() + weight.sum(), source, retain_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        got.square().sum().backward()


@each_trained
def test_a_compiled_gradient_penalty_raises(device, call):
    torch.compiler.reset()
    x, weight = leaves(device)
    out = torch.compile(lambda x, w: call(x * 2, w * 2), fullgraph=True)(x, weight)
    # Torch itself raises at the second pass, if the graph saved an input.
    with pytest.raises(RuntimeError, match=r"first derivatives only|double backward"):
        (slope,) = torch.autograd.grad((out + x * x).sum(), x, create_graph=True)
        slope.square().sum().backward()


class Detached(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x.clone()), staticmethod(lambda ctx, gradient: None)


@each_trained
def test_an_output_that_gets_no_gradient_adds_none(device, call):
    x, w = leaves(device)
    (Detached.apply(call(x, w)).sum() + x.sum()).backward()
    assert x.grad.eq(1).all()
    assert w.grad is None or not w.grad.any()


def test_a_penalty_that_does_not_pass_through_us_works(device):
    x, weight = leaves(device)
    out = linear(x, weight[0])
    (slope,) = torch.autograd.grad(out.square().sum(), out, create_graph=True)
    got, want = (torch.autograd.grad(loss.sum(), weight, retain_graph=True) for loss in (slope, out * 2))
    assert_same_bits(got, want)


def test_the_all_to_all_has_a_second_derivative(device, one_rank):
    x = leaves(device)[0]
    (slope,) = torch.autograd.grad(
        mxfp8_moe.all_to_all_dispatch(x, [40], [40], None).square().sum(), x, create_graph=True
    )
    assert torch.equal(torch.autograd.grad(slope.sum() + x.sum(), x)[0], torch.full_like(x, 3))


def as_fp8(tensor):
    return fp8.cast(tensor, torch.float8_e4m3fn)


def flash_mxfp8(x, w):
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
    first, second = (quantize_experts(weight, "mxfp8") for weight in (w, w[..., :32]))
    tensors = *ops.quantize_mxfp8_rows(x), first.codes, first.block_scales, second.codes, second.block_scales
    return flash_moe.fused_moe_mxfp8(
        *tensors, *flash_moe.moe_align(ids, 2), x[:, :1].float(), torch.zeros_like(x), 1
    )


UNTRAINED = {
    "cast_fp8": lambda x, w: fp8.cast(x, torch.bfloat16, scale=2.0),
    "fp8_matmul": lambda x, w: fp8.matmul(as_fp8(x), as_fp8(w[0])),
    "fp8_matmul-bias": lambda x, w: fp8.matmul(as_fp8(x.detach()), as_fp8(w[0].detach()), bias=w[1, 0]),
    "fp8_matmul-padded": lambda x, w: fp8.matmul(as_fp8(x[:, :9]), as_fp8(w[0, :9])),
    "fp8_matmul-inplace": lambda x, w: fp8.matmul(
        as_fp8(x.detach()), as_fp8(w[0].detach()), c=x * 1, beta=2.0, inplace=True
    ),
    "grouped_bf16_gemm": lambda x, w: ops.grouped_bf16_gemm(x, w, offsets(x)),
    "rmsnorm_quantize": lambda x, w: ops.rmsnorm_quantize(x, w[0, 0], x, 1e-6, "mxfp8", False, "flashinfer")[
        -1
    ],
    "fused_moe_mxfp8": flash_mxfp8,
}


@pytest.mark.parametrize("name", UNTRAINED)
@pytest.mark.parametrize("compiled", [False, True])
def test_what_has_no_gradient_runs_and_its_backward_raises(device, name, compiled):
    torch.compiler.reset()
    x, weight = leaves(device)
    with torch.no_grad():
        want = UNTRAINED[name](x, weight)
    got = (torch.compile(UNTRAINED[name], backend="aot_eager") if compiled else UNTRAINED[name])(x, weight)
    assert_same_bits(got, want)
    with pytest.raises(RuntimeError, match=f"{name.split('-')[0]} has no gradient"):
        (got + x).sum().backward()


@each_trained
@pytest.mark.parametrize("trains_x", [False, True])
def test_training_on_a_size_that_the_data_gives(device, call, trains_x):
    torch.compiler.reset()

    def sliced(x, weight, count):
        rows = count.item()
        if trains_x:
            # Without these, torch cannot compile the slice's own gradient.
            torch._check(rows >= 0), torch._check(rows <= x.shape[0])
        return call(x[:rows], weight)

    tensors, compiled = leaves(device), torch.compile(sliced, fullgraph=True)
    trained = [tensor for tensor in (tensors[0].requires_grad_(trains_x), tensors[1]) if tensor.requires_grad]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        # The compiler treats a CPU scalar apart from other tensors.
        for count in (torch.tensor(33), torch.tensor(20), torch.tensor([27], device=device)):
            outs = [run(*tensors, count) for run in (compiled, sliced)]
            assert_same_bits(*([out, *torch.autograd.grad(out, trained, out)] for out in outs))


def test_a_tensor_that_is_given_twice_gets_both_gradients_when_compiled(device):
    torch.compiler.reset()

    def twice(x, w):
        ids, bias = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device), w[:, 0]
        rows, total = rmsnorm_quantize(x, w[0, 0], x)
        out = moe(total, w, w, ids, x[:, :1], activation="relu2", gate_up_bias=bias, down_bias=bias)
        return out.float().sum() + 100 * linear(rows, w[1]).float().sum()

    tensors = leaves(device)
    got, want = (
        torch.autograd.grad(run(*tensors), tensors)
        for run in (torch.compile(twice, fullgraph=True, backend="aot_eager"), twice)
    )
    assert max(map(relative_error, got, want)) < 0.01


class Norm(torch.nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.weight, self.recipe = torch.nn.Parameter(torch.linspace(1, 2, 64).bfloat16()), recipe

    def forward(self, x):
        return rmsnorm_quantize(x, self.weight, recipe=self.recipe)[0]


class Projection(torch.nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.weight, self.recipe = torch.nn.Parameter(torch.randn(32, 64).bfloat16()), recipe

    def forward(self, rows):
        return linear(rows, self.weight, recipe=self.recipe)


@each_format
@pytest.mark.parametrize("output_dtype", [None, torch.bfloat16])
def test_quantized_rows_between_fsdp_modules(device, one_rank, recipe, output_dtype):
    x, results = leaves(device)[0], []
    for sharded in (False, True):
        torch.manual_seed(1)
        model = torch.nn.Sequential(Norm(recipe), Projection(recipe)).to(device)
        for part in [*model, model] * sharded:
            policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=output_dtype)
            fully_shard(part, mesh=init_device_mesh(device.type, (1,)), mp_policy=policy)
        x.grad = None
        model(x).square().sum().backward()
        results.append(
            [
                x.grad,
                *(
                    parameter.grad.full_tensor() if sharded else parameter.grad
                    for parameter in model.parameters()
                ),
            ]
        )
    assert_same_bits(*results)


@each_format
def test_quantized_rows_out_of_a_checkpoint(device, recipe):
    (x, weight), norm = leaves(device), Norm(recipe).to(device)
    got, want = (
        torch.autograd.grad(linear(rows, weight[0], recipe=recipe).sum(), [x, norm.weight])
        for rows in (checkpoint(norm, x, use_reentrant=False), norm(x))
    )
    assert_same_bits(got, want)
    rows, _ = checkpoint(lambda x: (norm(x), x * 2), x, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        linear(rows, weight[0], recipe=recipe)


@each_recipe
@pytest.mark.parametrize("name", ["x", "gate_up", "down", "topk_ids", "topk_weights"])
@pytest.mark.parametrize("offset", [0, 64])
def test_a_tensor_with_freed_storage_is_refused(device, recipe, name, offset):
    case = Layer.random(device)
    tensor = getattr(case, name)
    freed = tensor.new_zeros(offset + tensor.numel())[offset:].view(tensor.shape)
    freed.untyped_storage().resize_(0)
    try:
        # Pytest would print the tensor, and crash.
        case.but(**{name: freed}).forward(recipe=recipe)
    except ValueError as error:
        message = str(error)
    assert "must be a tensor with memory" in message
