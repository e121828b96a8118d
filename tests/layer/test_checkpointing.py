"""A checkpointed block saves its inputs alone, and computes again only what its backward pass reads."""

from functools import partial

import pytest
import torch
from layers import Layer, each_main_recipe
from support import assert_same_bits, count_ops
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from prime_kernels import GEMM_OPS, grouped_experts, linear, moe, mxfp8_moe, nvfp4_moe, rmsnorm_quantize

each_mode = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
SECOND_GEMMS = GEMM_OPS - {"prime_rl::_gather_activate"}


def with_moe(layer, offs, x, gate_up, down, **options):
    return moe(x, gate_up, down, layer.topk_ids, layer.topk_weights, **options)


def with_sorted_rows(layer, offs, x, gate_up, down, **options):
    return grouped_experts(x, gate_up, down, offs, **options)


def with_dense(layer, offs, x, gate_up, down, **options):
    rows = rmsnorm_quantize(x, down[1, :, 0], **options)[0] if options["recipe"] in ("mxfp8", "nvfp4") else x
    hidden = linear(
        rows, gate_up[0, :192], activation="gelu", quantize_output=options["recipe"] == "nvfp4", **options
    )
    return linear(hidden, down[0], **options)


def with_grouped_gemms(layer, offs, x, gate_up, down, recipe):
    gemm = mxfp8_moe.grouped_gemm if "nvfp4" not in recipe else nvfp4_moe.grouped_gemm
    options = {"bf16": {"high_precision_wgrad": True}, "nvfp4_a16": {"weight_only": True}}.get(recipe, {})
    return gemm(gemm(x, gate_up[:, :192].mT, offs, **options), down.mT, offs, **options)


class Step:
    """One forward and backward pass of a checkpointed block."""

    def __init__(self, device, block, compiles, policy=None, **options):
        torch.compiler.reset()
        layer, offs = (
            Layer.random(device),
            torch.tensor([9, 9, 70, 100, 150], dtype=torch.int32, device=device),
        )
        leaves = [tensor.requires_grad_() for tensor in (layer.x, layer.gate_up, layer.down)]
        function = partial(block, layer, offs, **options)
        settings = {"context_fn": partial(create_selective_checkpoint_contexts, policy)} if policy else {}

        def checkpointed(*leaves):
            return checkpoint(function, *leaves, use_reentrant=False, **settings)

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        # This back end has Inductor's partitioner, which decides what is saved, and compiles no kernel.
        run = (
            torch.compile(checkpointed, fullgraph=True, backend="aot_eager_decomp_partition")
            if compiles
            else checkpointed
        )
        # The first calls trace, and fill any cache.
        for _ in range(2):
            torch.autograd.grad(run(*leaves), leaves, layer.gradient)
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            out = run(*leaves)
        gradients, self.backward_ops = count_ops(lambda: torch.autograd.grad(out, leaves, layer.gradient))
        want = function(*leaves)
        want_gradients, self.plain_ops = count_ops(lambda: torch.autograd.grad(want, leaves, layer.gradient))
        assert_same_bits((out, *gradients), (want, *want_gradients))
        kept = [
            part
            for entry in options.get("weight_cache", {}).values()
            for part in (entry[1], *entry[2], *entry[3])
        ]
        for tensor in (*leaves, layer.topk_ids, layer.topk_weights, offs, *kept):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        self.saved_bytes = sum(saved.values())
        self.recomputed = self.backward_ops - self.plain_ops


@each_mode
@each_main_recipe
@pytest.mark.parametrize("block", [with_moe, with_sorted_rows, with_dense, with_grouped_gemms])
def test_only_the_inputs_are_saved(device, block, recipe, compiles):
    step = Step(device, block, compiles, recipe=recipe)
    assert step.saved_bytes == 0
    if block in (with_moe, with_sorted_rows):
        assert step.recomputed["prime_rl::_gather_activate"] == 1
        assert not step.recomputed.keys() & {*SECOND_GEMMS, "prime_rl::_combine"}


@each_mode
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_with_a_cache_no_weight_is_saved_or_quantized_again(device, recipe, compiles):
    step = Step(device, with_moe, compiles, recipe=recipe, weight_cache={})
    assert step.saved_bytes == 0 and not any("weights" in name for name in step.backward_ops)


@each_mode
@each_main_recipe
@pytest.mark.parametrize("block", [with_moe, with_dense])
def test_a_selective_policy_saves_the_gemms(device, block, recipe, compiles):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op.name() in GEMM_OPS else CheckpointPolicy.PREFER_RECOMPUTE

    step = Step(device, block, compiles, policy, recipe=recipe)
    if compiles:
        assert step.saved_bytes > 0 and not step.recomputed.keys() & GEMM_OPS
    else:
        # The profiler also sees a call that the policy answers from what it saved. One that runs shows twice.
        assert sum(step.recomputed[name] for name in GEMM_OPS) == (1 if block is with_moe else 2)
