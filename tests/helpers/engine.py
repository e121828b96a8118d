"""Runs vLLM's engine on a GPU beside transformers, and writes what it finds: `engine.py FOLDER RECIPE`.

An engine keeps its process, so test_vllm_engine.py starts this once for each.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_DEEP_GEMM="0",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)

import torch
import transformers
from vllm import LLM, SamplingParams

import prime_kernels.transformers  # noqa: F401

CONFIG = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "initializer_range": 0.05,
}
PROMPT, NEW = 8, 248


def save_model(folder, experts_seed):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", **CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(experts_seed)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data.normal_(std=0.08)
    model.save_pretrained(folder)
    return model.cuda().eval()


def sample(engine, prompts, new=NEW, temperature=1.0):
    """The sequences, and the log-probability of each new token."""
    settings = SamplingParams(
        max_tokens=new, temperature=temperature, ignore_eos=True, detokenize=False, logprobs=0
    )
    results = engine.generate([{"prompt_token_ids": own} for own in prompts], settings, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    ids = [[*prompt, *own.token_ids] for prompt, own in zip(prompts, outputs, strict=True)]
    logs = [
        [step[id].logprob for id, step in zip(own.token_ids, own.logprobs, strict=True)] for own in outputs
    ]
    return torch.tensor(ids).cuda(), torch.tensor(logs).cuda()


@torch.no_grad()
def mismatch(trainer, implementation, ids, logs):
    """An estimate of the KL divergence from the sampler to the trainer, in nats."""
    trainer.set_experts_implementation(implementation)
    own = trainer(ids[:, :-1]).logits[:, PROMPT - 1 :].float().log_softmax(-1)
    gap = own.gather(2, ids[:, PROMPT:, None])[..., 0] - logs
    return (gap.expm1() - gap).mean().item()


@torch.no_grad()
def has_the_trainers_bits(engine, trainer, implementation):
    trainer.set_experts_implementation(implementation)
    x, experts = torch.randn(300, 512).bfloat16().cuda(), trainer.model.layers[0].mlp.experts
    weights, ids = torch.randn(300, 32).softmax(-1).cuda().topk(8)
    (layer,) = engine.apply_model(lambda model: model.model.layers[0].mlp.experts.routed_experts)
    want = experts(x, ids, weights)
    got = [
        layer.quant_method.apply(layer, x[:count], weights[:count], ids[:count].int())
        for count in (1, 17, 300)
    ]
    return bool(want.any()) and all(torch.equal(own, want[: len(own)]) for own in got)


def addresses(engine):
    return engine.apply_model(lambda model: {name: own.data_ptr() for name, own in model.named_parameters()})


def main(folder, recipe):
    """The recipe "stock" is BF16 on both sides, with none of our code."""
    quantization = None if recipe == "stock" else f"prime_{recipe}"
    implementation, trainer = quantization or "grouped_mm", save_model(folder, 1)
    engine = LLM(
        str(folder), quantization=quantization, skip_tokenizer_init=True, max_model_len=512, max_num_seqs=64,
        max_num_batched_tokens=2048, kv_cache_memory_bytes=1 << 27, gpu_memory_utilization=0.01,
        enable_prefix_caching=False, compilation_config={"cudagraph_capture_sizes": [1, 4, 64]},
    )  # fmt: skip
    prompts, before = torch.randint(1024, (64, PROMPT)).tolist(), addresses(engine)
    greedy, rollouts = sample(engine, prompts[:1], 32, 0)[1], sample(engine, prompts)
    found = {
        "device": torch.cuda.get_device_name(),
        "graphs": engine.llm_engine.vllm_config.compilation_config.cudagraph_mode.name,
        "mismatch": mismatch(trainer, implementation, *rollouts),
        "mismatch_to_bf16": mismatch(trainer, "grouped_mm", *rollouts),
        "same_in_any_batch": all(
            torch.equal(sample(engine, prompts[:count], 32, 0)[1][:1], greedy) for count in (3, 64)
        ),
    }
    if quantization:
        found["bits"] = has_the_trainers_bits(engine, trainer, implementation)
        updated = save_model(folder, 2)
        engine.collective_rpc("reload_weights")
        rollouts = sample(engine, prompts)
        found |= {
            "bits_after_reload": has_the_trainers_bits(engine, updated, implementation),
            "mismatch_after_reload": mismatch(updated, implementation, *rollouts),
            "mismatch_to_old_weights": mismatch(trainer, implementation, *rollouts),
            "moved": addresses(engine) != before,
        }
        save_model(folder, 1)
        engine.collective_rpc("reload_weights")
        found["restored"] = torch.equal(sample(engine, prompts[:1], 32, 0)[1], greedy)
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
    os._exit(0)
