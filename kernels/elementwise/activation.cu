// An activation on its own, for products that do not fuse it.
#include "elementwise/activation.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int THREADS = 256;

// A block's row of x, which is [gates, ups] if gated.
template <class T, int ACTIVATION>
struct Activated {
  const T* x;
  int size;
  bool gated;

  DEVICE int width() const { return gated ? 2 * size : size; }
  DEVICE const T* begin() const { return x + int64_t(blockIdx.x) * width(); }

  DEVICE Vec8<T> operator()(int at) const {
    Vec8<T> values = Vec8<T>::load(begin() + at), up = gated ? Vec8<T>::load(begin() + size + at) : Vec8<T>{};
#pragma unroll
    for (int i = 0; i < 8; i++) values.set(i, __fmul_rn(apply(ACTIVATION, values[i]), gated ? up[i] : 1));
    return values;
  }
};

template <class T, class Row>
__global__ void activate_rows(T* out, Row row) {
  pdl_launch_dependents();
  pdl_wait();
  int at = (blockIdx.y * THREADS + threadIdx.x) * 8;
  if (at < row.size) row(at).store(out + int64_t(blockIdx.x) * row.size + at);
}

template <class Row>
__global__ void __launch_bounds__(1024)
    activate_to_fp8(uint8_t* out, int64_t out_stride, Row row, float fixed) {
  pdl_launch_dependents();
  pdl_wait();
  for (int at = threadIdx.x * 32; at < row.width(); at += blockDim.x * 32) prefetch(row.begin() + at);
  quantize_row(out + blockIdx.x * out_stride, row.size, fixed, row);
}

// If out is bytes, it is quantized.
void activate(Tensor out, Tensor x, int activation, bool gated, double fp8_scale) {
  int size = x.size(1) / (1 + gated);
  REQUIRE(size % 8 == 0 && x.is_contiguous()) << "An activation has size " << size << ".";
  with_half_type(x, [&]<class T>(T) {
    with_constant<SILU, GELU, GELU_TANH, RELU>(activation, [&](auto kind) {
      using Row = Activated<T, kind>;
      Row row = {data<T>(x), size, gated};
      if (out.dtype().bits == 8)
        return launch(activate_to_fp8<Row>, x, launch_quantizing(out, size), data<uint8_t>(out),
                      out.stride(0), row, fp8_scale);
      Launch how = {.grid = dim3(x.size(0), ceil_div(size, THREADS * 8)), .block = THREADS, .pdl = true};
      launch(activate_rows<T, Row>, x, how, data<T>(out), row);
    });
  });
}

}  // namespace

EXPORT(activate);
