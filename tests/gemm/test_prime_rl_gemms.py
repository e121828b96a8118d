"""A router and experts, called as Prime-RL calls them."""

import pytest
import torch
from support import assert_same_bits, relative_error
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import pad, silu

import prime_kernels

TOKENS, EXPERTS, TOP_K, DIM, INNER = 150, 6, 2, 128, 96


class Layer(torch.nn.Module):
    def __init__(self, kernels, mesh):
        super().__init__()
        self.gemm, self.alignment = kernels.grouped_gemm, kernels.TOKEN_GROUP_ALIGNMENT
        self.router = torch.nn.Parameter(torch.randn(EXPERTS, DIM, device=mesh.device_type) / DIM**0.5)
        self.w1, self.w3, self.w2 = (
            torch.nn.Parameter(
                distribute_tensor(torch.randn(EXPERTS, *shape) / shape[1] ** 0.5, mesh, [Shard(0)])
            )
            for shape in ((INNER, DIM), (INNER, DIM), (DIM, INNER))
        )

    def forward(self, x, ids):
        scores = (x.float() @ self.router.T).softmax(-1).gather(1, ids)
        chosen = ids.flatten()[:, None] == torch.arange(EXPERTS, device=x.device)
        sizes = (chosen.sum(0) + self.alignment - 1).div(self.alignment, rounding_mode="floor").clamp(
            min=1
        ) * self.alignment
        offsets = sizes.cumsum(0).int()
        places = (chosen * (offsets - sizes + chosen.cumsum(0) - 1)).sum(1)
        # Padding and the spare rows at the end come from one row of zeros.
        sources = ids.new_full((ids.numel() + EXPERTS * self.alignment,), -1)
        sources[places] = torch.arange(ids.numel(), device=x.device) // TOP_K
        rows = pad(x, (0, 0, 0, 1))[sources]
        w1, w3, w2 = (weight.to_local().bfloat16() for weight in (self.w1, self.w3, self.w2))
        gate, up = (self.gemm(rows, weight.transpose(-2, -1), offsets).float() for weight in (w1, w3))
        rows = self.gemm((silu(gate) * up).bfloat16(), w2.transpose(-2, -1), offsets)
        return (rows[places].view(-1, TOP_K, DIM) * scores[..., None]).sum(1)


def exact_step(layer, x, ids, gradient):
    leaves = x, layer.router, layer.w1.full_tensor(), layer.w3.full_tensor(), layer.w2.full_tensor()
    x, router, w1, w3, w2 = leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    every = (silu(x @ w1.mT) * (x @ w3.mT)) @ w2.mT
    scores = (x @ router.T).softmax(-1) * torch.nn.functional.one_hot(ids, EXPERTS).sum(1)
    out = (every * scores.T[..., None]).sum(0)
    return out, *torch.autograd.grad(out, leaves, gradient.double())


def step(call, layer, x, ids, gradient):
    x = x.detach().requires_grad_()
    out = call(x, ids)
    grad_x, grad_router, *grad_experts = torch.autograd.grad(out, [x, *layer.parameters()], gradient)
    return out, grad_x, grad_router, *(part.full_tensor() for part in grad_experts)


@pytest.mark.parametrize(("name", "limit"), [("nvfp4_moe", 0.35), ("mxfp8_moe", 0.12)])
def test_a_compiled_and_checkpointed_layer_on_dtensors(device, one_rank, name, limit):
    torch.compiler.reset()
    kernels = prime_kernels.load(name, device)
    assert kernels.unsupported_shape_reason(DIM, INNER) is None
    layer = Layer(kernels, init_device_mesh(device.type, (1,)))
    # The last expert has no token.
    ids = torch.rand(TOKENS, EXPERTS - 1, device=device).topk(TOP_K).indices
    inputs = torch.randn(TOKENS, DIM, device=device).bfloat16(), ids, torch.randn(TOKENS, DIM, device=device)

    eager = step(layer, layer, *inputs)
    errors = list(map(relative_error, eager, exact_step(layer, *inputs)))
    assert limit / 10 < min(errors) and max(errors) < limit
    assert not any(grad_experts[-1].any() for grad_experts in eager[3:])
    checkpointed = checkpoint_wrapper(layer, preserve_rng_state=False)
    assert_same_bits(step(checkpointed, layer, *inputs), eager)
    # The compiler rounds torch's own ops otherwise, which can move a code.
    compiled = step(torch.compile(checkpointed, fullgraph=True), layer, *inputs)
    assert max(map(relative_error, compiled, eager)) < limit / 4
