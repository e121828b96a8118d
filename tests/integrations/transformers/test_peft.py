"""PEFT's LoRA on frozen experts, against PEFT itself on the same values in BF16."""

import warnings

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same_bits, relative_error

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from models import experts_of, tiny  # noqa: E402

from prime_kernels import QuantizedExperts  # noqa: E402
from prime_kernels.transformers import add_lora, freeze_experts, load_model  # noqa: E402

each_model = pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])


def config(**changes):
    targets = {
        "target_modules": ["o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "init_lora_weights": False} | targets | changes)


def logits(model):
    return model(torch.arange(3, 50, device=model.device)[None], use_cache=False).logits


def twins(kind, device="cpu", recipe="nvfp4_a16"):
    """A frozen model, and a plain one with its values. Each token takes every expert, so no routing flips."""
    frozen, plain = (tiny(kind, device, num_experts_per_tok=4) for _ in range(2))
    freeze_experts(frozen, recipe)
    for name in ("gate_up_proj", "down_proj"):
        values = getattr(experts_of(frozen), name).dequantize()
        if kind == "gpt_oss":
            values = (torch.stack(values.chunk(2, 1), 2).flatten(1, 2) if "gate" in name else values).mT
        getattr(experts_of(plain), name).data = values.contiguous()
    return frozen, plain


def gradients(model):
    logits(model).float().square().mean().backward()
    return {name: own.grad for name, own in model.named_parameters() if own.grad is not None}


@each_model
@pytest.mark.parametrize("recipe", ["nvfp4_a16", "bf16"])
def test_adapters_go_both_ways_and_get_the_same_gradients(device, tmp_path, kind, recipe):
    frozen, plain = twins(kind, device, recipe)
    bare = logits(frozen)
    (ours := add_lora(frozen, config())).save_pretrained(tmp_path / "ours")
    with warnings.catch_warnings(action="error"):
        theirs = peft.PeftModel.from_pretrained(plain, tmp_path / "ours", is_trainable=True)
        theirs.save_pretrained(tmp_path / "theirs")
        again = peft.PeftModel.from_pretrained(twins(kind, device, recipe)[0], tmp_path / "theirs")
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")]
    assert len(files[0]) == 6 and files[0].keys() == files[1].keys()
    assert relative_error(logits(ours), logits(theirs)) < 0.02 < 0.2 < relative_error(logits(ours), bare)
    assert_same_bits(logits(again), logits(ours))
    got, want = gradients(ours), gradients(theirs)
    assert len(want) == 6 and all(relative_error(got[name], want[name]) < 0.06 for name in want)
    with ours.disable_adapter():
        assert_same_bits(logits(ours), bare)


def test_pefts_own_calls_reach_the_experts(tmp_path):
    frozen, plain = twins("mixtral")
    theirs = peft.get_peft_model(plain, config(target_modules=[]))
    theirs.add_adapter("second", config(target_modules=[], r=3, use_rslora=True))
    theirs.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(frozen, tmp_path)
    ours.load_adapter(tmp_path / "second", "second")
    results = []
    for active in (["second"], ["default", "second"], ["default"]):
        for model in (ours, theirs):
            model.base_model.set_adapter(active)
        results.append(logits(theirs))
        assert relative_error(logits(ours), results[-1]) < 0.02
    assert relative_error(results[0], results[1]) > 0.1
    (direct := twins("mixtral")[0]).load_adapter(str(tmp_path))
    assert relative_error(logits(direct), results[-1]) < 0.02
    assert_same_bits(logits(ours.unload()), logits(twins("mixtral")[0]))


def test_what_peft_refuses_leaves_the_model_whole():
    want = logits(frozen := twins("mixtral")[0])
    with pytest.raises(ValueError, match="lora_dropout"):
        add_lora(frozen, config(target_modules=[], lora_dropout=0.1))
    assert_same_bits(logits(frozen), want)


@each_model
def test_merging_quantizes_again_and_says_what_that_costs(tmp_path, kind):
    model = add_lora(twins(kind)[0], config(lora_alpha=40))
    want = logits(model)
    with pytest.warns(
        UserWarning, match=r"adds an error of 0\.(09|1)\d* of its norm, where the adapter moved it"
    ):
        model.merge_adapter()
    merged = logits(model)
    assert 0.02 < relative_error(merged, want) < 0.3
    with pytest.raises(RuntimeError, match="cannot be undone"):
        next(own for own in model.modules() if hasattr(own, "parameter_name")).unmerge()
    (plain := model.unload()).save_pretrained(tmp_path)
    assert isinstance(experts_of(plain).down_proj, QuantizedExperts)
    assert_same_bits(logits(load_model(tmp_path, attn_implementation="eager")), merged)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_it_trains_under_trainer_and_resumes(tmp_path, kind):
    def train(resume=None):
        model = peft.prepare_model_for_kbit_training(twins(kind)[0])
        model = add_lora(model, config(target_modules=[], init_lora_weights=True))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=20, save_steps=10, learning_rate=0.02, per_device_train_batch_size=4,
            gradient_checkpointing=True, logging_steps=1, use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).view(4, 12)]
        (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train(resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = train()
    assert losses[-1] < 0.5 * losses[0]
    assert train(str(tmp_path / "checkpoint-10")) == losses
