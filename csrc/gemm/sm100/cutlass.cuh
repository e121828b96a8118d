// Includes CUTLASS for the sm_100 kernels. A kernel must include this header before anything that includes
// CuTe, because it sets macros that CuTe reads.
#pragma once

// Without this, CUTLASS compiles its debug checks into the kernels. The host keeps its checks.
#ifdef __CUDA_ARCH__
#define NDEBUG
#endif

// tensor_maps.cuh redefines a macro that CuTe uses, so it comes before CuTe.
#include "gemm/sm100/tensor_maps.cuh"

// CUTLASS captures `this` in a way that C++20 deprecates.
#pragma nv_diag_suppress 2908

// CUTLASS's headers depend on their order.
// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on
