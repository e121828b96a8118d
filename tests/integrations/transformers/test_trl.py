"""Tests TRL's trainers by following docs/finetuning.md, from a checkpoint to the logits of the export.

As in a user's script, the trainers take the GPU if there is one.
"""

import re

import pytest
import torch
from support import ROOT, assert_same_bits, relative_error

transformers, peft, trl, datasets = map(pytest.importorskip, ("transformers", "peft", "trl", "datasets"))

from models import edit_config, frozen, packed_parts, pretrained, tiny  # noqa: E402
from models import logits as logits_in_place  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from prime_kernels.transformers import PrimeConfig, load_model, quantize_model  # noqa: E402

each_trainer = pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
each_way = pytest.mark.parametrize("by_name", [False, True], ids=["object", "name"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EAGER = {"attn_implementation": "eager"}
WORDS = [f"w{number}" for number in range(96)]
TEXTS = [" ".join(WORDS[start : start + 8]) for start in range(3, 43, 5)]


def logits(model):
    return logits_in_place(model.to(DEVICE))


def save(model, folder):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[2]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=WORDS[0], eos_token=WORDS[1]
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def trainer_for(method, model, folder, loading=None, steps=2, rate=0.01, **arguments):
    settings = {
        "max_steps": steps,
        "learning_rate": rate,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
    }
    settings |= {"use_cpu": DEVICE == "cpu", "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    columns = {
        "SFT": {"text": TEXTS},
        "DPO": {"prompt": TEXTS, "chosen": [" w50 w51"] * 8, "rejected": [" w60 w61"] * 8},
        "GRPO": {"prompt": TEXTS},
    }
    if method == "GRPO":
        settings |= {"num_generations": 4, "max_completion_length": 4, "beta": 0.1}
        arguments["reward_funcs"] = reward
    config = getattr(trl, f"{method}Config")(str(folder), model_init_kwargs=loading, **settings)
    data = datasets.Dataset.from_dict(columns[method])
    return getattr(trl, f"{method}Trainer")(model, args=config, train_dataset=data, **arguments)


def trained(trainer):
    trainer.train()
    trainer.save_model()
    return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()


def lora():
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.LoraConfig(r=8, target_modules=["q_proj"], target_parameters=targets, task_type="CAUSAL_LM")


def test_the_code_in_the_docs(tmp_path, monkeypatch):
    """Training gets more and larger steps than in the docs, so that it outweighs the export's rounding."""
    (sample,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "finetuning.md").read_text(), re.DOTALL)
    source, names = save(tiny("granitemoe", num_experts_per_tok=4), tmp_path / "bf16"), {}
    monkeypatch.chdir(tmp_path)
    sample = re.sub(r'"ibm-granite/.*"', repr(str(source)), sample)
    exec(sample.replace("learning_rate=1e-3", "learning_rate=0.05, num_train_epochs=6"), names)
    got, want = logits(names["model"]), logits(names["trainer"].model.eval())
    assert packed_parts(names["model"]) and packed_parts(names["trainer"].model)
    assert relative_error(got, want) < 0.2 < 0.35 < relative_error(logits(load_model(source)), want)


@each_trainer
@each_way
def test_training_under_a_recipe_exports_the_values_of_the_training(tmp_path, method, by_name):
    source = save(tiny("qwen3_moe"), tmp_path / "bf16")
    loading = {"experts_implementation": "prime_nvfp4_a16", "prime_options": {"four_over_six": True}} | EAGER
    model = (
        str(source)
        if by_name
        else pretrained(
            source, experts_implementation="prime_nvfp4_a16", prime_options={"four_over_six": True}
        )
    )
    model = trained(trainer_for(method, model, tmp_path / "trained", loading if by_name else None))
    quantize_model(tmp_path / "trained", tmp_path / "export")
    want, before = logits(model), pretrained(source)
    assert_same_bits([logits(pretrained(tmp_path / name)) for name in ("trained", "export")], [want] * 2)
    key = "model.layers.0.mlp.experts.down_proj"
    assert relative_error(model.get_parameter(key), before.get_parameter(key)) > 0.02


@each_trainer
@each_way
def test_lora_on_frozen_experts_merges_into_the_export(tmp_path, method, by_name):
    source = save(tiny("qwen3_moe", num_experts_per_tok=4), tmp_path / "bf16")
    loading = {"quantization_config": PrimeConfig("nvfp4_a16")} | EAGER if by_name else None
    model = str(source) if by_name else load_model(source, **EAGER)
    model = trained(trainer_for(method, model, tmp_path / "adapter", loading, 4, 0.05, peft_config=lora()))
    want, bare = logits(model), logits(frozen(num_experts_per_tok=4))
    assert_same_bits(packed_parts(model), packed_parts(frozen()))
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=model.dtype, **EAGER)
    assert_same_bits(logits(again), want)
    quantize_model(source, tmp_path / "export", adapter=tmp_path / "adapter")
    # Training quantized the base weights, and the export quantizes the merged weights. The two round
    # differently, which moves the logits by about a tenth.
    assert (
        relative_error(logits(pretrained(tmp_path / "export")), want)
        < 0.2
        < 0.35
        < relative_error(bare, want)
    )


def test_the_export_has_the_chat_template_and_the_end_of_text_of_the_training(tmp_path):
    source, template = save(tiny("qwen3_moe"), tmp_path / "bf16"), "{{ messages[0].content }} w7"
    (source / "chat_template.jinja").write_text("w8")
    (source / "special_tokens_map.json").write_text('{"eos_token": "w1"}')
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template, tokenizer.eos_token = template, "w60"
    arguments = {"peft_config": lora(), "processing_class": tokenizer}
    model = trained(trainer_for("SFT", load_model(source), tmp_path / "adapter", **arguments))
    quantize_model(source, tmp_path / "export", adapter=tmp_path / "adapter")
    got = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert (got.chat_template, got.eos_token) == (template, "w60")
    assert 60 in pretrained(tmp_path / "export").generation_config.eos_token_id
    assert 60 in model.generation_config.eos_token_id


def test_a_merge_keeps_nine_tenths_of_what_a_small_adapter_gained(tmp_path):
    def loss(model):
        ids = torch.tensor([[WORDS.index(word) for word in text.split()] for text in TEXTS], device=DEVICE)
        return model.to(DEVICE)(ids, labels=ids).loss.item()

    source = save(tiny("granitemoe"), tmp_path / "bf16")
    config = peft.LoraConfig(r=8, target_modules=[], target_parameters=lora().target_parameters)
    before = loss(model := load_model(source))
    tuned = loss(
        trained(trainer_for("SFT", model, tmp_path / "adapter", None, 50, 0.005, peft_config=config))
    )
    quantize_model(source, tmp_path / "export", adapter=tmp_path / "adapter")
    assert before - loss(pretrained(tmp_path / "export")) > 0.9 * (before - tuned) > 1


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@each_way
def test_the_reference_model_of_an_export_is_the_policy(tmp_path, method, by_name):
    source = save(frozen("granitemoe", "nvfp4"), tmp_path / "export")
    model = str(source) if by_name else load_model(source, **EAGER)
    trainer = trainer_for(
        method, model, tmp_path / "trained", {"dtype": "bfloat16"} | EAGER if by_name else None
    )
    want = logits(trained(trainer))
    reference = trainer.accelerator.unwrap_model(trainer.ref_model, keep_fp32_wrapper=False)
    assert_same_bits(logits(reference), logits(frozen("granitemoe", "nvfp4")))
    assert abs(trainer.state.log_history[0]["kl" if method == "GRPO" else "rewards/margins"]) < 1e-6
    assert_same_bits(logits(pretrained(tmp_path / "trained")), want)
    assert relative_error(want, logits(reference)) > 0.05


@each_trainer
def test_an_empty_prime_config_keeps_gpt_oss_frozen_in_mxfp4(tmp_path, method):
    """Without a `quantization_config`, TRL asks transformers to dequantize such a checkpoint."""
    source = save(published := frozen("gpt_oss", "mxfp4_a16"), tmp_path / "published")
    edit_config(source, prime_options=None)
    loading = {"quantization_config": PrimeConfig(), "dtype": "bfloat16"} | EAGER
    adapter = {"peft_config": lora()} if method == "SFT" else {}
    trainer = trainer_for(method, str(source), tmp_path / "out", loading, 1, **adapter)
    for model in (trained(trainer), *([] if adapter else [trainer.ref_model])):
        assert model.config._experts_implementation == "prime_mxfp4_a16"
        assert_same_bits(packed_parts(model), packed_parts(published))
    assert (tmp_path / "out" / "adapter_recipe.json").exists() == bool(adapter)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_what_trl_sends_to_vllm_is_the_merged_model(kind):
    from contextlib import nullcontext
    from types import SimpleNamespace

    from trl.generation.vllm_generation import VLLMGeneration

    config = lora()
    config.init_lora_weights = False
    model = peft.get_peft_model(frozen(kind, device=DEVICE, num_experts_per_tok=4), config)
    want, sender = logits(model), object.__new__(VLLMGeneration)
    sender.model = model
    sender._dist = SimpleNamespace(is_fsdp=False, gather_params=lambda _: nullcontext())
    sent = {name: weight.clone() for name, weight in sender._iter_named_params()}
    assert {type(weight) for weight in sent.values()} == {torch.Tensor}
    (receiver := tiny(kind, implementation="prime_bf16", num_experts_per_tok=4)).load_state_dict(sent)
    assert (
        relative_error(logits(receiver), want)
        < 0.03
        < 0.15
        < relative_error(logits(frozen(kind, num_experts_per_tok=4)), want)
    )
    assert_same_bits(logits(model), want)


def test_pipeline_generates_from_an_export(tmp_path):
    source = save(model := frozen("granitemoe", device=DEVICE), tmp_path)
    generator = transformers.pipeline("text-generation", str(source), device=DEVICE, model_kwargs=dict(EAGER))
    (got,) = generator(TEXTS[0], max_new_tokens=6, do_sample=False, return_tensors=True)
    prompt = torch.tensor([got["generated_token_ids"][:-6]], device=DEVICE)
    want = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert got["generated_token_ids"] == want[0].tolist()
