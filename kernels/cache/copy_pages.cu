// Copies cache blocks. Either side may be pinned host memory, which the GPU addresses directly.
#include "common/common.cuh"

namespace {

// A plane is one layer's keys, or its values: [blocks, `length` pieces of 16 bytes].
__global__ void copy_planes(const uint4* source, int64_t source_blocks, uint4* target, int64_t target_blocks,
                            const int2* pairs, int length) {
  int2 pair = pairs[blockIdx.x];
  source += (blockIdx.y * source_blocks + pair.x) * length;
  target += (blockIdx.y * target_blocks + pair.y) * length;
  for (int i = threadIdx.x; i < length; i += blockDim.x) target[i] = source[i];
}

void copy_blocks(Tensor source, Tensor target, Tensor pairs) {
  int bytes = source.size(3) * source.size(4) * source.size(5) * source.dtype().bits / 8;
  REQUIRE(bytes % 16 == 0 && source.is_contiguous() && target.is_contiguous() && pairs.is_contiguous());
  launch(copy_planes, pairs, {.grid = dim3(pairs.size(0), 2 * source.size(0)), .block = 256},
         data<uint4>(source), source.size(2), data<uint4>(target), target.size(2), data<int2>(pairs),
         bytes / 16);
}

}  // namespace

EXPORT(copy_blocks);
