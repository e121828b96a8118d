"""The options of the NVFP4 quantizers. docs/numerics.md defines them."""

from itertools import product
from typing import NamedTuple

from .._checks import check_choice, check_flag

ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")
BOUNDS = (448, 256)
ERRORS = ("mae", "mse")


class FourOverSix(NamedTuple):
    """4over6 with FlashInfer's two settings, to pass as `four_over_six`. The defaults are those of `True`.

    Args:
        bound: 448 or 256, the plain scale of the block that holds the largest value.
        error: "mae" or "mse", by which a block compares its two scales.
    """

    bound: int = 448
    error: str = "mae"


class Options(NamedTuple):
    four_over_six: bool = False
    arithmetic: str = "flashinfer"
    bound: int = 448
    error: str = "mae"
    scale_search: bool = False

    def of_rows(self) -> tuple[bool, str, int, str]:
        """As the ops that quantize activations take them."""
        return self.four_over_six, self.arithmetic, self.bound, self.error


DEFAULT_OPTIONS = Options()
ALL_OPTIONS = [Options(*own) for own in product((False, True), ARITHMETICS, BOUNDS, ERRORS, (False, True))]


def checked_quantizer(
    four_over_six: bool | FourOverSix, arithmetic: str, scale_search: bool = False
) -> Options:
    check_choice("arithmetic", arithmetic, ARITHMETICS)
    check_flag("scale_search", scale_search)
    if isinstance(four_over_six, bool):
        return Options(four_over_six, arithmetic, scale_search=scale_search)
    if not isinstance(four_over_six, FourOverSix):
        raise TypeError(f"four_over_six must be a bool or a FourOverSix, but got {four_over_six!r}")
    bound, error = four_over_six
    check_choice("four_over_six.bound", bound, BOUNDS)
    check_choice("four_over_six.error", error, ERRORS)
    if arithmetic == "prime" and (bound, error) != (448, "mae"):
        raise ValueError(
            f"four_over_six must have its default settings under arithmetic='prime', but got {four_over_six}"
        )
    return Options(True, arithmetic, int(bound), error, scale_search)
