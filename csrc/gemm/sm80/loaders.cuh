// A loader brings one operand of a tile into shared memory as BF16, a stage at a time. `load` is called once
// for each K step, so a loader can spread its work between the tensor-core instructions. Whatever lies
// outside the operand becomes zero.
#pragma once

#include <type_traits>

#include "gemm/window.cuh"

namespace prime_kernels::gemm::sm80 {

template <int kExtent, int kThreads, Major kMajor>
class Bf16Loader {
 public:
  __device__ Bf16Loader(const PkOperand& operand, const Window& window)
      : source_(static_cast<const uint16_t*>(operand.data) +
                (window.first_row + smem_row()) * window.row_width + window.first_value +
                chunk() * kChunkValues),
        row_width_(window.row_width),
        mn_(window.mn - (kKMajor ? smem_row() : chunk() * kChunkValues)),
        k_(window.k - (kKMajor ? chunk() * kChunkValues : smem_row())) {}

  __device__ __forceinline__ void load(uint4* smem_rows, int step) {
    if (step != 0) return;
#pragma unroll
    for (int first = 0; first < kExtent; first += kThreads / kSmemRowChunks) {
      const int mn = kKMajor ? first : first / kBoxRows * kSmemRowValues;
      const int k = kKMajor ? 0 : first % kBoxRows;
      const uint16_t* source = source_ + (kKMajor ? int64_t(mn) * row_width_ : k * row_width_ + mn);
      copy_or_zero(smem_rows + first * kSmemRowChunks + swizzled(smem_row(), chunk()), source,
                   mn < mn_ && k < k_);
    }
    source_ += kStageK * (kKMajor ? 1 : row_width_);
    k_ -= kStageK;
  }

 private:
  static constexpr bool kKMajor = kMajor == Major::kK;

  static __device__ int smem_row() { return threadIdx.x / kSmemRowChunks; }
  static __device__ int chunk() { return threadIdx.x % kSmemRowChunks; }

  // The address of this thread's first chunk of the next stage, and the extents that are left from there.
  const uint16_t* source_;
  int row_width_;
  int mn_;
  int k_;
};

// For a quantized B. Four lanes share a row, so that their reads coalesce, and each thread has a quarter of
// four rows. In each of the first two K steps it decodes two of those, then fetches the same two for the
// stage after.
template <class Codec>
struct Packed {
  template <int kExtent, int kThreads, Major kMajor>
  class Loader {
   public:
    __device__ Loader(const PkOperand& operand, const Window& window)
        : codes_(static_cast<const Part*>(operand.data) +
                 (window.first_row + smem_row()) * (window.row_width / kPartValues) +
                 window.first_value / kPartValues + part()),
          row_parts_(window.row_width / kPartValues),
          mn_(window.mn - smem_row()),
          k_(window.k) {
      if constexpr (kHasScales) {
        scales_ = operand.block_scales +
                  scale_layout::row_offset(window.scale_row, window.row_width / Codec::kBlock) +
                  scale_layout::block_offset(window.first_value / Codec::kBlock);
      }
      fetch(0);
      fetch(1);
    }

    __device__ __forceinline__ void load(uint4* smem_rows, int step) {
      if (step > 1) return;
      const uint32_t scales = fetched_scales(step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pass = 2 * step + i / 2;
        *chunk_after(smem_rows + swizzled(smem_row(), 2 * part()), pass * kPassRows, i % 2) =
            Codec::decode_word(codes_of_[pass].words[i % 2], bf16x2::broadcast(scales, i / 2));
      }
      fetch(step);
    }

   private:
    static constexpr int kParts = 4, kPartValues = kSmemRowValues / kParts, kPassRows = kThreads / kParts;
    static constexpr bool kHasScales = Codec::kBlock > 0;
    static_assert(kMajor == Major::kK && kExtent == kThreads);

    struct alignas(2 * sizeof(typename Codec::Word)) Part {
      typename Codec::Word words[2];
    };
    using StageScales = std::conditional_t<2 * Codec::kBlock == kSmemRowValues, uint16_t, uint32_t>;

    static __device__ int smem_row() { return threadIdx.x / kParts; }
    static __device__ int part() { return threadIdx.x % kParts; }

    // The scales of this step's two rows, as a BF16 pair. Each of the four lanes has fetched all the scales
    // of one row.
    __device__ __forceinline__ uint32_t fetched_scales(int step) const {
      uint32_t scales = Codec::decode_scales(0);
      if constexpr (kHasScales) {
        const auto of_pass = [&](int pass) { return __shfl_sync(kWholeWarp, row_scales_, pass, kParts); };
        const uint32_t bytes = __byte_perm(of_pass(2 * step), of_pass(2 * step + 1),
                                           0x40 + 0x11 * (part() * kPartValues / Codec::kBlock));
        scales = Codec::decode_scales(bytes);
        if constexpr (sizeof(StageScales) == 2)
          scales = __byte_perm(scales, Codec::decode_scales(bytes >> 8), 0x5410);
      }
      // Past the end of K, the scales are padding and the codes are left from an earlier stage. A scale of
      // zero cancels both.
      return k_ + kStageK > part() * kPartValues ? scales : 0;
    }

    // Rows past the end are not read, since their results are never stored.
    __device__ __forceinline__ void fetch(int step) {
#pragma unroll
      for (int pass = 2 * step; pass < 2 * step + 2; ++pass) {
        if (k_ > part() * kPartValues && pass * kPassRows < mn_)
          codes_of_[pass] = codes_[pass * kPassRows * row_parts_];
      }
      if (step == 0) return;
      codes_ += kParts;
      if constexpr (kHasScales) {
        // Thread i's word in the tile of scales belongs to one of its own four rows.
        if (k_ > 0)
          row_scales_ =
              __ldg(reinterpret_cast<const StageScales*>(scales_ + threadIdx.x * scale_layout::kTileBlocks));
        scales_ += sizeof(StageScales);
        if (sizeof(StageScales) == scale_layout::kTileBlocks ||
            reinterpret_cast<uintptr_t>(scales_) % scale_layout::kTileBlocks == 0) {
          scales_ += scale_layout::kTileBytes - scale_layout::kTileBlocks;
        }
      }
      k_ -= kStageK;
    }

    // The addresses and the extents that are left, from the first stage that has not been fetched.
    const Part* codes_;
    const uint8_t* scales_;
    int row_parts_;
    int mn_;
    int k_;
    Part codes_of_[kParts] = {};
    uint32_t row_scales_ = 0;
  };
};

}  // namespace prime_kernels::gemm::sm80
