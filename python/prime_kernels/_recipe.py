"""Which quantizer each operand of a linear layer's three GEMMs takes."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ._checks import check_choice, check_flag
from ._formats import ActivationFormat, Bf16, Format, GradientFormat, Mxfp8, Nvfp4
from ._formats.options import ALL_OPTIONS, DEFAULT_OPTIONS, FourOverSix, Options, checked_quantizer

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
    # The forward product, for an op that quantizes the activations itself. One argument is sooner dispatched.
    tag: str

    def weight_options(self) -> dict[str, object]:
        """All that decides the quantized forms of a weight."""
        weights = self.forward.b
        options = dict(zip(Options._fields, weights.options, strict=True))
        return {"recipe": self.name, **options, "backward": self.backward, "exact": weights.exact}


def _make(name: str, backward: str, exact: bool, options: Options) -> Recipe:
    activations, weights, own_backward = _RECIPES[name]
    backward = own_backward or backward
    gradients, saves_quantized = _BACKWARDS[backward]
    gradient = Gradient(gradients(exact=exact), gradients(exact=exact))
    formats = (own(options if own is Nvfp4 else DEFAULT_OPTIONS, exact) for own in (activations, weights))
    forward = Forward(*formats)  # type: ignore[arg-type]
    tag = " ".join(map(str, (activations.name, weights.name, exact, *forward.a.options.of_rows()))).lower()
    return Recipe(name, backward, forward, gradient, gradient, saves_quantized, tag)


# Making one for each call would add a tenth to its host time. Two levels keep the compiler's guards few.
_ALL = {
    key: {tuple(options): _make(*key, options) for options in ALL_OPTIONS}
    for key in product(RECIPES, _BACKWARDS, (False, True))
}


def checked_recipe(
    name: str,
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
    backward: str = "dequant_bf16",
    exact: bool = False,
    scale_search: bool = False,
) -> Recipe:
    check_choice("recipe", name, RECIPES)
    check_choice("backward", backward, _BACKWARD_NAMES)
    options = checked_quantizer(four_over_six, arithmetic, scale_search)
    check_flag("exact", exact)
    return _ALL[name, backward, exact][tuple(options)]
