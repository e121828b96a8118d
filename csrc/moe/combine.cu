// Combines the routed rows back into tokens, and computes the gradients of the routing weights. Every sum is
// taken in a fixed order with no atomics, so the results are reproducible.
#include "abi/routing.h"
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "moe/vector.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

__device__ __forceinline__ bool is_row(const PkSlots& slots, int position) {
  return uint32_t(position) < slots.groups.rows;
}

__device__ __forceinline__ int position_by_id(const PkSlots& slots, int slot, int64_t id) {
  return uint64_t(id) < slots.groups.count      ? slot
         : is_no_expert(id, slots.groups.count) ? PK_NO_POSITION
                                                : PK_WRONG_POSITION;
}

__device__ __forceinline__ Vector bias_of(const PkSlots& slots, bool has_ids, int position, int column) {
  if (!is_row(slots, position)) return {};
  const int64_t group = has_ids ? id_of(slots.ids, position) : group_of_row(slots.groups, position);
  return Vector::load(slots.bias, group * slots.width + column);
}

// Each thread sums eight columns of one token. With few tokens (kIsFew), the kernel is bound by the latency
// of its loads, so each thread keeps more of them in flight. With many tokens, it is faster to use fewer
// registers and so run more threads.
template <bool kIsFew, bool kHasBias>
__global__ __launch_bounds__(kThreads) void combine_rows(const PkSlots slots, const void* rows,
                                                         const float* weights, void* out) {
  constexpr int kInFlight = kIsFew ? 8 : 4;
  const int64_t index = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) * kVectorValues;
  const int token = index / slots.width, column = index - int64_t(token) * slots.width;
  const bool is_live = token < slots.tokens;
  const uint4* own_rows = static_cast<const uint4*>(rows) + column / kVectorValues;
  const uint32_t row_vectors = slots.width / kVectorValues;
  const bool has_ids = kIsFew && slots.ids.data;
  // Settled routing is read before the PDL wait, so that only the rows remain to be read after it.
  const bool waits_late = kIsFew && slots.is_settled;
  const auto load = [](const auto* source) { return kIsFew ? __ldcg(source) : __ldg(source); };
  // No earlier kernel has read the routing weights into L2. A prefetch is safe before the PDL wait, since it
  // cannot leave stale data.
  if (is_live && weights && column == 0)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weights + token * slots.top_k));
  if (!waits_late) pdl_wait();
  if (!is_live) return;
  float sums[kVectorValues] = {};
#pragma unroll 1
  for (int first = token * slots.top_k, end = first + slots.top_k; first < end; first += kInFlight) {
    int positions[kInFlight];
    float factors[kInFlight];
    Vector held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) factors[i] = weights ? load(weights + min(first + i, end - 1)) : 1.f;
    if (has_ids) {
      int64_t ids[kInFlight];
      read_ids<1>(ids, slots.ids, first, end - 1);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        positions[i] = first + i < end ? position_by_id(slots, first + i, ids[i]) : PK_NO_POSITION;
    } else {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        positions[i] = first + i < end ? load(slots.positions + first + i) : PK_NO_POSITION;
    }
    if (waits_late) pdl_wait();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint4* source = own_rows + uint64_t(uint32_t(positions[i])) * row_vectors;
      held[i] = is_row(slots, positions[i]) ? Vector::of(load(source)) : Vector{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (positions[i] == PK_NO_POSITION) continue;
      const float factor = is_row(slots, positions[i]) ? factors[i] : NAN;
      const Vector bias = kHasBias ? bias_of(slots, has_ids, positions[i], column) : Vector{};
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j)
        sums[j] = __fmaf_rn(__fadd_rn(held[i][j], bias[j]), factor, sums[j]);
    }
  }
  Vector::round(sums).store(out, index);
}

// Computes the gradient of each routing weight. Each warp takes one slot.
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
  // With few tokens, smaller thread blocks spread the work over more SMs.
  constexpr int kFewBlocks = 256, kSpread = 4;
  return dispatch<false, true>(grid <= kFewBlocks || slots->ids.data, [&]<bool kIsFew>() {
    return dispatch<false, true>(slots->bias != nullptr, [&]<bool kHasBias>() {
      constexpr int kParts = kIsFew ? kSpread : 1;
      return launch<moe::combine_rows<kIsFew, kHasBias>>(
          {.grid = grid * kParts, .threads = moe::kThreads / kParts, .pdl = true}, stream, *slots, rows,
          weights, out);
    });
  });
}

int pk_sum_dots(const PkSlots* slots, const float* dots, int32_t dots_per_row, const void* gradient,
                float* out, int32_t grid, void* stream) {
  return launch<moe::sum_dots>({grid, moe::kThreads}, stream, *slots, dots, dots_per_row, gradient, out);
}
