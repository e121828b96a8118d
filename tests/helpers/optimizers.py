"""Parameters and steps for the optimizer's tests."""

import pytest
import torch

SHAPES = [(), (1,), (0,), (7, 3), (4096,), (4099,), (40, 160), (3, 136, 96), (70001,)]
MATRICES = [(40, 160), (5,), (3, 136, 96), (264, 512)]
each_moment = pytest.mark.parametrize("moment_dtype", [torch.float32, torch.bfloat16], ids=str)


def parameters(device, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(shape, generator=generator).bfloat16().to(device, dtype).requires_grad_()
        for shape in shapes
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(optimizer, step):
    generator = torch.Generator().manual_seed(step)
    for param in params_of(optimizer):
        gradient = torch.randn(param.shape, generator=generator) * 2.0 ** -(step % 3 * 3)
        param.grad = gradient.bfloat16().to(param)


def train(optimizer, steps):
    for step in steps:
        set_gradients(optimizer, step)
        optimizer.step()
    return optimizer


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def everything(optimizer):
    states = [optimizer.state[param] for param in params_of(optimizer)]
    return [*params_of(optimizer), *[state[name] for state in states for name in sorted(state)]]
