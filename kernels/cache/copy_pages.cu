// Copies cache pages, a block for each plane of each. Either side may be pinned host memory.
#include "common/common.cuh"

namespace {

// A plane is [pages, `length` pieces of 16 bytes].
__global__ void copy_planes(const uint4* source, int64_t source_pages, uint4* target, int64_t target_pages,
                            const int2* pairs, int length) {
  int2 pair = pairs[blockIdx.x];
  source += (blockIdx.y * source_pages + pair.x) * length;
  target += (blockIdx.y * target_pages + pair.y) * length;
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += blockDim.x) target[i] = source[i];
}

void copy_pages(Tensor source, Tensor target, Tensor pairs) {
  REQUIRE(source.size(2) % 16 == 0 && source.is_contiguous() && target.is_contiguous() &&
          pairs.is_contiguous());
  launch(copy_planes, pairs, {.grid = dim3(pairs.size(0), source.size(0)), .block = 256}, data<uint4>(source),
         source.size(1), data<uint4>(target), target.size(1), data<int2>(pairs), source.size(2) / 16);
}

}  // namespace

EXPORT(copy_pages);
