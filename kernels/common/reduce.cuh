// Reductions over a warp or a block, in an order that depends only on its number of threads.
#pragma once

#include "common/common.cuh"

template <class V>
DEVICE V shuffle_xor(V value, int lanes) {
  uint32_t words[sizeof(V) / 4];
  memcpy(words, &value, sizeof(V));
  for (uint32_t& word : words) word = __shfl_xor_sync(FULL_MASK, word, lanes);
  memcpy(&value, words, sizeof(V));
  return value;
}

// Sorts as the numbers do. 0 is below them all.
DEVICE unsigned sort_key(float x) {
  unsigned bits = __float_as_uint(__fadd_rn(x, 0));  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float warp_sum(float value) {
  for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(FULL_MASK, value, lanes);
  return value;
}

DEVICE float warp_max(float value) {
  for (int lanes = 16; lanes; lanes /= 2) value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, lanes));
  return value;
}

// Every thread gets the result. `combine` must be commutative.
template <class V, class Combine>
DEVICE V block_reduce(V value, V nothing, Combine combine) {
  __shared__ V of_warps[32];
  for (int lanes = 16; lanes; lanes /= 2) value = combine(value, shuffle_xor(value, lanes));
  __syncthreads();  // the reduction before may still be read
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : nothing;
  for (int lanes = 16; lanes; lanes /= 2) value = combine(value, shuffle_xor(value, lanes));
  return value;
}

template <class V>
DEVICE V block_sum(V value) {
  return block_reduce(value, V(0), [](V a, V b) { return a + b; });
}

struct Prefix {
  int before, total;
};

// The sum over the threads before this one, and over all.
DEVICE Prefix block_prefix(int value) {
  __shared__ int of_warps[32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, through = value;
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    int lower = __shfl_up_sync(FULL_MASK, through, lanes);
    if (lane >= lanes) through += lower;
  }
  __syncthreads();
  if (lane == 31) of_warps[warp] = through;
  __syncthreads();
  int of_warp = lane < blockDim.x / 32 ? of_warps[lane] : 0;
  return {__reduce_add_sync(FULL_MASK, lane < warp ? of_warp : 0) + through - value,
          __reduce_add_sync(FULL_MASK, of_warp)};
}
