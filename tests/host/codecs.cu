// A user's own kernel, built with nothing but get_include(). On a GPU it prints what it decodes.
#include <cstdio>
#include <prime_kernels/bf16x2.cuh>
#include <prime_kernels/e2m1.cuh>
#include <prime_kernels/e4m3.cuh>
#include <prime_kernels/e5m2.cuh>
#include <prime_kernels/e8m0.cuh>
#include <prime_kernels/scale_layout.cuh>

using namespace prime_kernels;

__global__ void round_trip(float value, float* out) {
  const float values[8] = {value};
  uint32_t pairs[4];
  e2m1::decode(e2m1::encode(values), pairs);
  out[0] = bf16x2::low(bf16x2::multiply(pairs[0], bf16x2::power_of_two(-e2m1::kDecodeExponent)));
  out[1] = bf16x2::low(e4m3::to_bf16_pair(e4m3::encode_pair(value, 0)));
  out[2] = bf16x2::low(e5m2::to_bf16_pair(e5m2::encode_pair(value, 0)));
  out[3] = e8m0::decode(e8m0::for_largest(__float_as_uint(value)));
}

int main(int count, char**) {
  printf("%d\n", int(scale_layout::row_offset(161, 6) + scale_layout::block_offset(5)));
  if (count == 1) return 0;
  float *out, got[4];
  if (cudaMalloc(&out, sizeof(got))) return 1;
  round_trip<<<1, 1>>>(2.7f, out);
  if (cudaGetLastError() || cudaMemcpy(got, out, sizeof(got), cudaMemcpyDeviceToHost)) return 1;
  for (float value : got) printf("%.9g\n", value);
}
