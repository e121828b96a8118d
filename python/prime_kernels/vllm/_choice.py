"""Chooses each layer's quantization method, and checks that the recipe which the user named will run."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from .. import ModelRecipe, Recipe
from ..formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4
from ._host import AfterLoading, selecting_no_kernel
from ._layer import check_engine, cuts_squares
from ._method import PrimeMoEMethod, our_method
from ._stored import stored_form

_ADVICE = {
    NVFP4: "NVFP4: use prime_nvfp4_a16, prime_nvfp4_a8 or prime_nvfp4",
    MXFP4: "MXFP4: use prime_mxfp4_a16, prime_mxfp4_a8, or a method for NVFP4",
    MXFP8: "MXFP8: use prime_mxfp8",
    FP8_BLOCK: "FP8: use prime_fp8_block, or convert it with `python -m prime_kernels quantize`",
}


def method_for(
    layer: Any,
    prefix: str,
    recipes: ModelRecipe,
    config: Any = None,
    method_without_us: Callable[[Any, str], Any] | None = None,
) -> Any:
    """Returns the quantization method for any layer of the model, as `get_quant_method` must.

    Routed experts get a `PrimeMoEMethod`, unless a checkpoint of mixed precision stores them in a way that we
    cannot run. Every other layer gets vLLM's own method. For a quantized checkpoint, `config` is the
    quantization config that vLLM picks without the plugin, and `method_without_us` is that config's
    `get_quant_method`. Both are None for a BF16 checkpoint.
    """
    # `engine` can be None: attention layers ask for their method again after each reload, when vLLM has no
    # current config.
    engine = get_current_vllm_config_or_none()
    if engine is not None and not _our_methods(engine):
        check_engine(f"prime_{recipes.default.name}", engine)
        # The model can be checked only when all layers have their methods, and any layer may be the last to
        # ask. So, until a layer has become ours, each one gets a child module that runs the check after
        # loading.
        layer.prime_check = AfterLoading(partial(_check_model, engine, recipes)).module()
    if not isinstance(layer, RoutedExperts):
        if method_without_us is not None:
            return method_without_us(layer, prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    if engine.lora_config is not None:
        from . import _lora

        _lora.enable()
    recipe = recipes.of_layer(prefix)
    if method_without_us is None:
        return PrimeMoEMethod(layer, prefix, recipe, stored_form(layer, None))
    with selecting_no_kernel():
        method = method_without_us(layer, prefix)
    # A layer is named if `prime_options` lists it under `layers`. It then runs its recipe whatever format the
    # checkpoint stores.
    form, is_named = stored_form(layer, method), recipe is not recipes.default
    if form is None:
        message = (
            f"{prefix} is stored for {type(method).__name__}, and not in BF16, NVFP4, MXFP4, MXFP8, or FP8 "
            "with a scale for each tensor, channel or 128 x 128"
        )
        if is_named or not _is_mixed(config):
            raise ValueError(f"prime_{recipe.name} cannot serve this checkpoint, since {message}")
        warnings.warn(f"{message}. So vLLM's own method runs it.", stacklevel=1)
        return method_without_us(layer, prefix)
    converts_exactly = form.format is MXFP4 and recipe.weight_format == NVFP4.name
    if is_named or recipe.weight_format == form.format.name or converts_exactly:
        return PrimeMoEMethod(layer, prefix, recipe, form)
    if form.format is FP8_BLOCK and _is_mixed(config) and (reason := cuts_squares(layer)):
        warnings.warn(f"{prefix} {reason}. So vLLM's own method runs it.", stacklevel=1)
        return method_without_us(layer, prefix)
    if form.convention is None or (form.format not in (NVFP4, MXFP4) and _is_mixed(config)):
        # The checkpoint keeps this layer in BF16, or in 8 bits among layers of mixed precision. The trainer
        # runs such a layer in its stored format, so the sampler must too.
        return PrimeMoEMethod(layer, prefix, Recipe(form.format.name), form)
    raise ValueError(f"prime_{recipe.name} cannot serve a checkpoint in {_ADVICE[form.format]}")


def _is_mixed(config: Any) -> bool:
    """Returns whether the checkpoint has a format for each layer, in either library's convention."""
    return config.get_name() == "modelopt_mixed" or getattr(config, "quant_format", "") == "mixed-precision"


def _our_methods(engine: Any) -> list[PrimeMoEMethod]:
    """Returns our methods among the layers that the engine has built so far."""
    return [*filter(None, map(our_method, engine.compilation_config.static_forward_context.values()))]


def _check_model(engine: Any, recipes: ModelRecipe) -> None:
    """Raises if no layer runs the recipe asked for, or if `layers` names a layer that has no experts."""
    methods, model, elsewhere = _our_methods(engine), engine.model_config, []
    if model.is_moe and engine.parallel_config.pipeline_parallel_size > 1:
        # This process cannot see the layers of other pipeline stages, so it assumes that they have experts.
        here = range(*model.get_layers_start_end_indices(engine.parallel_config))
        elsewhere = [
            str(number) for number in range(model.get_total_num_hidden_layers()) if number not in here
        ]
    if not elsewhere and not any(method.recipe == recipes.of_layer(method.prefix) for method in methods):
        raise ValueError(
            f"prime_{recipes.default.name} would run no layer of this model: it needs routed experts that "
            "vLLM builds as a fused MoE layer, and that a quantized checkpoint stores in 4 bits, MXFP8 or FP8"
        )
    recipes.check_layers([method.prefix for method in methods] + elsewhere)
