"""vLLM's model code on the CPU, from its wheel for GPUs. Its MoE blocks run, and its attention does not."""

import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)

from unittest.mock import Mock, patch

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear
from vllm import EngineArgs, triton_utils
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.models import registry


def block_fp8_linear(layer, x, bias=None):
    scales = layer.weight_scale_inv.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return linear(x, (layer.weight.float() * scales).to(x.dtype), bias)


# That wheel has no dense GEMM for the CPU. And a new process for each architecture would take 20 s.
for module in (utils, vocab_parallel_embedding):
    module.dispatch_cpu_unquantized_gemm = lambda layer, *_, **__: setattr(layer, "cpu_linear", linear)
fp8.init_fp8_linear_kernel = lambda *_, **__: Mock(apply_weights=block_fp8_linear)
registry._run_in_subprocess = lambda function: function()


class Sampler:
    def __init__(self, folder, quantization, rank=0, **arguments):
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
            self.config = engine.create_engine_config()
        ranks = self.config.parallel_config.tensor_parallel_size
        with set_current_vllm_config(self.config):
            if not model_parallel_is_initialized():
                init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
                initialize_model_parallel(ranks)
            self.model = get_model(vllm_config=self.config)
        self.block = next(own for own in self.model.modules() if hasattr(own, "experts"))
        self.experts = self.block.experts.routed_experts

    @torch.no_grad()
    def __call__(self, x):
        """The first MoE block's output, and the ids and weights that its router chose."""
        method, routing = self.experts.quant_method, []

        def spy(**arguments):
            routing.extend([arguments["topk_ids"], arguments["topk_weights"]])
            return type(method).apply(method, **arguments)

        method.apply = spy
        with set_forward_context(None, self.config):
            return self.block(x.clone()), *routing

    def reload(self, folder, keep=lambda name: True):
        """As Prime-RL updates the weights."""
        weights = load_file(folder / "model.safetensors")
        with set_current_vllm_config(self.config):
            initialize_layerwise_reload(self.model)
            self.model.load_weights((name, weight) for name, weight in weights.items() if keep(name))
            finalize_layerwise_reload(self.model, self.config.model_config)
