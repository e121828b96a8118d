"""The vLLM plugin, which adds the quantization methods `prime_<recipe>`.

vLLM finds the plugin through the wheel's `vllm.general_plugins` entry point, so users import nothing.
"""

from vllm.model_executor.layers.quantization import register_quantization_config

from ._config import CONFIGS

__all__ = ["register"]


def register() -> None:
    """Adds our quantization methods to vLLM. vLLM calls this function itself, in each of its processes.

    The methods are named `prime_<recipe>` for each of `RECIPES`, such as `prime_nvfp4_a16`. An engine that is
    given one of them as `quantization` runs its routed experts with `moe`, under the recipe of that name.
    The recipe's options, and any `layers` with other recipes, come from the `prime_options` in the
    model's config. Every other layer keeps the method that vLLM would give it without the plugin.

    Registering checks nothing. An engine raises `ValueError` as it starts if its checkpoint or its settings
    cannot be served, or if no layer of the model would run on our kernels. Under a version of vLLM that the
    plugin has not been tested with, the engine warns, and raises `RuntimeError` if vLLM's interface has
    changed.

    Example:
        >>> LLM("Qwen/Qwen3-30B-A3B", quantization="prime_nvfp4_a16")  # doctest: +SKIP
    """
    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
