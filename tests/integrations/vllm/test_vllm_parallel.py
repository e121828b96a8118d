"""Tensor, expert, data and pipeline parallelism, each between two processes."""

import importlib.util
import os
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
from checkpoints import write
from support import assert_same_bits, relative_error

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import HAS_DEEPSEEK_V4, Sampler, tokens, weights_in  # isort: skip
from fp8_files import save_in_fp8
from model_files import add_adapter, save_in_4_bits, saved, take_a_step, update_config
from models import experts_of, frozen, save_as_deepseek_v4
from transformers import PreTrainedModel
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
    CompressedTensorsW8A8Fp8MoEMethod,
)

from prime_kernels import RECIPES, quantize_experts
from prime_kernels.transformers import freeze_experts, load_model
from prime_kernels.vllm._host import selecting_no_kernel
from prime_kernels.vllm._method import PrimeMoEMethod

WIDE = {"intermediate_size": 192, "moe_intermediate_size": 192}
WHOLE_SQUARES = {"intermediate_size": 512, "moe_intermediate_size": 512}
# Each rank rounds its share of a token's sum to BF16.
ROUNDING = 0.006


def as_rank(rank, check, folder):
    """Runs `check` with transformers unaware of the process group, so that every rank saves its own files."""
    alone = patch("torch.distributed.is_initialized", lambda: False)
    PreTrainedModel.save_pretrained = alone(PreTrainedModel.save_pretrained)
    check(rank, folder)


def on_two_ranks(check, folder):
    """Runs `check` in two new processes, since a process cannot replace its groups.

    To save time, both are forked from a server that has imported vLLM and has made no group.
    """
    torch.multiprocessing.get_context("forkserver").set_forkserver_preload(["sampler", "model_files"])
    # The fork server does not inherit this process's `sys.path`, and would silently skip the preloaded
    # modules.
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        torch.multiprocessing.start_processes(as_rank, (check, folder), nprocs=2, start_method="forkserver")


def assert_close(sampler, trainer, x, limit=ROUNDING, **context):
    got, ids, weights = sampler(x, **context)
    # Reach the experts through the MoE block, so that an adapter's wrappers around them run too.
    error = relative_error(got, trainer.model.layers[0].mlp.experts(x, ids, weights))
    assert error < limit, error


def assert_holds_its_share(sampler, whole, recipe, rank):
    gate_up, down = (quantize_experts(weight, recipe).dequantize() for weight in whole.parameters())
    if sampler.experts.expert_map is not None:
        want = gate_up.chunk(2)[rank], down.chunk(2)[rank]
    else:
        want = torch.cat(gate_up.chunk(4, 1)[rank::2], 1), down.chunk(2, 2)[rank]
    assert_same_bits(
        [served.weight.dequantize() for served in sampler.experts.quant_method.loader.served], want
    )


def check_every_format(rank, folder, start, x, recipes=RECIPES, **context):
    """`start(folder, quantization)` returns this rank's `Sampler`."""
    folder = folder / str(rank)
    for kind in ("qwen3_moe", "gpt_oss"):
        for recipe in recipes:
            trainer = saved(folder, kind, recipe, **WHOLE_SQUARES if recipe == "fp8_block" else WIDE)
            sampler = start(folder, f"prime_{recipe}")
            is_cut = sampler.experts.expert_map is None
            for update in (sampler.layerwise, sampler.in_buckets, None):
                # Under "nvfp4" with tensor parallelism, each rank scales a token's activations by the amax of
                # its own share, so the rounding differs from the trainer's.
                assert_close(
                    sampler, trainer, x, 0.2 if recipe == "nvfp4" and is_cut else ROUNDING, **context
                )
                if kind == "qwen3_moe":
                    assert_holds_its_share(sampler, experts_of(trainer), recipe, rank)
                if update:
                    take_a_step(trainer, folder)
                    update(weights_in(folder))
        for format in ("modelopt", "mxfp4"):
            save_in_4_bits(folder, kind, format, **WIDE)
            if (kind, format) == ("gpt_oss", "modelopt") and is_cut:
                with pytest.raises(ValueError, match="cannot take NVFP4 under tensor parallelism"):
                    start(folder, "prime_nvfp4_a16")
                continue
            if format == "mxfp4":
                assert_close(start(folder, "prime_mxfp4_a8"), load_model(folder, "mxfp4_a8"), x, **context)
            sampler = start(folder, "prime_nvfp4_a16")
            assert_close(sampler, load_model(folder), x, **context)
            trainer = saved(folder / "plain", kind, "nvfp4_a16", **WIDE)
            if kind == "gpt_oss" and is_cut:
                with pytest.raises(
                    ValueError, match="BF16 after an MXFP4 checkpoint under tensor parallelism"
                ):
                    sampler.reload(folder / "plain")
                continue
            sampler.reload(folder / "plain")
            assert_close(sampler, trainer, x, **context)


def check_fp8(folder, start, is_cut):
    for writer in ("fp8", "FP8_DYNAMIC"):
        save_in_fp8(folder, writer, targets=r"\.experts\.", hidden_size=128, **WHOLE_SQUARES)
        assert_close(start(folder, "prime_fp8_block"), load_model(folder), tokens(width=128))
    trainer = saved(folder, recipe="fp8_block", **WIDE)
    if is_cut:
        with pytest.raises(ValueError, match="size of 96 on each of 2 ranks, which cuts through block FP8"):
            start(folder, "prime_fp8_block")
        save_in_fp8(folder, "FP8_DYNAMIC", targets=r"\.experts\.", num_hidden_layers=2, **WIDE)
        (mixed := load_model(folder)).model.layers[1].mlp.experts = experts_of(
            frozen(hidden_size=256, **WIDE)
        )
        mixed.save_pretrained(folder, convention="compressed-tensors")
        no_processing = patch.object(CompressedTensorsW8A8Fp8MoEMethod, "process_weights_after_loading")
        with (
            no_processing,
            selecting_no_kernel(),
            pytest.warns(match="cuts through .* vLLM's own method runs it"),
        ):
            layers = start(folder, "prime_nvfp4_a16").layers
        assert [type(layer.quant_method) for layer in layers] == [
            CompressedTensorsW8A8Fp8MoEMethod,
            PrimeMoEMethod,
        ]
    else:
        assert_close(start(folder, "prime_fp8_block"), trainer, tokens())


def check_tensor_and_expert_parallelism(rank, folder):
    for splits_experts in (False, True):
        arguments = {"store": folder, "tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
        check_every_format(rank, folder, partial(Sampler, rank=rank, **arguments), tokens())
        check_fp8(folder / str(rank), partial(Sampler, rank=rank, **arguments), not splits_experts)
        for kind in ("qwen3_moe", "gpt_oss"):
            model, adapter = folder / str(rank), folder / f"adapter{rank}"
            freeze_experts(trainer := saved(model, kind, "nvfp4_a16", **WIDE), "nvfp4_a16")
            trainer = add_adapter(trainer, adapter)
            sampler = Sampler(model, "prime_nvfp4_a16", rank, enable_lora=True, **arguments)
            sampler.use_adapters([adapter] * len(tokens()))
            assert_close(sampler, trainer.get_base_model(), tokens())


def check_data_parallelism(rank, folder):
    """The ranks have different tokens, and different numbers of them."""
    counts = torch.tensor([33, 7], dtype=torch.int32)
    x = tokens(counts[rank], seed=rank)
    context = {"num_tokens": len(x), "num_tokens_across_dp": counts}
    for splits_experts in (False, True):
        arguments = {"store": folder, "data_rank": rank, "enable_expert_parallel": splits_experts}
        check_every_format(rank, folder, partial(Sampler, **arguments), x, ["nvfp4_a16"], **context)

    # A rank routes its own tokens, so its padding mask fits them.
    trainer = saved(folder / str(rank), recipe="nvfp4_a16")
    sampler = Sampler(folder / str(rank), "prime_nvfp4_a16", **arguments)
    got, ids, weights = sampler(x, **context, is_padding=torch.arange(len(x)) >= 5)
    assert len(ids) == len(x) and relative_error(got[:5], experts_of(trainer)(x, ids, weights)[:5]) < ROUNDING

    sampler = Sampler(folder / str(rank), "prime_nvfp4_a16", enable_lora=True, **arguments)
    add_adapter(trainer, adapter := folder / f"adapter{rank}")
    with pytest.raises(ValueError, match="cannot take an adapter under data parallelism"):
        sampler.use_adapters([adapter])

    if HAS_DEEPSEEK_V4:
        tensors = save_as_deepseek_v4(folder / str(rank))
        trainer, table = load_model(folder / str(rank)), torch.rand(96, 4).topk(2).indices.int()
        del tensors["layers.0.ffn.gate.bias"]
        write(folder / str(rank), tensors | {"layers.0.ffn.gate.tid2eid": table})
        update_config(folder / str(rank), mlp_layer_types=["hash_moe"])
        sampler = Sampler(folder / str(rank), "prime_nvfp4_a16", **arguments)
        x = tokens(len(x), 128, rank)
        input_ids = torch.arange(len(x)) + 40 * rank
        got, ids, weights = sampler(x, input_ids, **context)
        want = experts_of(trainer)(x, table[input_ids], weights)
        assert relative_error(got, want + sampler.block.shared_experts(x)) < ROUNDING


def check_pipeline_parallelism(rank, folder):
    """The first stage does not have the layer that the recipe names."""
    trainer = saved(folder / str(rank), options={"layers": {"1": "mxfp8"}}, num_hidden_layers=2)
    sampler = Sampler(folder / str(rank), "prime_nvfp4", rank, store=folder, pipeline_parallel_size=2)
    assert sampler.experts.quant_method.recipe.name == ("nvfp4", "mxfp8")[rank]
    got, ids, weights = sampler(tokens())
    assert_same_bits(got, trainer.model.layers[rank].mlp.experts(tokens(), ids, weights))


@pytest.mark.parametrize(
    "check", [check_tensor_and_expert_parallelism, check_data_parallelism, check_pipeline_parallelism]
)
def test_two_ranks_give_the_trainers_results(tmp_path, check):
    on_two_ranks(check, tmp_path)
