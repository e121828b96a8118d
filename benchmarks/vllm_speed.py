"""Measures tokens a second in vLLM's engine, on a model with Qwen3-30B-A3B's shapes and random weights.

    python vllm_speed.py bf16 fp8 marlin humming prime_nvfp4_a16 prime_nvfp4_a8 prime_mxfp4_a8 [--layers 24]
    python vllm_speed.py prime_nvfp4_a16 prime_nvfp4_a16+1 prime_nvfp4_a16+4 --layers 24

Each name selects the experts of one engine, and the rest of the model stays in BF16. "bf16" and "fp8" are
vLLM's own BF16 and block FP8, and "marlin" and "humming" are its kernels for NVFP4 weights. Any other name is
one of our quantization methods. The suffix "+N" adds N LoRA adapters of rank 16 on both projections of the
experts, and assigns them to the sequences in rotation.

Each engine runs in its own process, and prints one JSON object. The engines start together, which takes two
minutes, and are then timed one at a time, so all of them must fit on the card at once. With 48 layers, BF16
takes 62 GB and each 4-bit engine 20 GB: if they do not fit, use fewer layers or fewer names. With few layers,
the host limits the speed of a single sequence.

To leave the prefill out, decoding is timed as the difference between generating 80 tokens and 16.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import zlib
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "4",
}
BATCHES, RANK = (1, 16, 128), 16
MODEL: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# SHAPES holds [N, K] of an expert's gate-up projection and of its down projection.
_HIDDEN, _INNER = MODEL["hidden_size"], MODEL["moe_intermediate_size"]
SHAPES = (2 * _INNER, _HIDDEN), (_HIDDEN, _INNER)
NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
        }
    },
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def use_lifelike_weights() -> None:
    """Replaces vLLM's dummy weights with random ones.

    The dummy weights route tokens unevenly, and differently in each format. The engines would then read
    different numbers of experts, and their times could not be compared.
    """
    import torch
    from vllm.model_executor.model_loader import dummy_loader

    @torch.no_grad()
    def fill(name: str, weight: torch.Tensor) -> None:
        torch.manual_seed(zlib.crc32(name.encode()))
        if weight.dtype == torch.uint8:
            weight.random_(256)
        elif weight.dtype == torch.float8_e4m3fn:
            # NVFP4's block scales can be constant, but constant FP8 codes would send all tokens to a few
            # experts.
            weight[...] = 64 if "scale" in name else torch.randn_like(weight, dtype=torch.bfloat16)
        elif name.endswith("scale_inv"):
            weight.fill_(0.02)
        elif "global_scale" in name or "norm" in name:
            weight.fill_(1 if "norm" in name else 9300)
        elif weight.dim() > 1:
            weight.normal_(std=1 if "embed" in name else 0.02)

    def load(loader: Any, model: Any, config: object) -> None:
        for name, weight in model.named_parameters():
            if name.endswith(("w13_weight", "w2_weight")) and weight.numel() == 0:
                # In our layers these parameters are empty placeholders, which quantize what they receive.
                fill(name, values := weight.new_empty(MODEL["num_experts"], *SHAPES["w2" in name]))
                weight.copy_(values)
            elif ".served." not in name:
                fill(name, weight)

    dummy_loader.DummyModelLoader.load_weights = load


def save_adapter(folder: str, layers: int) -> None:
    """Saves a random adapter in PEFT's layout for `target_parameters`, too weak to change the routing."""
    import torch
    from safetensors.torch import save_file

    tensors, ranks = {}, MODEL["num_experts"] * RANK
    for stem, (n, k) in zip(("experts.base_layer", "experts"), SHAPES, strict=True):
        for side, shape in (("A", (ranks, k)), ("B", (n, ranks))):
            values = (torch.randn(shape) / 200).bfloat16()
            for layer in range(layers):
                tensors[f"base_model.model.model.layers.{layer}.mlp.{stem}.lora_{side}.weight"] = (
                    values.clone()
                )
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": []}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))


def time_reload(engine: Any, layers: int) -> dict[str, float]:
    """Returns the seconds to reload the experts from BF16 tensors on the GPU, and those spent quantizing."""
    import torch

    from prime_kernels.vllm._loading import Loader

    def timed(loader: Any) -> None:
        torch.cuda.synchronize()
        start = time.perf_counter()
        convert(loader)
        torch.cuda.synchronize()
        ours.append(time.perf_counter() - start)

    ours: list[float] = []
    convert = Loader._convert
    up = torch.randn(MODEL["moe_intermediate_size"], MODEL["hidden_size"]).bfloat16().cuda()
    weights = {"gate": up, "up": up, "down": up.T.contiguous()}
    names = product(range(layers), range(MODEL["num_experts"]), weights)
    named = ((f"model.layers.{i}.mlp.experts.{j}.{part}_proj.weight", weights[part]) for i, j, part in names)
    with mock.patch.object(Loader, "_convert", timed):
        start = time.perf_counter()
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": named})
        torch.cuda.synchronize()
    return {"reload_s": round(time.perf_counter() - start, 2), "quantizing_s": round(sum(ours), 3)}


def start_engine(name: str, layers: int, batches: tuple[int, ...], **options: Any) -> Any:
    from vllm import LLM

    use_lifelike_weights()
    config: dict[str, Any] = MODEL | {"num_hidden_layers": layers}
    if name in ("marlin", "humming"):
        config["quantization_config"], options["moe_backend"] = NVFP4, name
    elif name == "fp8":
        dense = ["mlp.gate", *(f"self_attn.{letter}_proj" for letter in "qkvo")]
        ignored = [f"model.layers.{layer}.{end}" for layer in range(layers) for end in dense]
        config["quantization_config"] = FP8 | {"ignored_layers": ignored}
    elif name != "bf16":
        options["quantization"] = name
    folder = tempfile.mkdtemp()
    Path(folder, "config.json").write_text(json.dumps(config))
    return LLM(
        folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=2304, max_num_seqs=max(batches),
        max_num_batched_tokens=8192, kv_cache_memory_bytes=max(layers * 54, 512) << 20,
        gpu_memory_utilization=0.03, enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": list(batches)}, **options,
    )  # fmt: skip


def generate(engine: Any, batch: int, prompt: int, new: int, **options: Any) -> float:
    """Returns the seconds to generate `new` tokens for each of `batch` random prompts of `prompt` tokens."""
    import torch
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(76000, (batch, prompt)).tolist()]
    sampling, start = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False), time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False, **options)
    return time.perf_counter() - start


def side_by_side(function: Any, names: list[str], *arguments: Any) -> None:
    """Runs `function(name, *arguments, barrier, lock)` in one process for each name.

    Each process waits at the barrier once its engine has started, and holds the lock while it is timed.
    """
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(names)), context.Lock()
    processes = [context.Process(target=function, args=(name, *arguments, *shared)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def measure(label: str, layers: int, all_started: Any, turn: Any) -> None:
    name, _, adapters = label.partition("+")
    try:
        import torch
        from vllm.lora.request import LoRARequest

        options: dict[str, Any] = {}
        requests = [None]
        if adapters:
            save_adapter(path := tempfile.mkdtemp(), layers)
            requests = [
                LoRARequest(str(id), id, path, is_3d_lora_weight=True) for id in range(1, int(adapters) + 1)
            ]
            # vLLM's own layers need to be told that an adapter may be for the fused experts.
            options |= {"enable_lora": True, "max_loras": len(requests), "max_lora_rank": RANK}
            options |= {"lora_target_modules": ["experts"], "enable_mixed_moe_lora_format": name == "marlin"}
        engine = start_engine(name, layers, BATCHES, **options)

        def seconds(batch: int, prompt: int, new: int, repeats: int = 2) -> float:
            turns = [requests[index % len(requests)] for index in range(batch)]
            return min(generate(engine, batch, prompt, new, lora_request=turns) for _ in range(repeats))

        for batch, prompt in [*((batch, 8) for batch in BATCHES), (8, 2048)]:
            seconds(batch, prompt, 4, 1)
    finally:
        all_started.wait()
    with turn:
        rates = {f"decode_{b}": b * 64 / (seconds(b, 8, 80) - seconds(b, 8, 16)) for b in BATCHES}
        rates["prefill"] = 8 * 2048 / seconds(8, 2048, 1, 3)
        row: dict[str, Any] = {"engine": label, "layers": layers, "device": torch.cuda.get_device_name()}
        row |= {key: round(rate) for key, rate in rates.items()}
        try:
            row |= {} if adapters or name in ("fp8", "marlin", "humming") else time_reload(engine, layers)
        finally:
            print(json.dumps(row), flush=True)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--layers", type=int, default=48)
    cli = parser.parse_args()
    side_by_side(measure, cli.names, cli.layers)
