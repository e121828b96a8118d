"""vLLM's model code on the CPU, from its wheel for GPUs. Its MoE blocks run, and its attention does not."""

import gc
import os
import zlib
from importlib.metadata import version
from importlib.util import find_spec

os.environ.update(
    VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)

from unittest.mock import Mock, patch

# 0.26 takes the CPU only if its version says so.
with patch("importlib.metadata.version", lambda name: version(name) + "+cpu" * (name == "vllm")):
    from vllm.platforms import current_platform  # noqa: F401

import torch
from collectives import gather_through_gloo
from safetensors.torch import load_file
from support import assert_same_bits
from torch.nn.functional import linear
from vllm import EngineArgs, _custom_ops, triton_utils
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry

HAS_DEEPSEEK_V4 = find_spec("vllm.models.deepseek_v4.cpu") is not None


def block_fp8_linear(layer, x, bias=None):
    scales = layer.weight_scale_inv.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return linear(x, (layer.weight.float() * scales).to(x.dtype), bias)


def topk_softmax(weights, ids, _, logits, renormalize=False, *others, **options):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def route_deepseek_v4(_, logits, bias, count, *options):
    weights, ids = logits.softmax(-1).topk(count)
    return weights, ids.int()


def route_by_hash(logits, ids, *options):
    return logits.softmax(-1).gather(1, ids.long()), ids


# That wheel has no dense GEMM for the CPU, nor these other ops.
for module in (utils, vocab_parallel_embedding):
    module.dispatch_cpu_unquantized_gemm = lambda layer, *_, **__: setattr(layer, "cpu_linear", linear)
fp8.init_fp8_linear_kernel = lambda *_, **__: Mock(apply_weights=block_fp8_linear)
_custom_ops.topk_softmax = topk_softmax
torch.ops._C.convert_weight_packed, torch.ops._C.biased_topk_cpu = torch.clone, route_deepseek_v4
torch.ops._C.hash_topk_cpu, torch.ops._C.silu_and_mul = route_by_hash, None
gather_through_gloo()
# A new process for each architecture would take 20 s.
registry._run_in_subprocess = lambda function: function()
# vLLM collects garbage twice for each model, which takes a second unless what is imported is left out.
gc.freeze()


def engine_config(folder, quantization, **arguments):
    engine = EngineArgs(
        model=str(folder),
        quantization=quantization,
        skip_tokenizer_init=True,
        max_model_len=64,
        enforce_eager=True,
        **arguments,
    )
    # From 0.36 it asks for Triton, which only its model runner would use.
    with patch.object(triton_utils, "HAS_TRITON", True):
        return engine.create_engine_config()


def join(config, folder, rank=0):
    """Makes the process groups. A process keeps those of its first engine."""
    ranks = config.parallel_config
    if not model_parallel_is_initialized():
        size, store = ranks.tensor_parallel_size * ranks.pipeline_parallel_size, f"file://{folder}/store"
        ranks.rank, everyone = rank, size * ranks.data_parallel_size
        torch.distributed.init_process_group(
            "gloo", store, world_size=everyone, rank=ranks.data_parallel_rank * size + rank
        )
        init_distributed_environment(size, rank, store, rank, "gloo")
        # vLLM makes the group for expert parallelism only for an MoE model, and a later engine may need it.
        with patch.object(type(config.model_config), "is_moe", True):
            initialize_model_parallel(ranks.tensor_parallel_size, ranks.pipeline_parallel_size)


def weights_in(folder, keep=lambda name: True):
    """In the order of their names, as vLLM and Prime-RL send them."""
    return sorted(item for item in load_file(folder / "model.safetensors").items() if keep(item[0]))


class Sampler:
    def __init__(self, folder, quantization, rank=0, store=None, data_rank=None, **arguments):
        """Ranks meet in the folder `store`. A `data_rank` makes this one of two data-parallel engines."""
        engines = 1 if data_rank is None else 2
        self.config = engine_config(folder, quantization, data_parallel_size=engines, **arguments)
        # As vLLM does in each engine's process.
        ranks = self.config.parallel_config
        ranks.data_parallel_rank = ranks.data_parallel_index = data_rank or 0
        with set_current_vllm_config(self.config):
            join(self.config, store or folder, rank)
            try:
                self.model = get_model(vllm_config=self.config)
            finally:
                # After an error, 0.26 leaves it at BF16.
                torch.set_default_dtype(torch.float32)
        self.blocks = [module for module in self.model.modules() if hasattr(module, "experts")]
        if self.config.lora_config:
            # As vLLM's model runner does.
            self.adapters = LRUCacheWorkerLoRAManager(self.config, torch.device("cpu"), {})
            with set_current_vllm_config(self.config):
                self.adapters.create_lora_manager(self.model, self.config)
        self.layers = [block.experts.routed_experts for block in self.blocks]
        self.block, self.experts = (next(iter(found), None) for found in (self.blocks, self.layers))

    @torch.no_grad()
    def __call__(self, x, *inputs, layer=0, **context):
        """A MoE block's output, and the ids and weights that its router chose."""
        method, routing = self.layers[layer].quant_method, []

        def spy(**arguments):
            routing.extend([arguments["topk_ids"], arguments["topk_weights"]])
            return type(method).apply(method, **arguments)

        with patch.object(method, "apply", spy), set_forward_context(None, self.config, **context):
            return self.blocks[layer](x.clone(), *inputs), *routing

    def reload(self, folder, keep=lambda name: True):
        """As Prime-RL updates the weights."""
        self.layerwise(weights_in(folder, keep))

    def layerwise(self, weights):
        """As in vLLM's worker, the engine's config is not current during an update."""
        initialize_layerwise_reload(self.model)
        self.model.load_weights(weights)
        finalize_layerwise_reload(self.model, self.config.model_config)

    @torch.no_grad()
    def in_buckets(self, weights, size=5, finish=True):
        """As verl and SkyRL update the weights. A bucket's memory is used again once it has been loaded."""
        for start in range(0, len(weights), size):
            bucket = [(name, weight.clone()) for name, weight in weights[start : start + size]]
            self.model.load_weights(bucket)
            for _, weight in bucket:
                weight.untyped_storage().fill_(0xFF)
        if finish:
            process_weights_after_loading(self.model, self.config.model_config, torch.device("cpu"))

    def use_adapters(self, folders, **options):
        """Gives each token of the next batch the adapter in a folder, or none."""
        ids = tuple(zlib.crc32(bytes(folder)) // 2 if folder else 0 for folder in folders)
        named = {id: str(folder) for id, folder in zip(ids, folders, strict=True) if folder}
        requests = {LoRARequest(path, id, path, **options) for id, path in named.items()}
        self.adapters.set_active_adapters(requests, LoRAMapping(ids, ids[:1]))

    def addresses(self):
        return {name: part.data_ptr() for name, part in self.experts.named_parameters()}


def tokens(count=33, width=64, seed=1):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed)).bfloat16()


def assert_has_the_trainers_bits(sampler, trainer):
    """In each layer, on the routing that vLLM chose. Its block adds any shared expert."""
    x = tokens(width=trainer.config.hidden_size)
    trained = [module.experts for module in trainer.modules() if hasattr(module, "experts")]
    for layer, (block, experts) in enumerate(zip(sampler.blocks, trained, strict=True)):
        got, ids, weights = sampler(x, layer=layer)
        want = experts(x, ids, weights)
        assert want.any()
        if shared := getattr(block, "shared_experts", None):
            want = want + shared(x)
        assert_same_bits(got, want)
