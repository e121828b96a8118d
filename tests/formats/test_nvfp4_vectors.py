"""The quantizers against bytes that FlashInfer's and prime-kernels' own kernels wrote."""

import pytest
import torch
from reference import swizzle_activations, swizzle_weights
from support import ARITHMETICS, VECTORS, assert_same_bits, bits, load_vectors, ops

FILES = sorted(path.stem for kind in ("act", "wgt") for path in VECTORS.glob(f"{kind}_*.npz"))


def recipe_key(arithmetic, four_over_six):
    return ("pk" if arithmetic == "prime" else "fi") + ("_46" if four_over_six else "_plain")


def golden(vectors, arithmetic, four_over_six):
    """The bits of the codes, the row-major scales and the global scales."""
    recipe = recipe_key(arithmetic, four_over_six)
    parts = {part: bits(vectors[f"{recipe}.{part}"]) for part in ("codes", "scales", "global")}
    if arithmetic == "flashinfer-exact":
        parts = {part: value ^ vectors.get(f"{recipe}.nofast.{part}_xor", 0) for part, value in parts.items()}
    return parts.values()


def swizzled(vectors, scales):
    return (
        swizzle_activations(scales, vectors["offsets"]) if "offsets" in vectors else swizzle_weights(scales)
    )


def test_no_vector_file_is_missing():
    assert len(FILES) == 19


@pytest.mark.parametrize("four_over_six", [False, True])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("name", FILES)
def test_quantized_bytes(device, name, arithmetic, four_over_six):
    vectors = load_vectors(name)
    values = vectors["x"].view(torch.bfloat16)
    if "offsets" in vectors:
        got = ops.quantize_nvfp4_activations(
            values.to(device), vectors["offsets"].to(device), four_over_six, arithmetic
        )
    else:
        got = ops.quantize_nvfp4_weights(values.to(device), four_over_six, arithmetic)
    codes, scales, global_scales = golden(vectors, arithmetic, four_over_six)
    # Our one departure in value: NaN is kept, in the global scale.
    global_scales[values.isnan().flatten(1).any(1)] = 0x7FFFFFFF
    assert_same_bits(got, (codes, swizzled(vectors, scales), global_scales))


@pytest.mark.parametrize("name", [name for name in FILES if "pk_plain.swizzled" in load_vectors(name)])
def test_the_reference_layout_is_the_upstream_one(name):
    vectors = load_vectors(name)
    want = vectors["pk_plain.swizzled"]
    assert_same_bits(swizzled(vectors, vectors["pk_plain.scales"]), want.masked_fill(want == 0xFF, 0))


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        (name, recipe)
        for name in FILES
        for recipe in ("pk_plain", "pk_46")
        if f"{recipe}.dequant" in load_vectors(name)
    ],
)
def test_dequantized_bits(device, name, recipe):
    vectors = load_vectors(name)
    scales = swizzled(vectors, vectors[f"{recipe}.scales"]).view(torch.float8_e4m3fn)
    parts = [part.to(device) for part in (vectors[f"{recipe}.codes"], scales, vectors[f"{recipe}.global"])]
    if "offsets" in vectors:
        got = ops.dequantize_nvfp4_activations(*parts, vectors["offsets"].to(device))
    else:
        got = ops.dequantize_nvfp4_weights(*parts)
    assert_same_bits(got, vectors[f"{recipe}.dequant"])
