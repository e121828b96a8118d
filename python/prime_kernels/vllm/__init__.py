"""vLLM's plugin, which adds `quantization="prime_<recipe>"`. vLLM finds it by an entry point."""

from vllm.model_executor.layers.quantization import register_quantization_config

from ._config import CONFIGS

__all__ = ["register"]


def register() -> None:
    """Adds our quantization methods to vLLM, which calls this itself in each of its processes.

    Example:
        >>> LLM("Qwen/Qwen3-30B-A3B", quantization="prime_nvfp4_a16")  # doctest: +SKIP
    """
    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
