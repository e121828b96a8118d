"""Runs vLLM's engine on a GPU beside transformers, and writes what it finds: `engine.py FOLDER TASK RECIPE`.

An engine keeps its process, so test_vllm_engine.py starts this once for each. It takes minutes to start, so a
step that fails is written down, and the next one still runs.
"""

import json
import os
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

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
from collectives import gather_through_gloo
from model_files import add_adapter, save_in_4_bits
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from prime_kernels.transformers import load_model, quantize_model

CONFIG = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 8,
    "initializer_range": 0.05,
}
SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 32, "norm_topk_prob": True},
    "gpt_oss": {"intermediate_size": 256, "num_local_experts": 32},
}
PROMPT, NEW, BATCH = 8, 248, 64
FOUND = {}


@contextmanager
def step(name):
    try:
        yield
    except Exception:
        FOUND.setdefault("errors", {})[name] = traceback.format_exc()[-2500:]
        traceback.print_exc()
    print(f"After {name}: {FOUND}", flush=True)


def save_model(folder, experts_seed, kind="qwen3_moe"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIG | SIZES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(experts_seed)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data.normal_(std=0.08)
    model.save_pretrained(folder)
    return model.cuda().eval()


def start(folder, recipe, **arguments):
    """Under the recipe "stock", vLLM runs the checkpoint with none of our code."""
    engine = LLM(
        str(folder), quantization=None if recipe == "stock" else f"prime_{recipe}", skip_tokenizer_init=True,
        max_model_len=512, max_num_seqs=BATCH, max_num_batched_tokens=2048, kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.01, enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [1, 4, BATCH]}, **arguments,
    )  # fmt: skip
    FOUND["device"] = torch.cuda.get_device_name()
    FOUND["graphs"] = engine.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
    return engine


def prompts(count=BATCH, seed=0):
    return torch.randint(1024, (BATCH, PROMPT), generator=torch.Generator().manual_seed(seed))[
        :count
    ].tolist()


def sample(engine, prompts, new=NEW, temperature=1.0, **arguments):
    """The sequences, and the log-probability of each new token."""
    settings = SamplingParams(
        max_tokens=new, temperature=temperature, ignore_eos=True, detokenize=False, logprobs=0
    )
    results = engine.generate(
        [{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False, **arguments
    )
    outputs = [result.outputs[0] for result in results]
    ids = [[*prompt, *output.token_ids] for prompt, output in zip(prompts, outputs, strict=True)]
    logs = [
        [top[id].logprob for id, top in zip(output.token_ids, output.logprobs, strict=True)]
        for output in outputs
    ]
    return torch.tensor(ids).cuda(), torch.tensor(logs).cuda()


def greedy(engine, count=1, **arguments):
    """The first sequence's log-probabilities. One sequence alone has the same bits on every run."""
    return sample(engine, prompts(count), 32, 0, **arguments)[1][0]


@torch.no_grad()
def mismatch(trainer, ids, logs):
    """An estimate of the KL divergence from the sampler to the trainer, in nats."""
    scores = trainer(ids[:, :-1]).logits[:, PROMPT - 1 :].float().log_softmax(-1)
    gap = scores.gather(2, ids[:, PROMPT:, None])[..., 0] - logs
    return (gap.expm1() - gap).mean().item()


@torch.no_grad()
def has_the_trainers_bits(engine, *trainers):
    """In the last layer. The tokens take turns among the trainers."""
    x, (weights, ids) = (
        torch.randn(300, 512).bfloat16().cuda(),
        torch.randn(300, 32).softmax(-1).cuda().topk(8),
    )
    wants = torch.stack([trainer.model.layers[-1].mlp.experts(x, ids, weights) for trainer in trainers])
    want = wants[torch.arange(300) % len(trainers), torch.arange(300)]
    (layer,) = engine.apply_model(lambda model: model.model.layers[-1].mlp.experts.routed_experts)
    got = [
        layer.quant_method.apply(layer, x[:count], weights[:count], ids[:count].int())
        for count in (1, 17, 300)
    ]
    return bool(want.any()) and all(torch.equal(rows, want[: len(rows)]) for rows in got)


def addresses(engine):
    return engine.apply_model(
        lambda model: {name: part.data_ptr() for name, part in model.named_parameters()}
    )


def weights_in(folder, keep=lambda name: True):
    tensors = load_file(folder / "model.safetensors")
    return [(name, tensors[name].cuda()) for name in sorted(tensors) if keep(name)]


def from_disk(engine, folder):
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


@torch.no_grad()
def in_buckets(engine, folder, is_layerwise=False, keep=lambda name: True):
    """As verl and SkyRL send them. vLLM's transfer engines send the same inside a layerwise reload."""
    (model,), config = engine.apply_model(lambda model: model), engine.llm_engine.model_config
    weights = weights_in(folder, keep)
    if is_layerwise:
        initialize_layerwise_reload(model)
    for first in range(0, len(weights), 37):
        model.load_weights(weights[first : first + 37])
    if is_layerwise:
        finalize_layerwise_reload(model, config)
    else:
        process_weights_after_loading(model, config, weights[0][1].device)


def after_sleep(level, update, engine, folder):
    # vLLM checks that the GPU's free memory grew, which the other engines on it would upset.
    with patch.object(torch.accelerator, "get_memory_info", return_value=(0, 0)):
        engine.sleep(level)
    engine.wake_up(["weights"])
    update(engine, folder)
    engine.wake_up(["kv_cache"])


def after_a_refusal(engine, folder):
    before = greedy(engine)
    try:
        in_buckets(engine, folder, True, lambda name: "experts.5.up_proj" not in name)
    except ValueError as error:
        FOUND["refusal"] = str(error)
    FOUND["old_weights_after_refusal"] = torch.equal(greedy(engine), before)
    from_disk(engine, folder)


WAYS = {
    "from_disk": from_disk,
    "buckets": in_buckets,
    "layerwise_buckets": partial(in_buckets, is_layerwise=True),
    "after_a_refusal": after_a_refusal,
    "sleep_1": partial(after_sleep, 1, from_disk),
    "sleep_2": partial(after_sleep, 2, from_disk),
    "sleep_2_buckets": partial(after_sleep, 2, in_buckets),
}


def stock(folder, recipe):
    trainer = save_model(folder, 1)
    trainer.set_experts_implementation("grouped_mm")
    FOUND["mismatch"] = mismatch(trainer, *sample(start(folder, recipe), prompts()))


def exported(folder, recipe, kind="qwen3_moe", convention="modelopt", is_stock=True):
    """vLLM samples from what `quantize` wrote, with its own kernels if `is_stock`, and otherwise with ours.

    The samples are scored under the recipe, and by transformers' own experts on the export's values and on
    the original ones.
    """
    plain = save_model(folder / "bf16", 1, kind)
    plain.set_experts_implementation("grouped_mm")
    quantize_model(folder / "bf16", folder / "export", recipe=recipe, convention=convention)
    engine = start(folder / "export", "stock" if is_stock else recipe, enforce_eager=True)
    (layer,) = engine.apply_model(lambda model: model.model.layers[0].mlp.experts.routed_experts)
    FOUND["method"], rollouts = type(layer.quant_method).__name__, sample(engine, prompts())
    frozen = load_model(folder / "export").cuda()
    FOUND["mismatch"], FOUND["mismatch_to_bf16"] = (mismatch(model, *rollouts) for model in (frozen, plain))
    plain.load_state_dict({key: weight + 0 for key, weight in frozen.state_dict().items()})
    FOUND["mismatch_to_values"] = mismatch(plain, *rollouts)
    if not is_stock:
        FOUND["bits"] = has_the_trainers_bits(engine, frozen)


def updates(folder, recipe, from_4_bits=False):
    """Goes back and forth between two models, by each way in turn. The two differ in their experts alone."""
    folders = folder / "first", folder / "second"
    trainers = [save_model(path, seed) for seed, path in enumerate(folders, 1)]
    if from_4_bits:
        save_in_4_bits(folders[0], "qwen3_moe", "modelopt", model=trainers[0])
        trainers[0] = load_model(folders[0], recipe).cuda()
    for trainer in trainers:
        trainer.set_experts_implementation(f"prime_{recipe}")
    engine = start(folders[0], recipe, enable_sleep_mode=True)
    before, expected, rollouts = addresses(engine), [greedy(engine)], sample(engine, prompts())
    FOUND["mismatch"], FOUND["bits"] = (
        mismatch(trainers[0], *rollouts),
        has_the_trainers_bits(engine, trainers[0]),
    )
    FOUND["same_in_any_batch"] = all(torch.equal(greedy(engine, count), expected[0]) for count in (3, BATCH))
    if not from_4_bits:
        trainers[0].set_experts_implementation("grouped_mm")
        FOUND["mismatch_to_bf16"] = mismatch(trainers[0], *rollouts)
        trainers[0].set_experts_implementation(f"prime_{recipe}")

    from_disk(engine, folders[1])
    expected.append(greedy(engine))
    rollouts = sample(engine, prompts())
    FOUND["mismatch_to_old_weights"], FOUND["mismatch_after_reload"] = (
        mismatch(model, *rollouts) for model in trainers
    )
    for name, update in WAYS.items():
        with step(name):
            for which in (0, 1):
                update(engine, folders[which])
                FOUND.setdefault("ways", {}).setdefault(name, []).append(
                    torch.equal(greedy(engine), expected[which])
                    and has_the_trainers_bits(engine, trainers[which])
                )
    with step("sleep_1 alone"):
        after_sleep(1, lambda *_: None, engine, None)
        FOUND["same_after_sleep"] = torch.equal(greedy(engine), expected[1])
    FOUND["moved"] = addresses(engine) != before


def lora(folder, recipe):
    """The first adapter is on the experts, the second on attention, and the third on both."""
    save_model(folder, 1)
    attention = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
    trainers, requests = [load_model(folder, recipe).cuda()], [None]
    for id, settings in enumerate(({}, attention | {"parameters": []}, attention), 1):
        tuned = add_adapter(load_model(folder, recipe), folder / str(id), id, r=16, lora_alpha=3, **settings)
        trainers.append(tuned.get_base_model().cuda().eval())
        requests.append(LoRARequest(str(id), id, str(folder / str(id))))
    engine = start(folder, recipe, enable_lora=True, max_loras=3, enable_sleep_mode=True)
    alone = greedy(engine)
    with step("mixed batch"):
        ids, logs = sample(engine, prompts(), lora_request=requests * (BATCH // 4))
        # A row for each adapter in the sampler, and a column for each in the trainer.
        FOUND["mismatch"] = [
            [mismatch(model, ids[row::4], logs[row::4]) for model in trainers] for row in range(4)
        ]
        FOUND["same_without_adapter"] = torch.equal(greedy(engine), alone)
    with step("bits"):
        (adapters,) = engine.collective_rpc(lambda worker: worker.model_runner.lora_manager)
        with torch.inference_mode():
            adapters.set_active_adapters(set(requests[1:]), LoRAMapping((0, 1, 2, 3) * 75, (0,)))
        FOUND["bits"] = has_the_trainers_bits(engine, *trainers)
    with step("replaced"):
        first, third = (greedy(engine, lora_request=requests[id]) for id in (1, 3))
        engine.llm_engine.add_lora(LoRARequest("1", 1, str(folder / "3"), load_inplace=True))
        FOUND["replaced_in_place"] = torch.equal(greedy(engine, lora_request=requests[1]), third)
        again = greedy(engine, lora_request=LoRARequest("4", 4, str(folder / "1")))
        FOUND["replaced_by_id"] = torch.equal(again, first) and not torch.equal(first, third)
        after_sleep(1, lambda *_: None, engine, None)
        FOUND["same_after_sleep"] = torch.equal(greedy(engine, lora_request=requests[3]), third)


def data_parallel(folder, recipe, through_gloo):
    """One of two ranks on one GPU. Rank 1 has fewer sequences, and ends first."""
    rank = int(os.environ["RANK"])
    folders = folder / "first", folder / "second"
    trainers = [save_model(path, seed) for seed, path in enumerate(folders, 1)]
    if through_gloo:
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"
        gather_through_gloo()
    else:
        # NCCL refuses two ranks on one GPU of one host. As two hosts, they talk through sockets.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    engine = start(
        folders[0], recipe, data_parallel_size=2, enable_expert_parallel=True, enforce_eager=through_gloo,
        distributed_executor_backend="external_launcher", disable_nccl_for_dp_synchronization=True,
    )  # fmt: skip
    (layer,) = engine.apply_model(lambda model: model.model.layers[0].mlp.experts.routed_experts)
    FOUND["experts"], FOUND["mismatch"] = layer.local_num_experts, []
    for trainer in trainers:
        trainer.set_experts_implementation(f"prime_{recipe}")
    for update in (partial(in_buckets, engine, folders[1]), lambda: None):
        rollouts = sample(engine, prompts((BATCH, 37)[rank], rank), (32, 24)[rank])
        FOUND["mismatch"].append([mismatch(trainer, *rollouts) for trainer in trainers])
        update()


TASKS = {
    "stock": stock,
    "stock_export": exported,
    "stock_compressed_tensors": partial(exported, convention="compressed-tensors"),
    "stock_gpt_oss": partial(exported, kind="gpt_oss"),
    "export": partial(exported, is_stock=False),
    "gpt_oss": partial(exported, kind="gpt_oss", is_stock=False),
    "updates": updates,
    "updates_from_4_bits": partial(updates, from_4_bits=True),
    "lora": lora,
    "data_parallel_gloo": partial(data_parallel, through_gloo=True),
    "data_parallel_nccl": partial(data_parallel, through_gloo=False),
}

if __name__ == "__main__":
    with step("main"):
        TASKS[sys.argv[2]](Path(sys.argv[1]), sys.argv[3])
    Path(sys.argv[1], "found.json").write_text(json.dumps(FOUND))
    os._exit(0)
