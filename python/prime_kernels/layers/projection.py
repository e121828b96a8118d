"""`Projection`: one linear map for each expert, with its forward and its backward.

The grouped GEMM and the dense layer are one projection each, and the expert layer is two. Gradients pass
straight through the quantizers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.tracing import is_dynamic_slice
from ..formats import ACTIVATION_FORMATS, FORMATS, GRADIENT_FORMATS, QuantizedTensor
from ..formats.bf16 import bf16
from ..recipe import Recipe
from .autograd import State
from .cache import Cached, WeightCache, place_in
from .gemm import Gemm, Operand, bias_gradient, weight_gradient
from .nesting import nestable


@nestable
class Parameters(NamedTuple):
    """The tensors that a projection can train.

    The same class also holds their gradients, or flags that say which of the gradients are needed.
    """

    weight: Any = None
    # If the gate and up weights are separate parameters, `weight` is the gate's and `up` is the other.
    up: Any = None
    bias: Any = None
    # LoRA's A is `[E, r, K]` and its B is `[E, N, r]`. The projection acts as if `lora_b @ lora_a` were added
    # to the weight. Both are multiplied in BF16 under every recipe.
    lora_a: Any = None
    lora_b: Any = None


FROZEN_PARAMETERS = Parameters()


@nestable
class Projection(NamedTuple):
    """Weights `[E, N, K]`, with any bias and LoRA pair. Frozen weights have no `parameters.weight`."""

    parameters: Parameters
    # `forms` holds the forms of the weight that the user made beforehand. `cached` is the entry of a weight
    # cache that keeps the missing ones.
    forms: Operand = Operand()
    cached: Cached | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if (weight := self.parameters.weight) is None:
            return self.forms.rows.shape  # type: ignore[union-attr]
        experts, n, k = weight.shape
        return experts, n if self.parameters.up is None else 2 * n, k

    def with_cache(self, cache: WeightCache, name: str, recipe: Recipe, given: Any) -> "Projection":
        """Returns the projection with the cache's entry `name`.

        `given` is the user's own weight `[E, N, K]`, or its two halves, before any autocast.
        """
        original = () if self.parameters.weight is None else [given] if isinstance(given, Tensor) else given
        return self._replace(cached=place_in(cache, name, recipe, self.shape, self.forms, original))

    def weight(self, recipe: Recipe, needs_x: bool = False) -> tuple[QuantizedTensor, State]:
        """Returns the weight's form along K, which the forward reads, and a state for the backward pass.

        The weight is quantized here unless the user or the cache has that form. `needs_x` says that the input
        gradient will be needed. The state then holds what `_along_n` makes that GEMM's operand from, and
        otherwise it is empty.
        """
        parameters, (given, rows, columns, _), cached = self
        source, up = (parameters.weight, parameters.up) if given is None else (given, None)
        original = None if source is None else bf16(source, up)
        if cached is not None and cached.is_taken():
            cached = None
        if rows is None and cached is not None:
            (_, rows, _, _), cached = cached.refreshed(recipe)
        elif rows is None:
            assert original is not None
            rows = FORMATS[recipe.weight_format].quantize_weight(
                original, recipe, needs_x and columns is None
            )
            columns = rows.transposed if columns is None else columns
        assert rows is not None
        if not needs_x:
            return rows, {}
        if cached is not None and (cached.columns or recipe.saves_quantized):
            return rows, {"cached": cached}
        if columns is not None:
            return rows, {"weight_columns": columns}
        return rows, {"weight": rows if original is None or recipe.saves_quantized_weights else original}

    def all_forms(self, recipe: Recipe) -> list[QuantizedTensor]:
        """Returns the quantized forms of the weight that the forward and the input gradient read."""
        rows, saved = self.weight(recipe, needs_x=True)
        is_transposed = GRADIENT_FORMATS[recipe.input_gradient_format].stores_transposed
        return [rows, _along_n(saved, recipe)] if is_transposed else [rows]

    def forward(self, recipe: Recipe, x: Operand, offsets: Any, needs_x: bool = False) -> tuple[Gemm, State]:
        """Returns the forward GEMM, not yet run, and the state for `backward`. The caller adds the bias."""
        weight, saved = self.weight(recipe, needs_x)
        _, _, _, lora_a, lora_b = self.parameters
        assert x.rows is not None
        if lora_a is None:
            return Gemm(x.rows, weight, offsets, x.tokens, recipe.exact), saved
        assert x.original is not None
        lora_hidden = Gemm(bf16(x.original), bf16(lora_a), offsets, x.tokens).run()
        saved["lora"] = lora_a, lora_b, lora_hidden
        return Gemm(x.rows, weight, offsets, x.tokens, recipe.exact, (lora_hidden, lora_b)), saved

    @staticmethod
    def backward(
        recipe: Recipe,
        state: State,
        needs_x: bool,
        needs: Parameters,
        offsets: Tensor,
        multiply: Callable[[Gemm], Any] = Gemm.run,
        x_tokens: Tensor | None = None,
        in_halves: bool = False,
        is_dense: bool = False,
    ) -> tuple[Any, Parameters]:
        """Returns the gradient of the input, as `multiply` returned it, and the gradients of the parameters.

        `needs_x` and `needs` say which gradients to compute. `multiply` runs the input gradient's GEMM, so
        the caller can give it an epilogue. `x_tokens` are the indices by which the forward gathered the
        input's rows. `in_halves` and `is_dense` are passed on to `weight_gradient`.

        `state` is emptied along the way, so that each large tensor is freed before the next is allocated. It
        holds what `forward` saved, and these entries from the caller:

        - "gradient": the gradient of the output, as an `Operand`.
        - "row_weights": the factors by which the output's rows were scaled after this projection, if any.
        - "x" or "x_columns": the input times any such factors, for the weight gradient.
        - "lora_x": the same values in BF16, for the gradient of `lora_a`.

        The last two entries are read only after `multiply` has run, so `multiply` may add them.
        """
        gradient, rows, columns, tokens = state.pop("gradient")
        needs_weight = needs.weight or needs.up
        grad_x = grad_weight = grad_up = grad_bias = grad_a = grad_b = None
        low_rank: Any = ()
        if needs.bias:
            factors = state["row_weights"] if "row_weights" in state else gradient.new_ones(gradient.shape[0])
            grad_bias = bias_gradient(gradient, factors, offsets, tokens)
        if "lora" in state:
            lora_a, lora_b, hidden = state.pop("lora")
            # LoRA's B is copied in its transposed order, since the fast kernels for few columns or few rows
            # read only weights that are contiguous along the summed axis.
            low_rank = Gemm(bf16(gradient), bf16(lora_b.mT.contiguous()), offsets, tokens).run(), lora_a.mT
            if needs.lora_b:
                if "row_weights" in state:
                    hidden = (hidden * state["row_weights"][:, None]).bfloat16()
                # The GEMM's tile can shrink to fit a first operand with few columns, which saves work. So
                # the low-rank activations `hidden` go first, and the result is transposed.
                grad_b = weight_gradient(bf16(hidden), bf16(gradient), offsets, x_tokens=tokens).mT
        grad_x_format = GRADIENT_FORMATS[recipe.input_gradient_format]
        grad_weight_format = GRADIENT_FORMATS[recipe.weight_gradient_format]
        if rows is None:
            if needs_x and needs_weight and grad_x_format is grad_weight_format:
                rows, columns = grad_x_format.quantize_both(gradient, recipe, offsets)
            else:
                rows = grad_x_format.quantize_rows(gradient, recipe, offsets) if needs_x else None
                columns = (
                    grad_weight_format.quantize_columns(gradient, recipe, offsets) if needs_weight else None
                )
            gradient = None
        if needs_x:
            weight = _along_n(state, recipe)
            # The list holds the only reference to the GEMM, so that `multiply` can free the operands.
            gemms = [
                Gemm(rows, weight, offsets, tokens, recipe.exact, low_rank, grad_x_format.stores_transposed)
            ]
            weight, rows = None, rows if columns is None else None  # type: ignore[assignment]
            grad_x = multiply(gemms.pop())
        if needs.lora_a:
            grad_a = weight_gradient(bf16(low_rank[0]), bf16(state.pop("lora_x")), offsets, x_tokens=x_tokens)
        if needs_weight:
            if columns is None:
                source = rows if grad_weight_format.transposes(rows, recipe) else bf16(gradient)
                columns = grad_weight_format.requantize_rows(source, recipe, offsets, tokens)
            if (x := state.pop("x_columns", None)) is None:
                x = grad_weight_format.requantize_rows(state.pop("x"), recipe, offsets, x_tokens)
            grad_weight = weight_gradient(
                columns, x, offsets, tokens, x_tokens, recipe.exact, in_halves, is_dense
            )
            if in_halves:
                grad_weight, grad_up = grad_weight.unbind()
        state.clear()
        return grad_x, Parameters(grad_weight, grad_up, grad_bias, grad_a, grad_b)


def quantize_input(recipe: Recipe, x: Tensor, offsets: Tensor | None, trains: bool = False) -> Operand:
    """Quantizes a forward input along its rows.

    `trains` says that the weight needs a gradient. If that gradient's GEMM runs in the activations' format,
    the same pass over `x` also makes the form along columns, which that GEMM reads.
    """
    # The form along columns has a padded number of rows. If only that form were saved, Inductor could not
    # recover the row count of a dynamic slice from it.
    if trains and recipe.activation_format == recipe.weight_gradient_format and not is_dynamic_slice(x):
        return Operand(x, *GRADIENT_FORMATS[recipe.activation_format].quantize_both(x, recipe, offsets))
    return Operand(x, ACTIVATION_FORMATS[recipe.activation_format].quantize_rows(x, recipe, offsets))


def _along_n(state: State, recipe: Recipe) -> QuantizedTensor:
    """Removes the saved form of the weight from `state`, and returns the B operand of the input gradient."""
    if "cached" in state:
        _, source, columns, _ = state.pop("cached").refreshed(recipe)[0]
    else:
        source, columns = state.pop("weight", None), state.pop("weight_columns", None)
    return columns or FORMATS[recipe.transposed_weight_format].requantize_weight(source, recipe)
