"""The public expert layers, `moe` and `grouped_experts`. They check their arguments and call pipeline.py."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import autocast_input, check_dtype, check_like, check_placed, check_rank, check_tensor
from ..activations import Activation, checked_tag, inputs_of
from ..formats.frozen import QuantizedExperts
from ..recipe import Recipe, as_recipe
from .autograd import needs_gradient
from .cache import WeightCache
from .pipeline import Layer
from .rollout import ROUTING_DTYPES, infer_frozen
from .weights import check_projections, checked_projection, with_additions

GateUp = Tensor | QuantizedExperts | tuple[Tensor, Tensor]
Pair = tuple[Tensor, Tensor]


def moe(
    x: Tensor,
    gate_up: GateUp,
    down: Tensor | QuantizedExperts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    recipe: Recipe | str = "bf16",
    activation: Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_quantized: QuantizedExperts | None = None,
    down_quantized: QuantizedExperts | None = None,
    gate_up_lora: Pair | None = None,
    down_lora: Pair | None = None,
    adapter_ids: Tensor | None = None,
    weight_cache: WeightCache | None = None,
    **options: Any,
) -> Tensor:
    """Runs a Mixture-of-Experts layer: sends each token through its experts, and sums the weighted outputs.

    An expert multiplies a token by `gate_up`, applies the activation, and multiplies the result by `down`. In
    the shapes below, `T` is the number of tokens, `E` the number of experts (at most 1024), `K` the model's
    width and `I` the width inside an expert. `K` and `I` are multiples of 32. Under autocast, the tokens,
    weights, biases and LoRA pairs may be FP32 or FP16, and are cast as the inputs of `torch.mm` would be.

    Args:
        x: the tokens, `[T, K]` in BF16.
        gate_up: the gate and up weights, `[E, 2I, K]` in BF16 with the gate's rows first, or `[E, I, K]` for
            an activation that has no gate. It may also be a pair `(gate, up)` of BF16 tensors `[E, I, K]`.
            For a frozen weight, which is not trained, pass a result of `quantize_experts` or a
            `FrozenWeight`.
        down: the down weights, `[E, K, I]` in BF16, or a frozen weight.
        topk_ids: each token's experts, `[T, top_k]` in int32 or int64. An id of -1 or `E` means no expert,
            and a token with no expert at all gets zeros. Any other id out of range raises `ValueError` on the
            CPU. On a GPU, it makes that token's output NaN.
        topk_weights: the routing weights, `[T, top_k]` in FP32, BF16 or FP16.
        recipe, options: a `Recipe` or its name, and keywords that override its options.
        activation: "swiglu", "swiglu_clamped" (as in gpt-oss), "geglu", "geglu_tanh", a `ClampedSwiGLU` or a
            `SoftCappedSwiGLU`, which all have a gate, or "relu2", "gelu" or "gelu_tanh", which have none.
            docs/layer.md has the formulas.
        gate_up_bias, down_bias: the biases in BF16, `[E, 2I]` (`[E, I]` with no gate) and `[E, K]`, or None.
        gate_up_quantized, down_quantized: `quantize_experts(weight, recipe)`, for a weight that is trained.
            The forward then does not quantize that weight, which still gets its gradient. You must renew
            these when the weights change.
        gate_up_lora, down_lora: a LoRA pair `(a, b)` in BF16, or None. For a weight with `N` rows and `C`
            columns, `a` is `[E, r, C]` and `b` is `[E, N, r]`, with any rank `r`. The layer acts as if
            `b @ a` were added to the weight, so put any LoRA scale into `b`.
        adapter_ids: each token's adapter, `[T]` in int32 or int64, to serve `S` LoRA adapters in one batch.
            Each pair is then stacked, as `[E, S, r, C]` and `[E, N, S, r]`. An id of -1 means no adapter, and
            an id out of range has the effect that it has in `topk_ids`. The call must not need a gradient.
        weight_cache: a dict, empty at first, in which this layer's weights stay quantized from call to call.
            A call quantizes a weight again only if it has changed. Use one dict for each layer.

    Returns:
        `[T, K]` in BF16. It is differentiable in `x`, `topk_weights`, the biases, the LoRA pairs and any
        weight that is not frozen. Gradients pass straight through the quantizers.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value, or a frozen weight is
            not in the recipe's format. Apart from the values of ids, everything is checked before any kernel
            is launched.

    Example:
        >>> x, gate_up, down = (torch.randn(s).bfloat16() for s in ((5, 64), (4, 64, 64), (4, 64, 32)))
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> moe(x, gate_up, down, ids, weights, recipe="nvfp4", four_over_six=True).shape
        torch.Size([5, 64])
    """
    recipe, activation, x = as_recipe(recipe, options), checked_tag(activation), autocast_input(x)
    is_plain = gate_up_quantized is None and down_quantized is None and weight_cache is None
    has_lora = gate_up_lora is not None or down_lora is not None or adapter_ids is not None
    if is_plain and not has_lora and not torch.compiler.is_compiling():
        result = infer_frozen(
            recipe, activation, x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias
        )
        if result is not None:
            return result
    check_tensor("x", x, torch.bfloat16, ("T", "K"))
    first = gate_up, gate_up_quantized, gate_up_bias, gate_up_lora
    second = down, down_quantized, down_bias, down_lora
    layer = _checked_layer(x, recipe, activation, first, second, adapter_ids is not None)
    check_dtype("topk_ids", topk_ids, torch.int32, torch.int64)
    check_rank("topk_ids", topk_ids, ("T", "top_k"))
    shape = x.shape[0], topk_ids.shape[1]
    check_placed("topk_ids", topk_ids, shape, x)
    check_dtype("topk_weights", topk_weights, *ROUTING_DTYPES)
    check_placed("topk_weights", topk_weights, shape, x)
    if adapter_ids is not None:
        layer = _with_adapters(layer, adapter_ids, x, topk_weights)
    return _with_cache(layer, weight_cache, gate_up, down).run(x, topk_ids, topk_weights.float())


def grouped_experts(
    rows: Tensor,
    gate_up: GateUp,
    down: Tensor | QuantizedExperts,
    offs: Tensor,
    *,
    recipe: Recipe | str = "bf16",
    activation: Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_quantized: QuantizedExperts | None = None,
    down_quantized: QuantizedExperts | None = None,
    gate_up_lora: Pair | None = None,
    down_lora: Pair | None = None,
    weight_cache: WeightCache | None = None,
    **options: Any,
) -> Tensor:
    """Runs the experts on rows that are already sorted by expert, as expert parallelism delivers them.

    Each row goes through one expert, and there are no routing weights. The arguments that are not listed here
    are those of `moe`.

    Args:
        rows: `[M, K]` in BF16.
        offs: the running total of the experts' rows, `[E]` in int32, on the device of `rows`. Expert `e` has
            the rows from `offs[e - 1]` (or 0) up to, but not including, `offs[e]`. Rows past `offs[-1]` are
            padding, and give zeros.

    Returns:
        `[M, K]` in BF16, which is differentiable as the result of `moe` is. A row has the bits that `moe`
        gives a token with that one expert and a routing weight of 1.

    Raises:
        ValueError, TypeError: as in `moe`. Offsets that fall, are negative or exceed `M` raise only on the
            CPU. On a GPU, they make the whole output NaN.

    Example:
        >>> rows, gate_up, down = (torch.randn(s).bfloat16() for s in ((5, 64), (2, 64, 64), (2, 64, 32)))
        >>> offs = torch.tensor([2, 5], dtype=torch.int32)
        >>> grouped_experts(rows, gate_up, down, offs, recipe="mxfp8").shape
        torch.Size([5, 64])
    """
    recipe, activation, rows = as_recipe(recipe, options), checked_tag(activation), autocast_input(rows)
    check_tensor("rows", rows, torch.bfloat16, ("M", "K"))
    first = gate_up, gate_up_quantized, gate_up_bias, gate_up_lora
    second = down, down_quantized, down_bias, down_lora
    layer = _checked_layer(rows, recipe, activation, first, second)
    check_like("offs", offs, torch.int32, layer.down.shape[:1], rows)
    return _with_cache(layer, weight_cache, gate_up, down).run(rows, offs, None)


def _checked_layer(
    x: Tensor,
    recipe: Recipe,
    activation: str,
    first: tuple[Any, ...],
    second: tuple[Any, ...],
    is_stacked: bool = False,
) -> Layer:
    """Checks the arguments of both projections, and builds the `Layer`.

    `first` and `second` are `(weight, quantized weight, bias, LoRA pair)` for `gate_up` and for `down`. Under
    `is_stacked`, the LoRA pairs have an axis of adapters.
    """
    if isinstance(halves := first[0], (tuple, list)) and not len(halves) == inputs_of(activation) == 2:
        raise ValueError(
            "gate_up must be one weight, or (gate, up) for a gated activation, "
            f"but got {len(halves)} for {activation}"
        )
    gate_up, gate_up_shape = checked_projection("gate_up", recipe, x, first[0], first[1])
    down, down_shape = checked_projection("down", recipe, x, second[0], second[1])
    check_projections(x, ("gate_up", gate_up_shape), ("down", down_shape), activation)
    gate_up = with_additions("gate_up", gate_up, first[2], first[3], x, is_stacked)
    return Layer(
        recipe, activation, gate_up, with_additions("down", down, second[2], second[3], x, is_stacked)
    )


def _with_adapters(layer: Layer, ids: Tensor, x: Tensor, topk_weights: Tensor) -> Layer:
    check_dtype("adapter_ids", ids, torch.int32, torch.int64)
    check_placed("adapter_ids", ids, x.shape[:1], x)
    first, second = layer.gate_up.parameters, layer.down.parameters
    counts = [a.shape[1] for a in (first.lora_a, second.lora_a) if a is not None]
    if not counts or counts[0] != counts[-1]:
        raise ValueError(
            "adapter_ids must come with gate_up_lora, down_lora, or both with the same number of adapters, "
            f"but got pairs for {counts}"
        )
    if needs_gradient(x, topk_weights, *first, *second):
        raise ValueError(
            "adapter_ids must be None where a gradient is recorded, but got a tensor: "
            "serve under torch.no_grad(), or train one adapter's pairs"
        )
    return layer._replace(adapter_ids=ids)


def _with_cache(layer: Layer, cache: WeightCache | None, gate_up: Any, down: Any) -> Layer:
    if cache is None:
        return layer
    return layer._replace(
        gate_up=layer.gate_up.with_cache(cache, "gate_up", layer.recipe, gate_up),
        down=layer.down.with_cache(cache, "down", layer.recipe, down),
    )
