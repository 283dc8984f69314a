// Quantizes rows to FP8, where something else needs them unquantized too. A block a row.
#include "elementwise/fp8.cuh"

namespace {

template <class T>
__global__ void __launch_bounds__(1024)
    quantize_rows(uint8_t* out, int64_t out_stride, const T* x, int64_t x_stride, int size, float fixed) {
  pdl_launch_dependents();
  pdl_wait();
  quantize_row(out + blockIdx.x * out_stride, size, fixed,
               [&](int at) { return Vec8<T>::load(x + blockIdx.x * x_stride + at); });
}

void quantize(Tensor out, Tensor x, double fixed_scale) {
  int size = x.size(1);
  REQUIRE(size % 8 == 0 && x.stride(1) == 1);
  with_half_type(x, [&]<class T>(T) {
    launch(quantize_rows<T>, x, launch_quantizing(out, size), data<uint8_t>(out), out.stride(0), data<T>(x),
           x.stride(0), size, fixed_scale);
  });
}

}  // namespace

EXPORT(quantize);
