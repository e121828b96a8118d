"""One linear map of each expert, with its forward and its backward.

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
    """What a projection can train. The same fields also hold their gradients, or say which are needed."""

    weight: Any = None
    # Where two parameters hold the weight, this has the second half of each expert's rows.
    up: Any = None
    bias: Any = None
    # `[E, r, K]` and `[E, N, r]`. They add `lora_b @ lora_a` to the weight, in BF16 under every recipe.
    lora_a: Any = None
    lora_b: Any = None


FROZEN_PARAMETERS = Parameters()


@nestable
class Projection(NamedTuple):
    """Weights `[E, N, K]`, with any bias and LoRA pair. Frozen weights have no `parameters.weight`."""

    parameters: Parameters
    # The forms of the weight that the caller made beforehand, and where a cache keeps the others.
    forms: Operand = Operand()
    cached: Cached | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if (weight := self.parameters.weight) is None:
            return self.forms.rows.shape  # type: ignore[union-attr]
        experts, n, k = weight.shape
        return experts, n if self.parameters.up is None else 2 * n, k

    def with_cache(self, cache: WeightCache, name: str, recipe: Recipe, given: Any) -> "Projection":
        """`given` is the caller's argument for the weight, as `[E, N, K]` and before any cast."""
        original = () if self.parameters.weight is None else [given] if isinstance(given, Tensor) else given
        return self._replace(cached=place_in(cache, name, recipe, self.shape, self.forms, original))

    def weight(self, recipe: Recipe, needs_x: bool = False) -> tuple[QuantizedTensor, State]:
        """Returns the weight's form along K, and under `needs_x`, what the input gradient reads."""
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
        """Returns the GEMM for the caller to run, and what `backward` needs. The caller adds the bias."""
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
        """Returns the gradients of the input and of the parameters.

        `multiply` runs the input gradient's GEMM, and `x_tokens` gathered the input's rows. The two flags are
        those of `weight_gradient`. `state` is emptied on the way, so that each large tensor is freed before
        the next is made. Beside what `forward` saved, the caller puts these in it:

        - "gradient": the output's gradient, as an `Operand`.
        - "row_weights": if the output's rows were scaled afterwards, their factors.
        - "x" or "x_columns", and "lora_x": the input, times any such factors, for the gradients of the weight
          and of `lora_a`. `multiply` may be what puts them there.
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
            # The thin and narrow tiles read only weights that are contiguous along K.
            low_rank = Gemm(bf16(gradient), bf16(lora_b.mT.contiguous()), offsets, tokens).run(), lora_a.mT
            if needs.lora_b:
                if "row_weights" in state:
                    hidden = (hidden * state["row_weights"][:, None]).bfloat16()
                # A tile narrows to fit its first operand, so the thin one goes there.
                grad_b = weight_gradient(bf16(hidden), bf16(gradient), offsets, x_tokens=tokens).mT
        for_x = GRADIENT_FORMATS[recipe.input_gradient_format]
        for_weight = GRADIENT_FORMATS[recipe.weight_gradient_format]
        if rows is None:
            if needs_x and needs_weight and for_x is for_weight:
                rows, columns = for_x.quantize_both(gradient, recipe, offsets)
            else:
                rows = for_x.quantize_rows(gradient, recipe, offsets) if needs_x else None
                columns = for_weight.quantize_columns(gradient, recipe, offsets) if needs_weight else None
            gradient = None
        if needs_x:
            weight = _along_n(state, recipe)
            gemms = [Gemm(rows, weight, offsets, tokens, recipe.exact, low_rank, for_x.stores_transposed)]
            weight, rows = None, rows if columns is None else None  # type: ignore[assignment]
            grad_x = multiply(gemms.pop())
        if needs.lora_a:
            grad_a = weight_gradient(bf16(low_rank[0]), bf16(state.pop("lora_x")), offsets, x_tokens=x_tokens)
        if needs_weight:
            if columns is None:
                source = rows if for_weight.transposes(rows, recipe) else bf16(gradient)
                columns = for_weight.requantize_rows(source, recipe, offsets, tokens)
            if (x := state.pop("x_columns", None)) is None:
                x = for_weight.requantize_rows(state.pop("x"), recipe, offsets, x_tokens)
            grad_weight = weight_gradient(
                columns, x, offsets, tokens, x_tokens, recipe.exact, in_halves, is_dense
            )
            if in_halves:
                grad_weight, grad_up = grad_weight.unbind()
        state.clear()
        return grad_x, Parameters(grad_weight, grad_up, grad_bias, grad_a, grad_b)


def quantize_input(recipe: Recipe, x: Tensor, offsets: Tensor | None, trains: bool = False) -> Operand:
    """Quantizes the forward's rows. If the weight `trains`, that read may also quantize the columns."""
    # The form along columns pads its rows, and Inductor cannot find a slice's size from that.
    if trains and recipe.activation_format == recipe.weight_gradient_format and not is_dynamic_slice(x):
        return Operand(x, *GRADIENT_FORMATS[recipe.activation_format].quantize_both(x, recipe, offsets))
    return Operand(x, ACTIVATION_FORMATS[recipe.activation_format].quantize_rows(x, recipe, offsets))


def _along_n(state: State, recipe: Recipe) -> QuantizedTensor:
    """Takes whichever form of the weight was saved out of `state`, and returns the input gradient's B."""
    if "cached" in state:
        _, source, columns, _ = state.pop("cached").refreshed(recipe)[0]
    else:
        source, columns = state.pop("weight", None), state.pop("weight_columns", None)
    return columns or FORMATS[recipe.transposed_weight_format].requantize_weight(source, recipe)
