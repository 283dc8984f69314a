// Sums the weighted results of a token's experts, in the order of its choices. A thread takes eight numbers.
#include "common/common.cuh"

namespace {

constexpr int THREADS = 64, AHEAD = 11;

template <class T>
__global__ void combine_rows(T* out, const T* results, const int* rows, const float* weights, int size,
                             int choices) {
  pdl_launch_dependents();
  int64_t token = blockIdx.x, at = (blockIdx.y * THREADS + threadIdx.x) * 8;
  int own = token * choices + min(int(threadIdx.x % 32), choices - 1);
  // A grouped GEMM lets us start only after its own wait, so dispatch has ended.
  int row = __ldcg(rows + own);
  float weight = __ldcg(weights + own), acc[8] = {};
  pdl_wait();
  for (int first = 0; first < choices; first += AHEAD) {
    uint4 words[AHEAD];
#pragma unroll
    for (int c = 0; c < AHEAD; c++) {
      int64_t from = __shfl_sync(FULL_MASK, row, first + c);
      words[c] = load_if<uint4>(first + c < choices && at < size, results + from * size + at);
    }
#pragma unroll
    for (int c = 0; c < AHEAD; c++) {
      float scale = __shfl_sync(FULL_MASK, weight, first + c);
      for (int i = 0; i < 8; i++) acc[i] += scale * reinterpret_cast<Vec8<T>&>(words[c])[i];
    }
  }
  Vec8<T> sum;
  for (int i = 0; i < 8; i++) sum.set(i, acc[i]);
  if (at < size) sum.store(out + token * size + at);
}

void combine(Tensor out, Tensor results, Tensor rows, Tensor weights) {
  REQUIRE(out.size(1) % 8 == 0);
  Launch how = {.grid = dim3(out.size(0), ceil_div(out.size(1), 8 * THREADS)), .block = THREADS, .pdl = true};
  with_half_type(out, [&]<class T>(T) {
    launch(combine_rows<T>, out, how, data<T>(out), data<T>(results), data<int>(rows), data<float>(weights),
           out.size(1), rows.size(1));
  });
}

}  // namespace

EXPORT(combine);
