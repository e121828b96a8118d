"""vLLM's plugin, which adds `quantization="prime_<recipe>"`. vLLM finds it by an entry point."""

from vllm.model_executor.layers.quantization import register_quantization_config

from ._config import CONFIGS

__all__ = ["register"]


def register() -> None:
    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
