// One AdamW step on many tensors, each value read and written once. A warp takes a span of 128 values at a
// time, so it can also write them in MXFP8. src/cpu/adamw.rs does the same on the CPU.
#include "common/amax.cuh"
#include "common/launch.cuh"
#include "common/values.cuh"
#include "quantize/mxfp8_blocks.cuh"

namespace prime_kernels::dense {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS, kWarps = kThreads / kWarpSize;
constexpr int kRun = mxfp8::kSpan / kWarpSize;
constexpr int kSpansPerWarp = PK_ADAMW_BLOCK_SPANS / kWarps;

// The factors of one optimizer step, for one tensor.
struct Rates {
  float decay, step_size, root_correction;

  __device__ Rates(const PkAdamWOptions& options, float step) {
    const float rate = options.rate_tensor ? *options.rate_tensor : options.rate;
    decay = __fmaf_rn(-rate, options.weight_decay, 1.f);
    step_size = rate / expm1f(step * options.log_beta1);
    root_correction = __frsqrt_rn(-expm1f(step * options.log_beta2));
  }
};

// One lane's values of a span. With an MXFP8 copy, each row starts a new span.
struct Place {
  int64_t index, end;
  uint32_t row, column;

  __device__ Place(const PkAdamWTensor& tensor, uint32_t span) {
    if (!tensor.block_scales) {
      index = int64_t(span) * mxfp8::kSpan + lane_index() * kRun, end = tensor.count;
      return;
    }
    const uint32_t row_spans = ceil_div(tensor.width, mxfp8::kSpan);
    row = span / row_spans, column = span % row_spans * mxfp8::kSpan + lane_index() * kRun;
    index = int64_t(row) * tensor.width + column;
    end = column < tensor.width ? tensor.count : 0;
  }
};

// Unless kRagged, every lane has a whole run of values.
template <PkFloat kWeight, PkFloat kMoment, bool kRagged>
class Update {
 public:
  __device__ __forceinline__ void load(const PkAdamWTensor& tensor, const Place& place) {
    read(weight_, tensor.weight, place), read(gradient_, tensor.gradient, place);
    read(mean_, tensor.mean, place), read(square_, tensor.square, place);
  }

  __device__ __forceinline__ void apply(const PkAdamWTensor& tensor, const Place& place,
                                        const PkAdamWOptions& options, const Rates& rates, Amax& amax) {
    float weights[kRun], means[kRun], squares[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float gradient = gradient_[i] * options.gradient_sign;
      means[i] = __fmaf_rn(options.mean_gain, gradient, __fmaf_rn(-options.mean_gain, mean_[i], mean_[i]));
      squares[i] = __fmaf_rn(options.square_gain * gradient, gradient, options.beta2 * square_[i]);
    }
    write(Moments::round(means), tensor.mean, place), write(Moments::round(squares), tensor.square, place);
    if (tensor.largest_square) {
      read(square_, tensor.largest_square, place);
#pragma unroll
      for (int i = 0; i < kRun; ++i) squares[i] = square_[i] > squares[i] ? square_[i] : squares[i];
      write(Moments::round(squares), tensor.largest_square, place);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float spread = __fmaf_rn(root(squares[i]), rates.root_correction, options.epsilon);
      weights[i] = __fmaf_rn(rates.step_size, __fdividef(means[i], spread), weight_[i] * rates.decay);
      // With an epsilon of zero, padding would be NaN.
      if (place.index + (kRagged ? i : 0) >= place.end) weights[i] = 0.f;
    }
    weight_ = Weights::round(weights);
    write(weight_, tensor.weight, place);
    if (tensor.block_scales) return copy_to_mxfp8(tensor, place);
    if (tensor.codes) copy_to_fp8(tensor, place, amax);
  }

 private:
  using Weights = Values<kWeight, kRun>;
  using Moments = Values<kMoment, kRun>;
  using Codes = Values<PK_FLOAT_E4M3, kRun>;

  // Within an ulp, with no slow path for the zeros and subnormals that moments are full of.
  static __device__ __forceinline__ float root(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }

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

  // Quantizes the weights after rounding them to BF16, which is what the quantizers would be given.
  __device__ __forceinline__ void copy_to_mxfp8(const PkAdamWTensor& tensor, const Place& place) const {
    const auto rounded = Values<PK_FLOAT_BF16, kRun>::round({weight_[0], weight_[1], weight_[2], weight_[3]});
    Codes codes;
    const uint32_t scale = mxfp8::quantize(codes.words, rounded.words, {PK_REBASE_LOSSLESS, true});
    write(codes, tensor.codes, place);
    if (place.index >= place.end || place.column % mxfp8::kBlock != 0) return;
    const uint32_t scale_row =
        place.row / tensor.rows * scale_layout::padded_rows(tensor.rows) + place.row % tensor.rows;
    tensor.block_scales[scale_layout::row_offset(scale_row, tensor.width / mxfp8::kBlock) +
                        scale_layout::block_offset(place.column / mxfp8::kBlock)] = scale;
  }

  Weights weight_, gradient_;
  Moments mean_, square_;
};

template <class Update, int kSpans>
__device__ __forceinline__ void update_spans(const PkAdamWTensor& tensor, const PkAdamWOptions& options,
                                             uint32_t first, Amax& amax) {
  Update updates[kSpans];
#pragma unroll
  for (int i = 0; i < kSpans; ++i) updates[i].load(tensor, {tensor, first + i});
  const Rates rates(options, *tensor.step);
#pragma unroll
  for (int i = 0; i < kSpans; ++i) updates[i].apply(tensor, {tensor, first + i}, options, rates, amax);
}

template <PkFloat kWeight, PkFloat kMoment>
__global__ __launch_bounds__(kThreads, 2) void adamw(const __grid_constant__ PkAdamW job) {
  int own = 0;
  for (int span = job.tensor_count; span > 1; span -= span / 2) {
    if (job.first_blocks[own + span / 2] <= blockIdx.x) own += span / 2;
  }
  const PkAdamWTensor& tensor = job.tensors[own];
  const uint32_t first = ((blockIdx.x - job.first_blocks[own]) * kWarps + warp_index()) * kSpansPerWarp;
  Amax amax;
  if (tensor.count % kRun == 0 || int64_t(first + kSpansPerWarp) * mxfp8::kSpan <= tensor.count) {
    update_spans<Update<kWeight, kMoment, false>, kSpansPerWarp>(tensor, job.options, first, amax);
  } else {
#pragma unroll 1
    for (int i = 0; i < kSpansPerWarp; ++i)
      update_spans<Update<kWeight, kMoment, true>, 1>(tensor, job.options, first + i, amax);
  }
  amax.add_to(tensor.amax);
}

}  // namespace
}  // namespace prime_kernels::dense

int pk_adamw(const PkAdamW* job, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return dispatch<PK_WIDE_FLOATS>(job->weight_type, [&]<PkFloat kWeight>() {
    return dispatch<PK_FLOAT_BF16, PK_FLOAT_FP32>(job->moment_type, [&]<PkFloat kMoment>() {
      return launch<dense::adamw<kWeight, kMoment>>({grid, dense::kThreads}, stream, *job);
    });
  });
}
