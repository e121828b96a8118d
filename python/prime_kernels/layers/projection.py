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


@nestable
class Projection(NamedTuple):
    """Weights `[E, N, K]`, with any bias and LoRA pair. Frozen weights have no `parameters.weight`."""

    parameters: Parameters
    # The forms of the weight that the caller made beforehand, and where a cache keeps the others.
    forms: Operand = Operand()
    cached: Cached | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        weight, up, *_ = self.parameters
        return (self.forms.rows if weight is None else bf16(weight, up)).shape  # type: ignore[union-attr]

    def with_cache(self, cache: WeightCache, name: str, recipe: Recipe, given: Any) -> "Projection":
        """`given` is the caller's argument for the weight, as `[E, N, K]` and before any cast."""
        original = () if self.parameters.weight is None else [given] if isinstance(given, Tensor) else given
        return self._replace(cached=place_in(cache, name, recipe, self.shape, self.forms, original))

    def weight(self, recipe: Recipe, trains: bool = False) -> tuple[Operand, Operand | Cached | None]:
        """Returns the weight with its form along K, and if it `trains`, what the input gradient reads."""
        (original, rows, columns, _), cached = self.forms, self.cached
        if original is None and self.parameters.weight is not None:
            original = bf16(self.parameters.weight, self.parameters.up)
        if cached is not None and cached.is_taken():
            cached = None
        if rows is None and cached is not None:
            forms, cached = cached.refreshed(recipe)
            rows = forms.rows
        elif rows is None:
            assert original is not None
            rows = FORMATS[recipe.weight_format].quantize_weight(original, recipe, trains and columns is None)
            columns = rows.transposed if columns is None else columns
        weight = Operand(original, rows, columns)
        if cached is not None and (cached.columns or recipe.saves_quantized):
            return weight, cached
        return weight, weight.for_gradient(recipe) if trains else None

    def with_all_forms(self, recipe: Recipe) -> Operand:
        """Returns the weight with every form that the forward and the input gradient read."""
        weight, saved = self.weight(recipe, trains=True)
        if not GRADIENT_FORMATS[recipe.input_gradient_format].stores_transposed:
            return weight
        return weight._replace(columns=_along_n(saved, recipe))

    def forward(self, recipe: Recipe, x: Operand, offsets: Any, needs_x: bool = False) -> tuple[Gemm, State]:
        """Returns the GEMM for the caller to run, and what `backward` needs. The caller adds the bias."""
        (weight, saved_weight), (*_, lora_a, lora_b) = self.weight(recipe, needs_x), self.parameters
        saved: State = {"weight": saved_weight} if needs_x else {}
        assert x.rows is not None and weight.rows is not None
        if lora_a is None:
            return Gemm(x.rows, weight.rows, offsets, x.tokens, recipe.exact), saved
        assert x.original is not None
        lora_hidden = Gemm(x.original, bf16(lora_a), offsets, x.tokens).run()
        saved["lora"] = lora_a, lora_b, lora_hidden
        return Gemm(x.rows, weight.rows, offsets, x.tokens, recipe.exact, (lora_hidden, lora_b)), saved

    @staticmethod
    def backward(
        recipe: Recipe,
        state: State,
        needs: Parameters,
        offsets: Tensor,
        multiply: Callable[[Gemm], Any] = Gemm.run,
        is_dense: bool = False,
    ) -> tuple[Any, Parameters]:
        """Returns the gradients of the input and of the parameters.

        `multiply` runs the input gradient's GEMM. `state` is emptied on the way, so that each large tensor is
        freed before the next is made. Beside what `forward` saved, the caller puts these in it:

        - "gradient": the output's gradient, as an `Operand`.
        - "row_weights": if the output's rows were scaled afterwards, their factors.
        - "x" and "lora_x": the input, times any such factors, for the gradients of the weight and of
          `lora_a`. `multiply` may be what puts them there.
        - "in_halves": whether two parameters hold the weight.
        """
        gradient, row_weights = state.pop("gradient"), state.pop("row_weights", None)
        needs_x, needs_weight = "weight" in state, needs.weight or needs.up
        grad_x = grad_bias = grad_a = grad_b = None
        low_rank: Any = ()
        if needs.bias:
            codes = gradient.original.codes
            factors = codes.new_ones(codes.shape[0]) if row_weights is None else row_weights
            grad_bias = bias_gradient(gradient, factors, offsets)
        if "lora" in state:
            lora_a, lora_b, hidden = state.pop("lora")
            # The thin and narrow tiles read only weights that are contiguous along K.
            low_rank = (
                Gemm(gradient.original, bf16(lora_b.mT.contiguous()), offsets, gradient.tokens).run(),
                lora_a.mT,
            )
            if needs.lora_b:
                hidden = hidden if row_weights is None else (hidden * row_weights[:, None]).bfloat16()
                # A tile narrows to fit its first operand, so the thin one goes there.
                grad_b = weight_gradient(Operand(bf16(hidden)), gradient, offsets).mT
        if gradient.rows is None:
            gradient = _quantize_gradient(recipe, gradient.original.codes, offsets, needs_x, needs_weight)
        if needs_x:
            weight = _along_n(state.pop("weight"), recipe)
            is_along_k = GRADIENT_FORMATS[recipe.input_gradient_format].stores_transposed
            gemms = [
                Gemm(gradient.rows, weight, offsets, gradient.tokens, recipe.exact, low_rank, is_along_k)
            ]
            del weight
            gradient = gradient if gradient.columns is None else Operand(columns=gradient.columns)
            grad_x = multiply(gemms.pop())
        if needs.lora_a:
            grad_a = weight_gradient(Operand(bf16(low_rank[0])), state.pop("lora_x"), offsets)
        halves = None, None
        if needs_weight:
            format, in_halves = GRADIENT_FORMATS[recipe.weight_gradient_format], state.get("in_halves", False)
            whole = weight_gradient(gradient, state.pop("x"), offsets, format, recipe, in_halves, is_dense)
            halves = whole.unbind() if in_halves else (whole, None)  # type: ignore[assignment]
        state.clear()
        return grad_x, Parameters(*halves, grad_bias, grad_a, grad_b)


def quantize_input(recipe: Recipe, x: Tensor, offsets: Tensor | None, trains: bool = False) -> Operand:
    """Quantizes the forward's rows. If the weight `trains`, that read may also quantize the columns."""
    # The form along columns pads its rows, and Inductor cannot find a slice's size from that.
    if trains and recipe.activation_format == recipe.weight_gradient_format and not is_dynamic_slice(x):
        return Operand(bf16(x), *GRADIENT_FORMATS[recipe.activation_format].quantize_both(x, recipe, offsets))
    return Operand(bf16(x), ACTIVATION_FORMATS[recipe.activation_format].quantize_rows(x, recipe, offsets))


def _along_n(weight: Any, recipe: Recipe) -> QuantizedTensor:
    """Returns the input gradient's B, from whichever form of the weight was saved."""
    if isinstance(weight, Cached):
        weight = weight.refreshed(recipe)[0]
    if weight.columns is not None:
        return weight.columns
    source = weight.original if weight.rows is None else weight.rows
    assert source is not None
    return FORMATS[recipe.transposed_weight_format].requantize_weight(source, recipe)


def _quantize_gradient(
    recipe: Recipe, gradient: Tensor, offsets: Tensor, needs_x: bool, needs_weight: bool
) -> Operand:
    for_x = GRADIENT_FORMATS[recipe.input_gradient_format]
    for_weight = GRADIENT_FORMATS[recipe.weight_gradient_format]
    if needs_x and needs_weight and for_x.name == for_weight.name:
        return Operand(None, *for_x.quantize_both(gradient, recipe, offsets))
    return Operand(
        rows=for_x.quantize_rows(gradient, recipe, offsets) if needs_x else None,
        columns=for_weight.quantize_columns(gradient, recipe, offsets) if needs_weight else None,
    )
