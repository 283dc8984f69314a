// Quantizes rows to FP8, where the kernel that made them did not hold a whole row. A block a row.
#include "fp8.cuh"

namespace {

template <class T>
__global__ void __launch_bounds__(1024)
    quantize_rows(uint8_t* out, int64_t out_stride, const T* x, int64_t x_stride, int size, float fixed) {
  allow_next();
  out += blockIdx.x * out_stride, x += blockIdx.x * x_stride;
  await_previous();
  float greatest = 0;
#pragma unroll 4
  for (int at = threadIdx.x * 8; at < size; at += blockDim.x * 8)
    greatest = greatest_size(Eight<T>::load(x + at), greatest);
  float scale = choose_scale(out, size, fixed, greatest);
#pragma unroll 4
  for (int at = threadIdx.x * 8; at < size; at += blockDim.x * 8)
    store_fp8(out + at, Eight<T>::load(x + at), scale);
}

void quantize(Tensor out, Tensor x, double fixed_scale) {
  int size = x.size(1);
  REQUIRE(size % 8 == 0 && x.stride(1) == 1);
  Launch how = {.grid = x.size(0), .block = std::min(round_up(ceil_div(size, 32), 32), 1024), .early = true};
  with_half_type(x, [&]<class T>(T) {
    launch(quantize_rows<T>, x, how, data<uint8_t>(out), out.stride(0), data<T>(x), x.stride(0), size,
           fixed_scale);
  });
}

}  // namespace

EXPORT(quantize);
