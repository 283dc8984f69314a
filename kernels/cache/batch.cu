// Finds each token of a step in its slot's tables, and then advances the slots. One block.
#include "common/common.cuh"

namespace {

struct Tables {
  const int* tokens;
  int* num_computed_tokens;
  const int *blocks, *adapters;
  int64_t tokens_stride, blocks_stride;
  int block_size;
};

__global__ void prepare_inputs_kernel(int* out, int count, Tables tables, const int* slots, const int* starts,
                                      int rows) {
  for (int token = threadIdx.x; token < count; token += blockDim.x) {
    int id = 0, position = 0, place = -1, adapter = -1;
    if (token < starts[rows]) {
      int row = 0;
      for (int end = rows; end - row > 1;) {
        int middle = (row + end) / 2;
        (starts[middle] <= token ? row : end) = middle;
      }
      int slot = slots[row], size = tables.block_size;
      position = tables.num_computed_tokens[slot] + token - starts[row];
      id = tables.tokens[slot * tables.tokens_stride + position];
      adapter = tables.adapters[slot];
      place = tables.blocks[slot * tables.blocks_stride + position / size] * size + position % size;
    }
    out[token] = id, out[count + token] = position, out[2 * count + token] = place;
    out[3 * count + token] = adapter;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    if (int width = starts[row + 1] - starts[row]) tables.num_computed_tokens[slots[row]] += width;
}

// out is [4, tokens]: ids, positions, places in the cache, and adapters.
void prepare_inputs(Tensor out, Tensor tokens, Tensor num_computed_tokens, Tensor blocks, Tensor adapters,
                    int block_size, Tensor slots, Tensor starts) {
  REQUIRE(slots.dtype().bits == 32 && starts.dtype().bits == 32);
  Tables tables = {data<int>(tokens), data<int>(num_computed_tokens),
                   data<int>(blocks), data<int>(adapters),
                   tokens.stride(0),  blocks.stride(0),
                   block_size};
  launch(prepare_inputs_kernel, out, {.grid = 1, .block = 1024}, data<int>(out), out.size(1), tables,
         data<int>(slots), data<int>(starts), slots.size(0));
}

}  // namespace

EXPORT(prepare_inputs);
