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

// Four lanes share a line, so that they read it together, and each thread has a part of four lines. It
// decodes two of those in a step, then fetches the same two of the stage after.
template <class Codec>
struct Packed {
  template <int kExtent, int kThreads, Major kMajor>
  class Loader {
   public:
    __device__ Loader(const PkOperand& operand, const Window& window)
        : codes_(static_cast<const Part*>(operand.data) +
                 (window.first_line + line()) * (window.line_width / kPartValues) +
                 window.first_value / kPartValues + part()),
          line_parts_(window.line_width / kPartValues),
          outer_(window.outer - line()),
          depth_(window.depth) {
      if constexpr (kHasScales) {
        scales_ = operand.block_scales +
                  scale_layout::row_offset(window.scale_row, window.line_width / Codec::kBlock) +
                  scale_layout::block_offset(window.first_value / Codec::kBlock);
      }
      fetch(0);
      fetch(1);
    }

    __device__ __forceinline__ void load(uint4* lines, int step) {
      if (step > 1) return;
      const uint32_t scales = fetched_scales(step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pass = 2 * step + i / 2;
        *chunk_after(lines + swizzled(line(), 2 * part()), pass * kPassLines, i % 2) =
            Codec::decode_word(codes_of_[pass].words[i % 2], bf16x2::broadcast(scales, i / 2));
      }
      fetch(step);
    }

   private:
    static constexpr int kParts = 4, kPartValues = kLineValues / kParts, kPassLines = kThreads / kParts;
    static constexpr bool kHasScales = Codec::kBlock > 0;
    static_assert(kMajor == Major::kDepth && kExtent == kThreads);

    struct alignas(2 * sizeof(typename Codec::Word)) Part {
      typename Codec::Word words[2];
    };
    using StageScales = std::conditional_t<2 * Codec::kBlock == kLineValues, uint16_t, uint32_t>;

    static __device__ int line() { return threadIdx.x / kParts; }
    static __device__ int part() { return threadIdx.x % kParts; }

    // A pair: those of the step's two lines. Each of the four lanes has fetched all the scales of one line.
    __device__ __forceinline__ uint32_t fetched_scales(int step) const {
      uint32_t scales = Codec::decode_scales(0);
      if constexpr (kHasScales) {
        const auto of_pass = [&](int pass) { return __shfl_sync(kWholeWarp, scales_of_line_, pass, kParts); };
        const uint32_t bytes = __byte_perm(of_pass(2 * step), of_pass(2 * step + 1),
                                           0x40 + 0x11 * (part() * kPartValues / Codec::kBlock));
        scales = Codec::decode_scales(bytes);
        if constexpr (sizeof(StageScales) == 2)
          scales = __byte_perm(scales, Codec::decode_scales(bytes >> 8), 0x5410);
      }
      // Past the depth the scales are padding, which may hold anything, and the codes are an earlier stage's.
      return depth_ + kStageDepth > part() * kPartValues ? scales : 0;
    }

    // Lines past the end are not read. Their sums are never stored.
    __device__ __forceinline__ void fetch(int step) {
#pragma unroll
      for (int pass = 2 * step; pass < 2 * step + 2; ++pass) {
        if (depth_ > part() * kPartValues && pass * kPassLines < outer_)
          codes_of_[pass] = codes_[pass * kPassLines * line_parts_];
      }
      if (step == 0) return;
      codes_ += kParts;
      if constexpr (kHasScales) {
        // A tile of scales has its lines in the order of the threads.
        if (depth_ > 0)
          scales_of_line_ =
              __ldg(reinterpret_cast<const StageScales*>(scales_ + threadIdx.x * scale_layout::kTileBlocks));
        scales_ += sizeof(StageScales);
        if (sizeof(StageScales) == scale_layout::kTileBlocks ||
            reinterpret_cast<uintptr_t>(scales_) % scale_layout::kTileBlocks == 0) {
          scales_ += scale_layout::kTileBytes - scale_layout::kTileBlocks;
        }
      }
      depth_ -= kStageDepth;
    }

    // All from the first stage that is not fetched yet.
    const Part* codes_;
    const uint8_t* scales_;
    int line_parts_;
    int outer_;
    int depth_;
    Part codes_of_[kParts] = {};
    uint32_t scales_of_line_ = 0;
  };
};

}  // namespace prime_kernels::gemm::sm80
