// Checks each row's drafts against its samples, and appends the samples to its slot.
// A thread for each sample; that of a row's first sample does the whole row.
#include "common/common.cuh"

namespace {

constexpr int THREADS = 128;

__global__ void accept_rows(int* outcome, int width, const int* sampled, const int* positions,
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
  outcome += row * (3 + width);
  outcome[0] = slot, outcome[1] = first;
  outcome[2] = num_computed_tokens[slot] = first + accepted;
  for (int i = 0; i < width; i++) outcome[3 + i] = tokens[i];
}

void accept(Tensor outcome, Tensor sampled, Tensor positions, Tensor samples, Tensor tokens,
            Tensor num_computed_tokens) {
  int count = sampled.size(0);
  REQUIRE(samples.dtype().bits == 64 && samples.stride(0) == count && positions.dtype().bits == 32);
  launch(accept_rows, outcome, {.grid = ceil_div(count, THREADS), .block = THREADS}, data<int>(outcome),
         outcome.size(1) - 3, data<int>(sampled), data<int>(positions), data<int64_t>(samples), count,
         data<int>(tokens), tokens.stride(0), data<int>(num_computed_tokens));
}

}  // namespace

EXPORT(accept);
