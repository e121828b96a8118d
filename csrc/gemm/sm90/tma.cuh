// Wrappers for TMA's bulk tensor copies. Every tensor map has four dimensions, and
// src/cuda/gemm/tensor_map.rs builds the maps.
#pragma once

#include "abi/gemm.h"
#include "gemm/sm90/sync.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels::gemm::sm90::tma {

// The coordinates at which a box starts. This has a constructor on purpose: when it was an aggregate, nvcc
// left a member that the braces omitted undefined instead of zero.
struct Corner {
  int x, y, z, w;

  __device__ Corner(int x, int y, int z, int w = 0) : x(x), y(y), z(z), w(w) {}
};

// Returns the coordinates of a box that starts at row `first`, and of which only `count` rows are valid. The
// hardware zero-fills loads and clips stores past those rows, so one tensor map serves groups of any size.
//
// The map must be a ragged one, which views a matrix with the extents
// [columns, kRagged, rows + 1, kRagged + 1]. Its second and third dimensions both step by one row. Index
// kRagged of the fourth wraps the address around, to kRagged rows before the matrix. The coordinates thus add
// up to row `first`, while row `first + count` falls just outside the second dimension.
__device__ __forceinline__ Corner ragged(int column, int first, int count) {
  constexpr int kRagged = PK_SM90_RAGGED_ROWS;
  count = max(count, 0);
  return {column, kRagged - count, first + count, kRagged};
}

// Returns the coordinates of the tile of scales that holds block `block` of `row`. A map of scales counts in
// 32-bit words, and has one row for each row of tiles.
__device__ __forceinline__ Corner scale_tile(uint32_t block, uint32_t row, int matrix) {
  return Corner(block / scale_layout::kTileBlocks * (scale_layout::kTileBytes / 4),
                row / scale_layout::kTileRows, matrix);
}

// BF16 weights may lie in two tensors, the gate's and the up projection's. Returns the map that holds `row`
// of an expert's weights, and changes `row` to count from that map's first row.
__device__ __forceinline__ const PkTensorMap& map_of_row(const PkTensorMap& first, const PkUpRows& up,
                                                         int& row) {
  const bool is_up = row >= up.first_row;
  row -= is_up ? up.first_row : 0;
  return is_up ? up.map : first;
}

__device__ __forceinline__ void prefetch(const PkTensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// On sm_120 (not run on the chip), a copy whose target might lie in another thread block takes a slow path.
// So a load there names this thread block's own shared memory.
#if __CUDA_ARCH__ >= 1200
#define PK_OWN_SHARED "shared::cta"
#else
#define PK_OWN_SHARED "shared::cluster"
#endif

__device__ __forceinline__ void load(void* target, const PkTensorMap& map, Corner at, Barrier& full) {
  asm volatile("cp.async.bulk.tensor.4d." PK_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
               "%5}], [%6];" ::"r"(shared_address(target)),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(full.address())
               : "memory");
}

// Loads into the same place, and signals the same barrier, in all kBlocks thread blocks of the cluster.
template <int kBlocks>
__device__ __forceinline__ void multicast(void* target, const PkTensorMap& map, Corner at, Barrier& full) {
  if constexpr (kBlocks == 1)
    return load(target, map, at, full);
  else
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(target)),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(full.address()),
        "h"(uint16_t((1 << kBlocks) - 1))
        : "memory");
}

// Closes a group of stores, which may be empty.
__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

__device__ __forceinline__ void store(const void* source, const PkTensorMap& map, Corner at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(source))
      : "memory");
}

// Waits until all but each lane's latest kPending groups of stores have read their source.
template <int kPending>
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

}  // namespace prime_kernels::gemm::sm90::tma
