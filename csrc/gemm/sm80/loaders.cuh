// A loader brings one operand of a tile into shared memory as BF16, a stage at a time. `load(lines,
// step)` is called once for each step, so a loader can spread its work between the tensor-core instructions.
// Whatever lies outside the operand becomes zero.
#pragma once

#include <type_traits>

#include "gemm/window.cuh"

namespace prime_kernels::gemm::sm80 {

template <int kExtent, int kThreads, Major kMajor>
class Bf16Loader {
 public:
  __device__ Bf16Loader(const PkOperand& operand, const Window& window)
      : source_(static_cast<const uint16_t*>(operand.data) +
                (window.first_line + line()) * window.line_width + window.first_value +
                chunk() * kChunkValues),
        line_width_(window.line_width),
        outer_(window.outer - (kDepthMajor ? line() : chunk() * kChunkValues)),
        depth_(window.depth - (kDepthMajor ? chunk() * kChunkValues : line())) {}

  __device__ __forceinline__ void load(uint4* lines, int step) {
    if (step != 0) return;
#pragma unroll
    for (int first = 0; first < kExtent; first += kThreads / kLineChunks) {
      const int outer = kDepthMajor ? first : first / kBoxLines * kLineValues;
      const int depth = kDepthMajor ? 0 : first % kBoxLines;
      const uint16_t* source =
          source_ + (kDepthMajor ? int64_t(outer) * line_width_ : depth * line_width_ + outer);
      copy_or_zero(lines + first * kLineChunks + swizzled(line(), chunk()), source,
                   outer < outer_ && depth < depth_);
    }
    source_ += kStageDepth * (kDepthMajor ? 1 : line_width_);
    depth_ -= kStageDepth;
  }

 private:
  static constexpr bool kDepthMajor = kMajor == Major::kDepth;

  static __device__ int line() { return threadIdx.x / kLineChunks; }
  static __device__ int chunk() { return threadIdx.x % kLineChunks; }

  // All from this thread's first chunk of the next stage.
  const uint16_t* source_;
  int line_width_;
  int outer_;
  int depth_;
};

// Each thread owns a line. It decodes half of it in a step, then fetches that half of the stage after.
template <class Codec>
struct Packed {
  template <int kExtent, int kThreads, Major kMajor>
  class Loader {
   public:
    __device__ Loader(const PkOperand& operand, const Window& window)
        : halves_(ceil_div(window.depth, kHalfValues)) {
      // Lines past the end repeat the last one. Their sums are never stored.
      const int source = min(int(threadIdx.x), window.outer - 1);
      codes_ = static_cast<const Half*>(operand.data) +
               (window.first_line + source) * (window.line_width / kHalfValues) +
               window.first_value / kHalfValues;
      if constexpr (Codec::kBlock > 0) {
        scales_ = operand.block_scales +
                  scale_layout::row_offset(window.scale_row + source, window.line_width / Codec::kBlock) +
                  scale_layout::block_offset(window.first_value / Codec::kBlock);
      }
      fetch(0);
      fetch(1);
    }

    __device__ __forceinline__ void load(uint4* lines, int half) {
      if (half > 1) return;
      // Past the depth the scales are padding, which may hold anything.
      const uint32_t scales =
          halves_ > -2 ? Codec::decode_scales(fetched_scales_ >> 4 * sizeof(StageScales) * half) : 0;
      // Each chunk's address comes from this one. Kept apart, they would take a register each.
      const uint32_t first_chunk = shared_address(lines + swizzled(threadIdx.x, 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *static_cast<uint4*>(__cvta_shared_to_generic(first_chunk ^ (4 * half + i) * sizeof(uint4))) =
            Codec::decode_word(fetched_codes_[half].words[i], bf16x2::broadcast(scales, i / 2));
      }
      fetch(half);
    }

   private:
    static constexpr int kHalfValues = kLineValues / 2;
    static_assert(kMajor == Major::kDepth && kExtent == kThreads);

    struct alignas(16) Half {
      typename Codec::Word words[4];
    };
    using StageScales = std::conditional_t<Codec::kBlock == kHalfValues, uint16_t, uint32_t>;

    __device__ __forceinline__ void fetch(int half) {
      if (halves_ > 0) fetched_codes_[half] = *codes_;
      ++codes_;
      if (Codec::kBlock > 0 && half == 1) {
        if (halves_ >= 0) fetched_scales_ = __ldg(reinterpret_cast<const StageScales*>(scales_));
        scales_ += sizeof(StageScales);
        if (sizeof(StageScales) == scale_layout::kTileBlocks ||
            reinterpret_cast<uintptr_t>(scales_) % scale_layout::kTileBlocks == 0) {
          scales_ += scale_layout::kTileBytes - scale_layout::kTileBlocks;
        }
      }
      --halves_;
    }

    // Not fetched yet. It keeps falling past the end.
    int halves_;
    const Half* codes_;
    const uint8_t* scales_;
    Half fetched_codes_[2] = {};
    uint32_t fetched_scales_ = 0;
  };
};

}  // namespace prime_kernels::gemm::sm80
