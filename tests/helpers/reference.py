"""The formats and products in plain torch, written from docs/numerics.md. Nothing here calls a kernel."""

import itertools

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def group_slices(offsets):
    return [slice(begin, end) for begin, end in itertools.pairwise([0, *offsets.tolist()])]


def scale_indices(rows, blocks):
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // 128 * 128 * round_up(blocks, 4) + block // 4 * 512
    return tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def swizzle(scales, padding=0):
    """Row-major scale bytes `[rows, blocks]`, in the 128 x 4 layout."""
    rows, blocks = scales.shape
    flat = torch.full((round_up(rows, 128) * round_up(blocks, 4),), padding, dtype=torch.uint8)
    flat[scale_indices(rows, blocks)] = scales
    return flat


def swizzle_weights(scales, padding=0):
    return torch.stack([swizzle(expert, padding) for expert in scales])


def swizzle_activations(scales, offsets):
    rows, blocks = scales.shape
    out = torch.zeros(round_up(rows + 127 * len(offsets), 128), round_up(blocks, 4), dtype=torch.uint8)
    tiles = torch.cat([swizzle(scales[rows]) for rows in group_slices(offsets)])
    out.view(-1)[: len(tiles)] = tiles
    return out


def decode_e2m1(codes):
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def nearest_e2m1(magnitudes):
    """The index of each magnitude's nearest E2M1 value. A tie takes the even index."""
    middles = ((E2M1[:7] + E2M1[1:8]) / 2).to(magnitudes.dtype)
    below, above = (torch.bucketize(magnitudes, middles, right=right) for right in (False, True))
    return below.where(below % 2 == 0, above)


def pack_e2m1(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def round_for_fp8(products):
    """NVFP4's codes times their block scales, as "nvfp4_a8" multiplies them."""
    return (products.float() / 8).to(torch.float8_e4m3fn).to(products.dtype) * 8


def decode_nvfp4(codes, scales, global_scales=None):
    """FP32 values of packed `codes` under row-major scale bytes, and `global_scales` for each row."""
    values = decode_e2m1(codes)
    steps = scales.view(torch.float8_e4m3fn).float()
    if global_scales is not None:
        steps = steps * global_scales[..., None]
    return values * steps.repeat_interleave(16, -1)


def search_nvfp4(weight, for_fp8=False):
    """Packed codes, row-major scale bytes and global scales of a finite `weight [E, N, K]`."""
    blocks = weight.float().unflatten(-1, (-1, 16))
    largest = blocks.abs().amax(-1, keepdim=True)
    encode = torch.tensor([2688.0]) / largest.amax((1, 2), keepdim=True).clamp(min=1e-8)
    scaled, plain = blocks * encode, (encode * (largest * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    steps = torch.tensor([0, -1, 1, 3, 4, 5, 6]).view(-1, 1, 1, 1, 1)
    candidates = (plain.view(torch.uint8) + steps).clamp(1, 126).byte()
    scales = candidates.view(torch.float8_e4m3fn).float()
    codes = nearest_e2m1(scaled.abs() * (1 / scales))
    values = round_for_fp8(E2M1[codes] * scales) if for_fp8 else E2M1[codes] * scales
    best = sum((values - scaled.abs()).square().split(1, -1)).argmin(0, keepdim=True)
    codes = ((codes.take_along_dim(best, 0)[0] + 8 * scaled.signbit()) * (largest > 0)).flatten(2).byte()
    chosen = candidates.take_along_dim(best, 0)[0] * (largest > 0)
    return pack_e2m1(codes), chosen[..., 0], 1 / encode.flatten()


def quantize_mxfp4(values):
    """Packed codes and row-major scale bytes of finite values, along the last axis."""
    blocks = values.cpu().double().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil().clamp(min=-127)
    factors = torch.where(exponents == -127, 1, (-exponents).exp2())
    codes = nearest_e2m1(blocks.abs() * factors[..., None]) + 8 * blocks.signbit()
    return pack_e2m1(codes.flatten(-2).byte()), (exponents + 127).byte()


def decode_mxfp4(codes, scales):
    """FP64 values of packed `codes` under row-major scale bytes."""
    return decode_e2m1(codes) * decode_e8m0(scales).repeat_interleave(32, -1)


def round_to_mxfp4(values):
    return decode_mxfp4(*quantize_mxfp4(values))


def decode_e8m0(scales):
    return torch.where(scales == 255, torch.nan, (scales.double() - 127).exp2())


def grouped_product(matrix, weight, offsets):
    """`matrix [M, K]` times `weight [E, K, N]` in FP64."""
    out = matrix.new_zeros(len(matrix), weight.shape[2], dtype=torch.float64)
    for rows, expert in zip(group_slices(offsets), weight, strict=True):
        out[rows] = matrix[rows].double() @ expert.double()
    return out


def grouped_gradients(gradient, matrix, weight, offsets):
    """The FP64 gradients of `grouped_product` in `matrix` and `weight`."""
    grad_weight = [matrix[rows].double().T @ gradient[rows].double() for rows in group_slices(offsets)]
    return grouped_product(gradient, weight.mT, offsets), torch.stack(grad_weight)


def quantize_mxfp8(values):
    """Code bytes and row-major scale bytes of finite values, along the last axis padded to blocks."""
    blocks = torch.nn.functional.pad(values.double(), (0, -values.shape[-1] % 32)).unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 448).log2().ceil().clamp(min=-127)
    factors = torch.where(exponents == -127, 1, (-exponents).exp2())
    codes = (blocks * factors[..., None]).float().to(torch.float8_e4m3fn)
    return codes.flatten(-2).view(torch.uint8), (exponents + 127).byte()


def decode_mxfp8(codes, scales):
    """FP64 values of code bytes under row-major scale bytes."""
    return codes.view(torch.float8_e4m3fn).double() * decode_e8m0(scales).repeat_interleave(32, -1)


def round_to_mxfp8(values, axis):
    moved = values.cpu().movedim(axis, -1)
    return decode_mxfp8(*quantize_mxfp8(moved))[..., : moved.shape[-1]].movedim(-1, axis)


def mxfp8_step(gradient, matrix, weight, offsets):
    """The output and both gradients in FP64, each from operands quantized along its own contraction."""

    def along_groups(values):
        live = [round_to_mxfp8(values[rows], 0) for rows in group_slices(offsets) if rows.stop > rows.start]
        return torch.cat(live)

    grad_weight = [along_groups(matrix), along_groups(gradient)]
    return (
        grouped_product(round_to_mxfp8(matrix, 1), round_to_mxfp8(weight, 1), offsets),
        grouped_product(round_to_mxfp8(gradient, 1), round_to_mxfp8(weight, 2).mT, offsets),
        torch.stack([grad_weight[0][rows].T @ grad_weight[1][rows] for rows in group_slices(offsets)]),
    )


def quantize_fp8_block(values, are_weights):
    """Code bytes of finite `values [..., rows, K]`, and each row's FP32 scales `[..., rows, spans]`."""
    width = values.shape[-1]
    blocks = torch.nn.functional.pad(values.cpu().float(), (0, -width % 128)).unflatten(-1, (-1, 128))
    amax = blocks.abs().amax(-1, keepdim=True)
    if are_weights:
        squares = [band.amax(-3, keepdim=True).expand_as(band) for band in amax.split(128, -3)]
        scales = torch.cat(squares, -3).clamp(min=1e-4) / 448
        scaled = blocks * (1 / scales)
    else:
        scales = amax.clamp(min=1e-10) * torch.tensor(1 / 448)
        scaled = blocks / scales
    codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.flatten(-2)[..., :width], scales[..., 0]


def decode_fp8_block(codes, scales):
    """FP64 values of code bytes under each row's scales."""
    steps = scales.double().repeat_interleave(128, -1)[..., : codes.shape[-1]]
    return codes.view(torch.float8_e4m3fn).double() * steps


def round_to_fp8_block(values, are_weights):
    return decode_fp8_block(*quantize_fp8_block(values, are_weights))
