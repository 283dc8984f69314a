// RMSNorm over groups of a row, with a SiLU gate after it or before it. A thread takes eight numbers.
#include <bit>

#include "elementwise/activation.cuh"

namespace {

constexpr int THREADS = 256;

// A group has a power of two of threads, of which the last may have no numbers.
template <class T>
__global__ void gated_norm_kernel(T* x, const T* gates, int64_t gate_stride, const T* weight, int size,
                                  int group, int group_threads, float eps, bool gate_first) {
  __shared__ float of_warps[THREADS / 32];
  pdl_launch_dependents();
  int thread = blockIdx.y * THREADS + threadIdx.x, offset = thread % group_threads * 8,
      at = thread / group_threads * group + offset;
  bool valid = at < size && offset < group;
  Vec8<T> weights = valid ? Vec8<T>::load(weight + at) : Vec8<T>{};
  x += int64_t(blockIdx.x) * size + at;
  pdl_wait();
  Vec8<T> values = valid ? Vec8<T>::load(x) : Vec8<T>{};
  Vec8<T> gate = valid ? Vec8<T>::load(gates + blockIdx.x * gate_stride + at) : Vec8<T>{};
  float gated[8], squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    gated[i] = apply(SILU, gate[i], values[i]);
    squares += gate_first ? gated[i] * gated[i] : values[i] * values[i];
  }
  for (int lanes = 1; lanes < min(group_threads, 32); lanes *= 2)
    squares += __shfl_xor_sync(FULL_MASK, squares, lanes);
  if (group_threads > 32) {
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (int warp = 0; warp < group_threads / 32; warp++)
      squares += of_warps[(threadIdx.x & -group_threads) / 32 + warp];
  }
  float scale = rsqrtf(squares / group + eps);
#pragma unroll
  for (int i = 0; i < 8; i++) values.set(i, gated[i] * scale * weights[i]);
  if (valid) values.store(x);
}

// In place.
void gated_norm(Tensor x, Tensor gates, Tensor weight, int group, double eps, bool gate_first) {
  REQUIRE(group % 8 == 0 && group <= 8 * THREADS && x.is_contiguous() && gates.stride(0) % 8 == 0);
  int size = x.size(1), group_threads = std::bit_ceil(unsigned(group / 8));
  Launch how = {.grid = dim3(x.size(0), ceil_div(size / group * group_threads, THREADS)),
                .block = THREADS,
                .pdl = true};
  with_half_type(x, [&]<class T>(T) {
    launch(gated_norm_kernel<T>, x, how, data<T>(x), data<T>(gates), gates.stride(0), data<T>(weight), size,
           group, group_threads, eps, gate_first);
  });
}

}  // namespace

EXPORT(gated_norm);
