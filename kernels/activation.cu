// An activation on its own, for products that do not fuse it.
#include "activation.cuh"

namespace {

constexpr int THREADS = 256;

template <class T>
__global__ void activate_rows(T* out, const T* x, int size, bool gated, int activation) {
  allow_next();
  await_previous();
  int at = (blockIdx.y * THREADS + threadIdx.x) * 8;
  if (at >= size) return;
  x += int64_t(blockIdx.x) * (gated ? 2 * size : size) + at;
  Eight<T> values = Eight<T>::load(x), up = gated ? Eight<T>::load(x + size) : Eight<T>{};
#pragma unroll
  for (int i = 0; i < 8; i++) values.set(i, __fmul_rn(apply(activation, values[i]), gated ? up[i] : 1));
  values.store(out + int64_t(blockIdx.x) * size + at);
}

// Gated if x is twice as wide as out.
void activate(Tensor out, Tensor x, int activation) {
  int size = out.size(1);
  REQUIRE(size % 8 == 0 && x.is_contiguous()) << "An activation has size " << size << ".";
  Launch how = {.grid = dim3(x.size(0), ceil_div(size, THREADS * 8)), .block = THREADS, .early = true};
  with_half_type(x, [&]<class T>(T) {
    launch(activate_rows<T>, x, how, data<T>(out), data<T>(x), size, x.size(1) != size, activation);
  });
}

}  // namespace

EXPORT(activate);
