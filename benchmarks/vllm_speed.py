"""Tokens a second in vLLM's engine, for Qwen3-30B-A3B's shape with random weights. One JSON object an engine.

    python vllm_speed.py bf16 marlin humming prime_nvfp4_a16 [--layers 24]

Each name is one process. They start side by side, which takes two minutes, and are then timed one at a time.
With 48 layers, BF16 takes 62 GB and each NVFP4 engine 20 GB: use fewer layers or names to fit the card. With
few layers, one sequence is bound by the host. Decoding is timed as 80 new tokens less 16.
A name is "bf16", vLLM's "marlin" or "humming" on NVFP4 weights, or one of our quantization methods.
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
BATCHES = (1, 16, 128)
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


def use_lifelike_weights() -> None:
    """vLLM's dummy weights route unevenly, and differently for each format, which changes the bytes read."""
    import torch
    from vllm.model_executor.model_loader import dummy_loader

    @torch.no_grad()
    def fill(name: str, weight: torch.Tensor) -> None:
        torch.manual_seed(zlib.crc32(name.encode()))
        if weight.dtype == torch.uint8:
            weight.random_(256)
        elif weight.dtype == torch.float8_e4m3fn:
            weight.fill_(64)
        elif "global_scale" in name or "norm" in name:
            weight.fill_(1 if "norm" in name else 9300)
        elif weight.dim() > 1:
            weight.normal_(std=1 if "embed" in name else 0.02)

    def load(loader: Any, model: Any, config: object) -> None:
        for name, weight in model.named_parameters():
            if not weight.is_meta:
                fill(name, weight)
        for layer in model.modules():
            if (info := dummy_loader.get_layerwise_info(layer)).can_load():
                loader._process_online_quant_layer(layer, info)

    dummy_loader.initialize_single_dummy_weight = lambda t: t.data.normal_(std=0.02) if t.dim() == 3 else None
    dummy_loader.DummyModelLoader.load_weights = load


def time_reload(engine: Any, layers: int) -> dict[str, float]:
    """Seconds to reload the experts from BF16 on the GPU, and our quantizing's share of those."""
    import torch

    from prime_kernels.vllm._method import PrimeMoEMethod

    def timed(method: Any, layer: Any) -> None:
        torch.cuda.synchronize()
        start = time.perf_counter()
        process(method, layer)
        torch.cuda.synchronize()
        ours.append(time.perf_counter() - start)

    ours: list[float] = []
    process = PrimeMoEMethod.process_weights_after_loading
    up = torch.randn(MODEL["moe_intermediate_size"], MODEL["hidden_size"]).bfloat16().cuda()
    weights = {"gate": up, "up": up, "down": up.T.contiguous()}
    names = product(range(layers), range(MODEL["num_experts"]), weights)
    named = ((f"model.layers.{i}.mlp.experts.{j}.{part}_proj.weight", weights[part]) for i, j, part in names)
    with mock.patch.object(PrimeMoEMethod, "process_weights_after_loading", timed):
        start = time.perf_counter()
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": named})
        torch.cuda.synchronize()
    return {"reload_s": round(time.perf_counter() - start, 2), "quantizing_s": round(sum(ours), 3)}


def measure(name: str, layers: int, all_started: Any, turn: Any) -> None:
    try:
        import torch
        from vllm import LLM, SamplingParams

        use_lifelike_weights()
        config: dict[str, Any] = MODEL | {"num_hidden_layers": layers}
        options = {}
        if name in ("marlin", "humming"):
            config["quantization_config"], options["moe_backend"] = NVFP4, name
        elif name != "bf16":
            options["quantization"] = name
        folder = tempfile.mkdtemp()
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=2304, max_num_seqs=128,
            max_num_batched_tokens=8192, kv_cache_memory_bytes=layers * 54 << 20, gpu_memory_utilization=0.1,
            enable_prefix_caching=False, compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            **options,
        )  # fmt: skip

        def seconds(batch: int, prompt: int, new: int, repeats: int = 2) -> float:
            sampling, times = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False), []
            for _ in range(repeats):
                prompts = [
                    {"prompt_token_ids": ids} for ids in torch.randint(76000, (batch, prompt)).tolist()
                ]
                start = time.perf_counter()
                engine.generate(prompts, sampling, use_tqdm=False)
                times.append(time.perf_counter() - start)
            return min(times)

        for batch, prompt in [*((batch, 8) for batch in BATCHES), (8, 2048)]:
            seconds(batch, prompt, 4, 1)
    finally:
        all_started.wait()
    with turn:
        rates = {f"decode_{b}": b * 64 / (seconds(b, 8, 80) - seconds(b, 8, 16)) for b in BATCHES}
        rates["prefill"] = 8 * 2048 / seconds(8, 2048, 1, 3)
        row: dict[str, Any] = {"engine": name, "layers": layers, "device": torch.cuda.get_device_name()}
        row |= {key: round(rate) for key, rate in rates.items()}
        try:
            row |= {} if name in ("marlin", "humming") else time_reload(engine, layers)
        finally:
            print(json.dumps(row), flush=True)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--layers", type=int, default=48)
    cli = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(cli.names)), context.Lock()
    processes = [context.Process(target=measure, args=(name, cli.layers, *shared)) for name in cli.names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
