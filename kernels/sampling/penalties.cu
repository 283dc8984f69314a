// Changes logits in place. A block takes one span of one row's vocabulary.
#include "common/common.cuh"

namespace {

constexpr int SPAN = 8192, THREADS = 256;

__global__ void penalize_spans(float* logits, int64_t stride, const int64_t* slots, const int* tokens,
                               int64_t tokens_stride, const int* positions, const float4* penalties) {
  // Twice the times that a token was generated, plus one if the prompt has it.
  __shared__ int seen[SPAN];
  int slot = slots[blockIdx.x], first = blockIdx.y * SPAN;
  auto [repetition, frequency, presence, prompt_length] = penalties[slot];
  for (int i = threadIdx.x; i < SPAN; i += THREADS) seen[i] = 0;
  __syncthreads();
  for (int position = threadIdx.x; position < positions[blockIdx.x]; position += THREADS) {
    unsigned i = tokens[slot * tokens_stride + position] - first;
    if (i < SPAN) position < prompt_length ? atomicOr(&seen[i], 1) : atomicAdd(&seen[i], 2);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SPAN; i += THREADS) {
    if (!seen[i]) continue;
    float& logit = logits[blockIdx.x * stride + first + i];
    float repeated = logit > 0 ? logit / repetition : logit * repetition;
    logit = seen[i] > 1 ? repeated - (frequency * (seen[i] / 2) + presence) : repeated;
  }
}

template <class T>
__global__ void mask_spans(T* logits, int64_t stride, int size, const int64_t* rows, const int* masks,
                           int64_t masks_stride) {
  logits += rows[blockIdx.x] * stride;
  masks += blockIdx.x * masks_stride;
  int end = min(size, (blockIdx.y + 1) * SPAN);
  for (int id = blockIdx.y * SPAN + threadIdx.x; id < end; id += THREADS)
    if (!(masks[id / 32] >> id % 32 & 1)) logits[id] = T(-INFINITY);
}

void penalize(Tensor logits, Tensor slots, Tensor positions, Tensor tokens, Tensor penalties) {
  REQUIRE(logits.dtype().bits == 32 && slots.dtype().bits == 64);
  Launch how = {.grid = dim3(logits.size(0), ceil_div(logits.size(1), SPAN)), .block = THREADS};
  launch(penalize_spans, logits, how, data<float>(logits), logits.stride(0), data<int64_t>(slots),
         data<int>(tokens), tokens.stride(0), data<int>(positions), data<float4>(penalties));
}

void mask_tokens(Tensor logits, Tensor rows, Tensor masks) {
  REQUIRE(rows.dtype().bits == 64 && masks.size(1) * 32 >= logits.size(1));
  Launch how = {.grid = dim3(rows.size(0), ceil_div(logits.size(1), SPAN)), .block = THREADS};
  with_float_type(logits, [&]<class T>(T) {
    launch(mask_spans<T>, logits, how, data<T>(logits), logits.stride(0), logits.size(1), data<int64_t>(rows),
           data<int>(masks), masks.stride(0));
  });
}

}  // namespace

EXPORT(penalize);
EXPORT(mask_tokens);
