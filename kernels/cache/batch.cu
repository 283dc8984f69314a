// Finds each token of a step in its slot's tables, and then advances the slots. One block.
#include "common/common.cuh"

namespace {

struct Tables {
  const int* tokens;
  int* num_computed_tokens;
  const int *adapters, *rope_offsets;
  int64_t tokens_stride;
  int block_size;
};

__global__ void prepare_inputs_kernel(int* out, int count, Tables tables, const int* slots, const int* starts,
                                      int rows) {
  for (int token = threadIdx.x; token < count; token += blockDim.x) {
    int id = 0, position = 0, rope_position = 0, slot = -1, adapter = -1, tail = 0;
    if (token < starts[rows]) {
      int row = 0;
      for (int end = rows; end - row > 1;) {
        int middle = (row + end) / 2;
        (starts[middle] <= token ? row : end) = middle;
      }
      slot = slots[row];
      position = tables.num_computed_tokens[slot] + token - starts[row];
      rope_position = position + tables.rope_offsets[slot];
      id = tables.tokens[slot * tables.tokens_stride + position];
      adapter = tables.adapters[slot];
      int offset = position % tables.block_size;
      if (token + 1 == starts[row + 1] && offset <= token - starts[row])
        tail = tables.block_size - 1 - offset;
    }
    int* field = out + token;
    for (int value : {id, position, rope_position, slot, adapter, tail}) *field = value, field += count;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    if (int scheduled = starts[row + 1] - starts[row]) tables.num_computed_tokens[slots[row]] += scheduled;
}

// out is [6, tokens]: the fields of `Batch` in `ops/cache/batch.py`.
void prepare_inputs(Tensor out, Tensor tokens, Tensor num_computed_tokens, Tensor adapters,
                    Tensor rope_offsets, int block_size, Tensor slots, Tensor starts) {
  REQUIRE(slots.dtype().bits == 32 && starts.dtype().bits == 32);
  Tables tables = {data<int>(tokens),   data<int>(num_computed_tokens),
                   data<int>(adapters), data<int>(rope_offsets),
                   tokens.stride(0),    block_size};
  launch(prepare_inputs_kernel, out, {.grid = 1, .block = 1024}, data<int>(out), out.size(1), tables,
         data<int>(slots), data<int>(starts), slots.size(0));
}

}  // namespace

EXPORT(prepare_inputs);
