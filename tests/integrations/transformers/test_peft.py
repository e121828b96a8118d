"""Tests PEFT's LoRA on frozen experts, against unmodified PEFT on the same values in BF16."""

import warnings

import pytest
import torch
from safetensors.torch import load_file
from support import STORED, assert_same_bits, relative_error

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from models import experts_of, logits, packed_parts, pretrained, stored_tensors, tiny  # noqa: E402

from prime_kernels.transformers import add_lora, freeze_experts, load_model, quantize_model  # noqa: E402

each_model = pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])


def config(**changes):
    targets = {
        "target_modules": ["o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "init_lora_weights": False} | targets | changes)


def twins(kind, device="cpu", recipe="nvfp4_a16"):
    """Returns a frozen model, and a BF16 model that holds its dequantized weights.

    Each token is routed to every expert, so that rounding cannot change the routing.
    """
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
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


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


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": []},
        {"target_parameters": None},
        {"target_modules": [], "modules_to_save": ["lm_head"]},
    ],
)
def test_a_frozen_base_is_saved_only_once_pefts_layers_are_out_of_it(tmp_path, targets):
    """PEFT's layers rename the weights that they wrap, and no loader would find those in the files."""
    frozen, _ = twins("qwen3_moe")
    bare = logits(frozen)
    (tuned := add_lora(frozen, config(**targets))).save_pretrained(tmp_path / "adapter")
    want = logits(tuned)
    with pytest.raises(ValueError, match=r"must hold none of PEFT's layers.*unload\(\)"):
        tuned.get_base_model().save_pretrained(tmp_path / "base")
    assert not (tmp_path / "base").exists()
    tuned.unload().save_pretrained(tmp_path / "base")
    assert_same_bits(logits(base := pretrained(tmp_path / "base")), bare)
    assert_same_bits(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), want)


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
def test_an_adapter_fits_the_model_however_it_was_loaded(tmp_path, kind):
    tiny(kind, num_experts_per_tok=4).save_pretrained(tmp_path / "bf16")
    tuned = add_lora(
        load_model(tmp_path / "bf16", attn_implementation="eager"), config(task_type="CAUSAL_LM")
    )
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_bits(
        logits(peft.PeftModel.from_pretrained(twins(kind)[0], tmp_path / "adapter")), logits(tuned)
    )
    assert (
        relative_error(
            logits(peft.PeftModel.from_pretrained(twins(kind)[1], tmp_path / "adapter")), logits(tuned)
        )
        < 0.02
    )
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    assert_same_bits(logits(model), logits(tuned))
    # Transformers keeps an adapter in BF16, where PEFT keeps it in FP32.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "adapter", attn_implementation="eager"
    )
    assert relative_error(logits(model), logits(tuned)) < 0.02 and packed_parts(model)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("by_peft", [False, True])
def test_an_adapter_brings_the_recipe_of_its_training(tmp_path, is_frozen, by_peft):
    """The adapter adds zero, so even the merged export must match the trained model bit for bit."""
    source, adapter, eager = tmp_path / "bf16", tmp_path / "adapter", {"attn_implementation": "eager"}
    tiny("qwen3_moe", num_hidden_layers=2).save_pretrained(source)
    options = {"four_over_six": True, "layers": {"0": "mxfp8"}}
    model = pretrained(source, experts_implementation="prime_nvfp4", prime_options=options)
    if is_frozen:
        freeze_experts(model, "nvfp4")
    want, lora = logits(model), config(init_lora_weights=True, task_type="CAUSAL_LM", target_parameters=None)
    (add_lora(model, lora) if by_peft else model.add_adapter(lora) or model).save_pretrained(adapter)
    for kind in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM, type(model)):
        again = kind.from_pretrained(adapter, **eager)
        assert_same_bits(logits(again), want)
        assert bool(packed_parts(again)) == is_frozen
        plain = kind.from_pretrained(adapter, experts_implementation="eager", **eager)
        assert relative_error(logits(plain), want) > 0.02 and not packed_parts(plain)
    quantize_model(source, tmp_path / "export", adapter=adapter)
    assert_same_bits(logits(pretrained(tmp_path / "export")), want)
    for call in (load_model, lambda name: quantize_model(name, tmp_path / "out")):
        with pytest.raises(ValueError, match="holds only an adapter"):
            call(adapter)
    add_lora(pretrained(source), lora).save_pretrained(adapter)
    assert not (adapter / "adapter_recipe.json").exists()


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_merge_into_frozen_experts_is_refused_before_any_change(merge):
    want = logits(model := add_lora(twins("mixtral")[0], config()))
    before = model.get_base_model().model.layers[0].self_attn.o_proj.weight.clone()
    with pytest.raises(ValueError, match="quantize MODEL OUT --adapter DIR"):
        getattr(model, merge)()
    assert_same_bits(
        (logits(model), model.get_base_model().model.layers[0].self_attn.o_proj.weight), (want, before)
    )


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt_oss", {"modules_to_save": ["norm"], "bias": "lora_only"}),
        ("mixtral", {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True}),
        ("granitemoe", {"target_parameters": None, "use_dora": True}),
    ],
)
def test_quantize_merges_as_peft_does_on_the_bf16_model(tmp_path, kind, changes):
    tiny(kind).save_pretrained(tmp_path / "bf16")
    tuned = add_lora(load_model(tmp_path / "bf16"), config(**changes))
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "adapter")
    quantize_model(tmp_path / "bf16", tmp_path / "got", adapter=tmp_path / "adapter", scale_search=False)
    merged = peft.PeftModel.from_pretrained(
        pretrained(tmp_path / "bf16"), tmp_path / "adapter"
    ).merge_and_unload()
    freeze_experts(merged, "nvfp4_a16")
    merged.save_pretrained(tmp_path / "want")
    got, want = stored_tensors(tmp_path / "got"), stored_tensors(tmp_path / "want")
    assert got.keys() == want.keys() and relative_error(logits(merged), logits(tiny(kind))) > 0.3
    assert_same_bits([got[name] for name in want], want.values())


def test_quantize_merges_an_adapter_that_has_down_proj_first(tmp_path):
    stored = STORED / "5e82110-models" / "gpt_oss"
    quantize_model(stored / "trained", tmp_path, adapter=stored / "trained-adapter", recipe="mxfp8")
    want = peft.PeftModel.from_pretrained(pretrained(stored / "trained"), stored / "trained-adapter")
    ids = torch.arange(32)[None]
    got, want, bare = (
        model(ids).logits for model in (pretrained(tmp_path), want, pretrained(stored / "trained"))
    )
    assert relative_error(got, want) < 0.3 * relative_error(bare, want)


def test_quantize_refuses_an_adapter_that_it_cannot_merge(tmp_path):
    tiny("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path / "bf16")
    for layers, changes, message in (
        (2, {}, "adapter must fit the model"),
        (1, {"modules_to_save": ["embed_tokens"]}, "If it has more tokens"),
        (1, {"target_modules": ["lm_head"]}, r"adapter changes lm_head\.weight, which is tied"),
        (
            1,
            {"target_parameters": None, "init_lora_weights": "pissa"},
            "leaves the model's weights as they were",
        ),
    ):
        model = tiny("mixtral", num_hidden_layers=layers)
        model.resize_token_embeddings(128 if "modules_to_save" in changes else None, mean_resizing=False)
        add_lora(model, config(**changes)).save_pretrained(tmp_path / "adapter")
        with pytest.raises(ValueError, match=message):
            quantize_model(tmp_path / "bf16", tmp_path / "out", adapter=tmp_path / "adapter")
    assert not (tmp_path / "out").exists()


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
