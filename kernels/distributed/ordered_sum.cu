// Sums some tensors in float32, from the first to the last. A thread takes eight numbers.
#include "common/common.cuh"

namespace {

constexpr int THREADS = 256;

template <class T>
__global__ void sum_parts(T* out, const T* parts, int count, int64_t size) {
  pdl_launch_dependents();
  int64_t at = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * 8;
  if (at >= size) return;
  float acc[8] = {};
  for (int part = 0; part < count; part++) {
    Vec8<T> values = Vec8<T>::load(parts + part * size + at);
    for (int i = 0; i < 8; i++) acc[i] += values[i];
  }
  Vec8<T> result;
  for (int i = 0; i < 8; i++) result.set(i, acc[i]);
  result.store(out + at);
}

void ordered_sum(Tensor out, Tensor parts) {
  REQUIRE(out.numel() % 8 == 0 && parts.is_contiguous());
  with_half_type(out, [&]<class T>(T) {
    launch(sum_parts<T>, out, {.grid = ceil_div(out.numel() / 8, THREADS), .block = THREADS}, data<T>(out),
           data<T>(parts), parts.size(0), out.numel());
  });
}

}  // namespace

EXPORT(ordered_sum);
