// Runs one AdamW step on many tensors, reading and writing each value once. A warp takes a span of 128 values
// at a time, so that the kernel can also write the new weights in MXFP8. src/cpu/adamw.rs does the same on
// the CPU.
#include "common/amax.cuh"
#include "common/launch.cuh"
#include "common/values.cuh"
#include "dense/adamw_arithmetic.cuh"
#include "quantize/mxfp8_slabs.cuh"

namespace prime_kernels::dense {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS, kWarps = kThreads / kWarpSize;
constexpr int kRun = mxfp8::kSpan / kWarpSize;
constexpr int kSpansPerWarp = PK_ADAMW_BLOCK_SPANS / kWarps;

static_assert(PK_ADAMW_BLOCK_SPANS == mxfp8::kSlabRows);

// Locates a lane's four values. They start at element `index`, and elements from `end` on do not exist.
struct Place {
  int64_t index, end;
};

// The 32 spans that a thread block updates. They are consecutive in memory, unless the tensor has an MXFP8
// copy. Then they form one slab, the same 128 columns of 32 rows, so that they can be rebased together.
struct Spans {
  int64_t first;
  int stride = mxfp8::kSpan, count = PK_ADAMW_BLOCK_SPANS, length = mxfp8::kSpan;
  int64_t scales = 0;

  __device__ Spans(const PkAdamWTensor& tensor, uint32_t block) {
    first = int64_t(block) * count * stride;
    if (!tensor.block_scales) return;
    const uint32_t across = ceil_div(tensor.width, mxfp8::kSpan), down = ceil_div(tensor.rows, count);
    const uint32_t matrix = block / across / down, row = block / across % down * count,
                   column = block % across * mxfp8::kSpan;
    first = int64_t(matrix * tensor.rows + row) * tensor.width + column;
    scales = scale_layout::row_offset(matrix * scale_layout::padded_rows(tensor.rows) + row,
                                      tensor.width / mxfp8::kBlock) +
             scale_layout::block_offset(column / mxfp8::kBlock);
    stride = tensor.width, count = tensor.rows - row, length = tensor.width - column;
  }

  __device__ Place place(const PkAdamWTensor& tensor, int span) const {
    const int offset = lane_index() * kRun;
    return {first + (span * stride + offset), span < count && offset < length ? tensor.count : 0};
  }
};

// Updates a lane's four values. kRagged is for the end of a tensor, where only some of the four may exist.
// Without it, a lane must have all four values or none.
template <class Arithmetic, PkFloat kWeight, PkFloat kGradient, PkFloat kMoment, bool kRagged>
class Update {
 public:
  __device__ __forceinline__ void load(const PkAdamWTensor& tensor, const Place& place) {
    read(weight_, tensor.weight, place), read(gradient_, tensor.gradient, place);
    read(mean_, tensor.mean, place), read(square_, tensor.square, place);
  }

  __device__ __forceinline__ void apply(const PkAdamWTensor& tensor, const Place& place,
                                        const PkAdamWOptions& options, const Arithmetic& arithmetic,
                                        Amax& amax) {
    float weights[kRun], means[kRun], squares[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float gradient = gradient_[i] * options.gradient_sign;
      means[i] = Arithmetic::mean(options, mean_[i], gradient);
      squares[i] = Arithmetic::square(options, square_[i], gradient);
    }
    write(arithmetic.template round<kMoment>(means, Role::kMean, place.index), tensor.mean, place);
    write(arithmetic.template round<kMoment>(squares, Role::kSquare, place.index), tensor.square, place);
    if (tensor.largest_square) {
      read(square_, tensor.largest_square, place);
#pragma unroll
      for (int i = 0; i < kRun; ++i) squares[i] = square_[i] > squares[i] ? square_[i] : squares[i];
      write(arithmetic.template round<kMoment>(squares, Role::kSquare, place.index), tensor.largest_square,
            place);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      weights[i] = arithmetic.weight(options, weight_[i], means[i], squares[i]);
      // Values past the end must stay zero for the quantized copy. With an epsilon of zero, they would be
      // NaN.
      if (place.index + (kRagged ? i : 0) >= place.end) weights[i] = 0.f;
    }
    weight_ = arithmetic.template round<kWeight>(weights, Role::kWeight, place.index);
    write(weight_, tensor.weight, place);
    if (tensor.codes && !tensor.block_scales) copy_to_fp8(tensor, place, amax);
  }

  // Returns the new weights in BF16, so that the MXFP8 copy matches what a quantizer would make of them.
  __device__ __forceinline__ uint2 rounded() const {
    const auto values = Values<PK_FLOAT_BF16, kRun>::round({weight_[0], weight_[1], weight_[2], weight_[3]});
    return {values.words[0], values.words[1]};
  }

 private:
  using Weights = Values<kWeight, kRun>;
  using Moments = Values<kMoment, kRun>;
  using Codes = Values<PK_FLOAT_E4M3, kRun>;

  template <class Run>
  static __device__ __forceinline__ void read(Run& run, const void* tensor, const Place& place) {
    if constexpr (kRagged) {
      run = Run::load_before(tensor, place.index, place.end);
    } else {
      run = place.index < place.end ? Run::load(tensor, place.index) : Run{};
    }
  }

  template <class Run>
  static __device__ __forceinline__ void write(const Run& run, void* tensor, const Place& place) {
    if constexpr (kRagged) {
      run.store_before(tensor, place.index, place.end);
    } else if (place.index < place.end) {
      run.store(tensor, place.index);
    }
  }

  __device__ __forceinline__ void copy_to_fp8(const PkAdamWTensor& tensor, const Place& place,
                                              Amax& amax) const {
    const float scale = __frcp_rn(*tensor.scale);
    float scaled[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      amax.include(weight_[i]);
      scaled[i] = __fmul_rn(weight_[i], scale);
    }
    write(Codes::round(scaled), tensor.codes, place);
  }

  Weights weight_;
  Values<kGradient, kRun> gradient_;
  Moments mean_, square_;
};

// Writes the slab's MXFP8 copy. The slab passes through shared memory, so that each lane gets a whole block.
// The whole thread block must call this.
template <class Update>
__device__ __forceinline__ void copy_to_mxfp8(const PkAdamWTensor& tensor, const Spans& spans,
                                              const Update (&updates)[kSpansPerWarp]) {
  using namespace mxfp8;
  __shared__ uint4 slab[kSlabRows][kSpanChunks];
  __shared__ SlabTop top;
#pragma unroll
  for (int i = 0; i < kSpansPerWarp; ++i) {
    const int row = threadIdx.x / kWarpSize * kSpansPerWarp + i;
    reinterpret_cast<uint2*>(&slab[row][swizzled_chunk(row, lane_index() / 2)])[lane_index() % 2] =
        updates[i].rounded();
  }
  __syncthreads();
  if (threadIdx.x >= kSlabThreads) return;
  const int row = threadIdx.x / kSpanBlocks, blocks = row < spans.count ? spans.length / kBlock : 0;
  Block block;
  block.read_row(row, [&](int slab_row, int chunk) { return &slab[slab_row][chunk]; });
  const BlockQuantizer quantizer(block, true);
  const BlockCodes codes =
      quantizer.in_slab(top.find(quantizer.scale(), 0, 0), own_block() < blocks, PK_REBASE_LOSSLESS);
  const SpanTarget target{static_cast<uint8_t*>(tensor.codes) + spans.first,
                          tensor.block_scales + spans.scales, spans.stride};
  target.store_codes(row, codes, blocks);
  if (own_block() < blocks) target.store_scale(row, codes.scale);
}

template <class Arithmetic, class Update, int kSpans>
__device__ __forceinline__ void update_spans(const PkAdamWTensor& tensor, const PkAdamWOptions& options,
                                             const Spans& spans, int first, Amax& amax) {
  Update updates[kSpans];
#pragma unroll
  for (int i = 0; i < kSpans; ++i) updates[i].load(tensor, spans.place(tensor, first + i));
  const Arithmetic arithmetic(options, tensor);
#pragma unroll
  for (int i = 0; i < kSpans; ++i)
    updates[i].apply(tensor, spans.place(tensor, first + i), options, arithmetic, amax);
  // The ragged path, which takes one span at a time, needs no code for an MXFP8 copy. A tensor with such a
  // copy has rows of whole blocks, so it is never ragged.
  if constexpr (kSpans == kSpansPerWarp) {
    if (tensor.block_scales) copy_to_mxfp8(tensor, spans, updates);
  }
}

// If all tensors have 16-bit values, an SM needs four thread blocks to keep enough bytes in flight. That is
// the value of mxfp8::kResidentBlocks, on GPUs that have the registers for it.
template <PkFloat... kTypes>
constexpr int kResidentBlocks = ((kFloatBytes<kTypes> == 2) && ...) ? mxfp8::kResidentBlocks : 2;

template <class Arithmetic, PkFloat kWeight, PkFloat kGradient, PkFloat kMoment>
__global__ __launch_bounds__(kThreads, (kResidentBlocks<kWeight, kGradient, kMoment>)) void adamw(
    const __grid_constant__ PkAdamW job) {
  // Finds this thread block's tensor by binary search.
  int index = 0;
  for (int span = job.tensor_count; span > 1; span -= span / 2) {
    if (job.first_blocks[index + span / 2] <= blockIdx.x) index += span / 2;
  }
  const PkAdamWTensor& tensor = job.tensors[index];
  const Spans spans(tensor, blockIdx.x - job.first_blocks[index]);
  const int first = warp_index() * kSpansPerWarp;
  Amax amax;
  if (tensor.count % kRun == 0 || spans.first + (first + kSpansPerWarp) * mxfp8::kSpan <= tensor.count) {
    update_spans<Arithmetic, Update<Arithmetic, kWeight, kGradient, kMoment, false>, kSpansPerWarp>(
        tensor, job.options, spans, first, amax);
  } else {
#pragma unroll 1
    for (int i = 0; i < kSpansPerWarp; ++i)
      update_spans<Arithmetic, Update<Arithmetic, kWeight, kGradient, kMoment, true>, 1>(
          tensor, job.options, spans, first + i, amax);
  }
  amax.add_to(tensor.amax);
}

template <class Arithmetic, PkFloat... kWeights>
cudaError_t launch_adamw(const PkAdamW& job, int32_t grid, void* stream) {
  return dispatch<kWeights...>(job.weight_type, [&]<PkFloat kWeight>() {
    return dispatch<false, true>(job.gradient_type != kWeight, [&]<bool kWiderGradient>() {
      return dispatch<PK_FLOAT_BF16, PK_FLOAT_FP32>(job.moment_type, [&]<PkFloat kMoment>() {
        constexpr PkFloat kGradient = kWiderGradient ? PK_FLOAT_FP32 : kWeight;
        return launch<adamw<Arithmetic, kWeight, kGradient, kMoment>>({grid, kThreads}, stream, job);
      });
    });
  });
}

}  // namespace
}  // namespace prime_kernels::dense

int pk_adamw(const PkAdamW* job, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::dense;
  if (job->rounds_stochastically) return launch_adamw<Stochastic, PK_WIDE_FLOATS>(*job, grid, stream);
  return launch_adamw<Nearest, PK_WIDE_FLOATS>(*job, grid, stream);
}
