// The sizes of the block-scaled formats, for code that takes the format as a template parameter.
#pragma once

#include "common/mxfp8.cuh"
#include "common/nvfp4.cuh"

namespace prime_kernels {

template <PkFormat kFormat>
constexpr int kBlockValues = kFormat == PK_NVFP4 ? nvfp4::kBlock : mxfp8::kBlock;

template <PkFormat kFormat>
constexpr int kCodesPerByte = kFormat == PK_NVFP4 || kFormat == PK_MXFP4 ? 2 : 1;

}  // namespace prime_kernels
