// Checks each row's drafts against its samples, and appends the samples to its slot.
// A thread for each sample; that of a row's first sample does the whole row.
#include "common/common.cuh"

namespace {

constexpr int THREADS = 128;

__global__ void accept_rows(int* spans, int row_count, const int* sampled, const int* positions,
                            const int64_t* samples, int count, int* tokens, int64_t tokens_stride,
                            int* num_computed_tokens) {
  const int64_t *slots = samples, *rows = samples + count, *later = samples + 2 * count;
  int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= count || (index > 0 && later[index - 1] > 0)) return;
  int slot = slots[index], row = rows[index], drafts = later[index], first = positions[index],
      accepted = drafts;
  tokens += slot * tokens_stride + first;
  for (int i = drafts; i >= 0; i--) {
    if (tokens[i] != sampled[index + i]) accepted = i;
    tokens[i] = sampled[index + i];
  }
  spans[row] = slot;
  spans[row_count + row] = first;
  spans[2 * row_count + row] = num_computed_tokens[slot] = first + accepted;
}

void accept(Tensor spans, Tensor sampled, Tensor positions, Tensor samples, Tensor tokens,
            Tensor num_computed_tokens) {
  int count = sampled.size(0);
  REQUIRE(samples.dtype().bits == 64 && samples.stride(0) == count && positions.dtype().bits == 32);
  launch(accept_rows, spans, {.grid = ceil_div(count, THREADS), .block = THREADS}, data<int>(spans),
         spans.size(1), data<int>(sampled), data<int>(positions), data<int64_t>(samples), count,
         data<int>(tokens), tokens.stride(0), data<int>(num_computed_tokens));
}

}  // namespace

EXPORT(accept);
