// From routed rows back to tokens. One thread adds each sum, in a fixed order, so there are no atomics.
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "moe/vector.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

__device__ __forceinline__ bool is_row(const PkSlots& slots, int position) {
  return uint32_t(position) < slots.groups.rows;
}

__device__ __forceinline__ int position_of(const PkSlots& slots, int slot) {
  if (!slots.ids.data) return __ldg(slots.positions + slot);
  const int64_t id = id_of(slots.ids, slot);
  return uint64_t(id) < slots.groups.count      ? slot
         : is_no_expert(id, slots.groups.count) ? PK_NO_POSITION
                                                : PK_WRONG_POSITION;
}

__device__ __forceinline__ Vector bias_of(const PkSlots& slots, int position, int column) {
  if (!is_row(slots, position)) return {};
  const int64_t group = slots.ids.data ? id_of(slots.ids, position) : group_of_row(slots.groups, position);
  return Vector::load(slots.bias, group * slots.width + column);
}

// A thread takes eight values of a token, from kInFlight rows at a time.
template <int kInFlight>
__global__ __launch_bounds__(kThreads) void combine_rows(const PkSlots slots, const void* rows,
                                                         const float* weights, void* out) {
  const int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kVectorValues;
  const int token = index / slots.width, column = index - int64_t(token) * slots.width;
  const bool is_live = token < slots.tokens;
  // Nothing has read the weights yet. A prefetch cannot go stale.
  if (is_live && weights && column == 0)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weights + token * slots.top_k));
  pdl_wait();
  if (!is_live) return;
  float sums[kVectorValues] = {};
  for (int first = token * slots.top_k, end = first + slots.top_k; first < end; first += kInFlight) {
    int positions[kInFlight];
    float factors[kInFlight];
    Vector held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      positions[i] = first + i < end ? position_of(slots, first + i) : PK_NO_POSITION;
      factors[i] = first + i < end && weights ? __ldg(weights + first + i) : 1.f;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      held[i] = is_row(slots, positions[i]) ? Vector::load(rows, int64_t(positions[i]) * slots.width + column)
                                            : Vector{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (positions[i] == PK_NO_POSITION) continue;
      const float factor = is_row(slots, positions[i]) ? factors[i] : NAN;
      const Vector bias = slots.bias ? bias_of(slots, positions[i], column) : Vector{};
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j)
        sums[j] = __fmaf_rn(__fadd_rn(held[i][j], bias[j]), factor, sums[j]);
    }
  }
  Vector::round(sums).store(out, index);
}

// A warp takes a slot.
__global__ __launch_bounds__(kThreads) void sum_dots(const PkSlots slots, const float* dots, int dots_per_row,
                                                     const void* gradient, float* out) {
  const int slot = blockIdx.x * (kThreads / kWarpSize) + warp_index();
  if (slot >= slots.tokens * slots.top_k) return;
  const int position = __ldg(slots.positions + slot);
  float sum = is_row(slots, position) || position == PK_NO_POSITION ? 0.f : NAN;
  if (is_row(slots, position)) {
    for (int i = lane_index(); i < dots_per_row; i += kWarpSize)
      sum += dots[int64_t(position) * dots_per_row + i];
    const int64_t bias_row = slots.bias ? group_of_row(slots.groups, position) : 0,
                  token = slot / slots.top_k;
    for (int column = lane_index() * kVectorValues; slots.bias && column < slots.width;
         column += kWarpSize * kVectorValues) {
      const Vector bias = Vector::load(slots.bias, bias_row * slots.width + column);
      const Vector grad_token = Vector::load(gradient, token * slots.width + column);
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) sum = __fmaf_rn(bias[j], grad_token[j], sum);
    }
  }
  sum = sum_among_lanes<kWarpSize>(sum);
  if (lane_index() == 0) out[slot] = sum;
}

}  // namespace
}  // namespace prime_kernels::moe

using namespace prime_kernels;

int pk_combine_rows(const PkSlots* slots, const void* rows, const float* weights, void* out, int32_t grid,
                    void* stream) {
  // Few tokens wait for each read in turn. Many are better served by more threads with fewer registers.
  constexpr int kFewBlocks = 256;
  return dispatch<4, 8>(grid <= kFewBlocks ? 8 : 4, [&]<int kInFlight>() {
    return launch<moe::combine_rows<kInFlight>>({.grid = grid, .threads = moe::kThreads, .pdl = true}, stream,
                                                *slots, rows, weights, out);
  });
}

int pk_sum_dots(const PkSlots* slots, const float* dots, int32_t dots_per_row, const void* gradient,
                float* out, int32_t grid, void* stream) {
  return launch<moe::sum_dots>({grid, moe::kThreads}, stream, *slots, dots, dots_per_row, gradient, out);
}
