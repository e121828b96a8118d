"""Tests frozen experts across two processes, under expert parallelism, FSDP2 and DDP."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import each_recipe
from support import assert_same_bits, join, relative_error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

transformers, peft = pytest.importorskip("transformers", "5.27"), pytest.importorskip("peft")

from models import experts_of, frozen, logits, packed_parts, pretrained, tiny, with_vision  # noqa: E402
from transformers.distributed import DistributedConfig  # noqa: E402

from prime_kernels.checkpoint import StoredModel  # noqa: E402
from prime_kernels.transformers import PrimeConfig, freeze_experts, load_model  # noqa: E402

PLANS = {
    "experts": {"tp_size": 2, "ep_size": 2, "tp_plan": {}},
    "fsdp": {"fsdp_size": 2},
    "both": {"fsdp_size": 2, "ep_size": 2},
}


def sharded(folder, plan):
    return load_model(folder, distributed_config=DistributedConfig(**plan), attn_implementation="eager")


def check_loading(rank, folder):
    for kind in ("qwen3_moe", "gpt_oss", "vision"):
        whole = pretrained(folder / kind / "frozen")
        for source, plan in [("bf16", "experts"), *(("frozen", plan) for plan in PLANS)]:
            with mock.patch.object(
                StoredModel, "read_experts", autospec=True, side_effect=StoredModel.read_experts
            ) as reads:
                model = sharded(folder / kind / source, PLANS[plan])
            assert [list(call.args[3]) for call in reads.mock_calls] == [[2 * rank, 2 * rank + 1]] * 2 * (
                source == "frozen"
            )
            share = experts_of(model).down_proj.to_local()
            assert_same_bits(share.codes, experts_of(whole).down_proj.codes[2 * rank : 2 * rank + 2])
            assert relative_error(logits(model), logits(whole)) < 0.01, (kind, source, plan)
            model.save_pretrained(folder / "gathered")
            assert_same_bits(packed_parts(pretrained(folder / "gathered")), packed_parts(whole))
            dist.barrier()
    cutting = {"tp_size": 2, "tp_plan": {"model.layers.*.mlp.experts.down_proj": "rowwise"}}
    with pytest.raises(ValueError, match="can be sharded only by whole experts"):
        sharded(folder / "qwen3_moe" / "frozen", cutting)
    values = experts_of(pretrained(export := folder / "qwen3_moe" / "frozen")).down_proj.read()
    for plan in (PLANS["experts"], PLANS["fsdp"], cutting):
        dequantizing = {"quantization_config": PrimeConfig(dequantize=True)}
        model = pretrained(export, distributed_config=DistributedConfig(**plan), **dequantizing)
        assert_same_bits(experts_of(model).down_proj.full_tensor(), values)


def with_lora(model):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def gradients(model):
    logits(model).float().square().mean().backward()
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def check_fsdp(rank, folder):
    """The model has three experts, so the second rank's shard is shorter than the first's."""
    mesh = init_device_mesh("cpu", (2,))
    for recipe in ("nvfp4_a16", "mxfp8", "bf16"):
        whole, model, other = (with_lora(frozen("qwen3_moe", recipe, num_experts=3)) for _ in range(3))
        other.load_state_dict({name: -weight for name, weight in other.state_dict().items()})
        for one in (model, other):
            fully_shard(one.get_base_model().model.layers[0], mesh=mesh)
            fully_shard(one, mesh=mesh)
        assert len(experts_of(model).down_proj.to_local().dequantize()) == 2 - rank
        gathered = experts_of(model).down_proj.full_tensor()
        assert_same_bits(gathered.dequantize(), experts_of(whole).down_proj.dequantize())
        want = gradients(whole)
        assert_same_bits([grad.full_tensor() for grad in gradients(model)], want)
        dcp.save(model.state_dict(), checkpoint_id=folder / recipe)
        dcp.load(state := other.state_dict(), checkpoint_id=folder / recipe)
        other.load_state_dict(state)
        with torch.no_grad():
            assert_same_bits([logits(model), logits(other)], [logits(whole)] * 2)

    trainer, sampler = tiny("qwen3_moe", implementation="prime_nvfp4_a16"), frozen()
    experts_of(trainer).down_proj.data.neg_()
    for model in (trainer, sampler):
        fully_shard(experts_of(model), mesh=mesh)
    with (
        mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gather,
        torch.no_grad(),
    ):
        sampler.load_state_dict(trainer.state_dict())
        assert_same_bits(logits(sampler), logits(trainer))
    packed, plain = (call.args[0].nbytes for call in gather.mock_calls)
    assert packed < 0.4 * plain
    with pytest.raises(ValueError, match="freeze the model before you shard it"):
        freeze_experts(trainer, "nvfp4")


def check_ddp(rank, folder):
    """DDP starts by broadcasting each parameter's values, which must not be quantized again."""
    freeze_experts(model := tiny("mixtral"), "nvfp4_a16", scale_search=True)
    before, want = [part.clone() for part in packed_parts(model)], [grad.clone() for grad in gradients(model)]
    model.zero_grad()
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped.device = model.device
    assert_same_bits([*gradients(wrapped), *packed_parts(model)], want + before)


def check_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    join("gloo", folder, rank, 2)
    for check in (check_loading, check_fsdp, check_ddp):
        check(rank, folder)
    dist.destroy_process_group()


@each_recipe
def test_fsdp_on_a_single_rank(device, one_rank, recipe):
    whole, model = (frozen("qwen3_moe", recipe, device) for _ in range(2))
    fully_shard(model.model.layers[0], mesh=init_device_mesh(device.type, (1,)))
    for _ in range(2):
        assert_same_bits(logits(model), logits(whole))
        assert_same_bits(*(gradients(one)[0] for one in (model, whole)))
        for one in (model, whole):
            one.load_state_dict({name: -weight for name, weight in one.state_dict().items()})


# All of the checks are one test, since each new process takes ten seconds to import transformers.
def test_two_processes_hold_their_shares_and_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for kind in ("qwen3_moe", "gpt_oss", "vision"):
        (model := with_vision() if kind == "vision" else tiny(kind)).save_pretrained(tmp_path / kind / "bf16")
        freeze_experts(model, "nvfp4_a16")
        model.save_pretrained(tmp_path / kind / "frozen")
    torch.multiprocessing.spawn(check_rank, (tmp_path,), nprocs=2)
