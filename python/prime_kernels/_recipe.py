"""Which quantizer each operand of a linear layer's three GEMMs takes."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ._checks import check_choice, check_flag
from ._formats import ActivationFormat, Bf16, Format, GradientFormat, Mxfp8, Nvfp4
from ._formats.nvfp4 import ARITHMETICS, check_options

# The formats of the activations and of the weights, then the backward mode, unless `backward` chooses it.
_RECIPES: dict[str, tuple[type[ActivationFormat], type[Format], str | None]] = {
    "bf16": (Bf16, Bf16, "bf16"),
    "mxfp8": (Mxfp8, Mxfp8, "mxfp8"),
    "nvfp4": (Nvfp4, Nvfp4, None),
    "nvfp4_a16": (Bf16, Nvfp4, None),
}
# The format of the gradient GEMMs, and `Recipe.saves_quantized`.
_BACKWARDS: dict[str, tuple[type[GradientFormat], bool]] = {
    "dequant_bf16": (Bf16, True),
    "bf16": (Bf16, False),
    "dequant_mxfp8": (Mxfp8, True),
    "mxfp8": (Mxfp8, False),
}

RECIPES = tuple(_RECIPES)
_BACKWARD_NAMES = tuple(_BACKWARDS)


class Forward(NamedTuple):
    a: ActivationFormat
    b: Format


class Gradient(NamedTuple):
    a: GradientFormat
    b: GradientFormat


@dataclass(frozen=True)
class Recipe:
    name: str
    backward: str
    # x by the weight; the output's gradient by the weight; the output's gradient by x.
    forward: Forward
    input_gradient: Gradient
    weight_gradient: Gradient
    # Whether the gradient GEMMs start from the forward's quantized operands, and not from the originals.
    saves_quantized: bool

    def rows_options(self) -> tuple[str, bool, str, bool]:
        """The last arguments of an op that quantizes the activations itself."""
        rows = self.forward.a
        return rows.name, rows.four_over_six, rows.arithmetic, rows.exact

    def weight_options(self) -> tuple[str, bool, str, str, bool]:
        """All that decides the quantized forms of a weight, in the order of `checked_recipe`."""
        weights = self.forward.b
        return self.name, weights.four_over_six, weights.arithmetic, self.backward, weights.exact


def _make(name: str, four_over_six: bool, arithmetic: str, backward: str, exact: bool) -> Recipe:
    activations, weights, own_backward = _RECIPES[name]
    backward = own_backward or backward
    gradients, saves_quantized = _BACKWARDS[backward]
    options = four_over_six, arithmetic, exact
    gradient = Gradient(gradients(*options), gradients(*options))
    forward = Forward(activations(*options), weights(*options))
    return Recipe(name, backward, forward, gradient, gradient, saves_quantized)


# Making one for each call would add a tenth to its host time.
_ALL = {key: _make(*key) for key in product(RECIPES, (False, True), ARITHMETICS, _BACKWARDS, (False, True))}


def checked_recipe(
    name: str,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    backward: str = "dequant_bf16",
    exact: bool = False,
) -> Recipe:
    check_choice("recipe", name, RECIPES)
    check_choice("backward", backward, _BACKWARD_NAMES)
    check_options(four_over_six, arithmetic)
    check_flag("exact", exact)
    return _ALL[name, four_over_six, arithmetic, backward, exact]
