"""Reports each recipe's error on the expert weights and routed activations of one layer of a real model.

The columns give the error of the gate_up GEMM, of the down GEMM, of both in sequence, and of a GEMM on
Gaussian random operands. The script needs transformers: `pip install transformers`.
"""

import argparse
import pydoc_data.topics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import prime_kernels
from prime_kernels import mxfp8_moe, nvfp4_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECIPES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    f"nvfp4, {arithmetic}{', 4over6' * four_over_six}": partial(
        nvfp4_moe.grouped_gemm, arithmetic=arithmetic, four_over_six=four_over_six
    )
    for arithmetic in ("flashinfer", "flashinfer-exact", "prime")
    for four_over_six in (False, True)
}
RECIPES["mxfp8"] = mxfp8_moe.grouped_gemm
RECIPES["mxfp8, exact"] = partial(mxfp8_moe.grouped_gemm, exact=True)


class Layer(NamedTuple):
    rows: Tensor  # [M, K], sorted by expert
    offsets: Tensor
    gate_up: Tensor  # [E, K, 2I]
    down: Tensor  # [E, I, K]


def capture(source: str, index: int, tokens: int) -> Layer:
    """Runs the model on Python's language reference, and keeps what reaches one layer's experts."""
    model = AutoModel.from_pretrained(source, dtype=torch.bfloat16)
    found = [part for part in model.modules() if isinstance(getattr(part, "gate_up_proj", None), Tensor)]
    if not 0 <= index < len(found):
        raise ValueError(f"--layer must be below {len(found)}, the number of expert layers, but got {index}")
    experts = found[index]
    seen: list[Tensor] = []

    def keep(_: object, arguments: tuple[Any, ...]) -> None:
        seen.extend(arguments[:2])

    experts.register_forward_pre_hook(keep)
    text = "\n".join(pydoc_data.topics.topics.values())
    model(
        **AutoTokenizer.from_pretrained(source)(text, truncation=True, max_length=tokens, return_tensors="pt")
    )
    hidden, chosen = seen
    order = chosen.flatten().argsort(stable=True)
    offsets = chosen.flatten().bincount(minlength=len(experts.gate_up_proj)).cumsum(0).int()
    return Layer(hidden[order // chosen.shape[1]], offsets, experts.gate_up_proj.mT, experts.down_proj.mT)


def fp32_gemm(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    groups = rows.float().tensor_split(offsets[:-1].tolist())
    return torch.cat([group @ expert.float() for group, expert in zip(groups, weight, strict=True)])


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).bfloat16()


def report(layer: Layer) -> Iterator[str]:
    torch.manual_seed(0)
    rows, offsets, gate_up, down = layer
    activated = swiglu(fp32_gemm(rows, gate_up, offsets))
    noise = torch.randn_like(rows), torch.randn_like(gate_up)

    def outputs(gemm: Callable[[Tensor, Tensor, Tensor], Tensor]) -> list[Tensor]:
        first = gemm(rows, gate_up, offsets)
        return [
            first,
            gemm(activated, down, offsets),
            gemm(swiglu(first), down, offsets),
            gemm(*noise, offsets),
        ]

    wanted = outputs(fp32_gemm)
    yield f"back end {prime_kernels.backend(rows.device)}, {len(offsets)} experts, {len(rows)} routed rows"
    yield f"{'relative RMS error against FP32':<34}{'gate_up':>9}{'down':>9}{'both':>9}{'Gaussian':>9}"
    for name, gemm in RECIPES.items():
        errors = ((got - want).norm() / want.norm() for got, want in zip(outputs(gemm), wanted, strict=True))
        yield f"{name:<34}" + "".join(f"{error:9.4f}" for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument(
        "--layer", type=int, default=12, help="the index of the MoE layer (default: %(default)s)"
    )
    parser.add_argument(
        "--tokens", type=int, default=512, help="the number of tokens to run (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens must be positive, but got {arguments.tokens}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad():
        try:
            prime_kernels.load("nvfp4_moe", device)
            layer = capture(arguments.model, arguments.layer, arguments.tokens)
            print(*report(Layer(*(tensor.to(device) for tensor in layer))), sep="\n")
        except (OSError, RuntimeError, ValueError) as error:
            raise SystemExit(f"{arguments.model}: {error}") from None


if __name__ == "__main__":
    main()
