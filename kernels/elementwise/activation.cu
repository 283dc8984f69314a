// An activation on its own, for GEMMs that do not fuse it. A thread takes eight numbers of a row.
#include "elementwise/activation.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int THREADS = 256;

// A block's row of f(x), times `up` if there is one.
template <class T, int ACTIVATION>
struct Activated {
  const T *x, *up;
  int64_t x_stride, up_stride;
  int size;

  DEVICE void prefetch_line(int at) const {
    prefetch(x + blockIdx.x * x_stride + at);
    if (up) prefetch(up + blockIdx.x * up_stride + at);
  }

  DEVICE Vec8<T> operator()(int at) const {
    Vec8<T> values = Vec8<T>::load(x + blockIdx.x * x_stride + at);
    Vec8<T> ups = up ? Vec8<T>::load(up + blockIdx.x * up_stride + at) : Vec8<T>{};
#pragma unroll
    for (int i = 0; i < 8; i++) values.set(i, apply(ACTIVATION, values[i], up ? ups[i] : 1));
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
  for (int at = threadIdx.x * 32; at < row.size; at += blockDim.x * 32) row.prefetch_line(at);
  quantize_row(out + blockIdx.x * out_stride, row.size, fixed, row);
}

// If out is bytes, it is quantized.
void activate(Tensor out, Tensor x, OptionalTensor up, int activation, double fp8_scale) {
  int size = x.size(1);
  REQUIRE(size % 8 == 0 && x.stride(0) % 8 == 0 && x.stride(1) == 1)
      << "An activation has size " << size << ".";
  with_half_type(x, [&]<class T>(T) {
    with_constant<SILU, GELU, GELU_TANH, RELU, RELU2, SIGMOID, SWIGLU_OAI>(activation, [&](auto kind) {
      using Row = Activated<T, kind>;
      Row row = {data<T>(x), data<T>(up), x.stride(0), up.has_value() ? up.value().stride(0) : 0, size};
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
