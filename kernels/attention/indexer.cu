// The indexer of sparse attention: scores every earlier position for a token, and selects the best.
// A score is the sum over heads of weight * relu(query . key). Among equals the earlier position wins.
//
// Tiles: a block takes one token at a time, and a warp all its heads by 8 keys, straight from the cache.
// Then the block finds the least score to keep by radix selection, and lists the positions in order.
#include "cache/pages.cuh"
#include "common/mma.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int THREADS = 512, MAX_HEADS = 64, MAX_SIZE = 128;

struct Problem {
  int* selected;     // [tokens, top_k]
  unsigned* scores;  // [blocks, max_positions], as sort keys
  const void *queries, *weights;
  Paged keys;
  BlockTable block_table;
  const int *slots, *positions;
  int64_t query_stride, weight_stride;
  int tokens, heads, top_k, max_positions;
  bool fp8;
};

// K may be walked in any fixed order, so a lane takes eight neighbours at once as its part of two MMAs.
template <class T>
DEVICE void score_keys(const Problem& p, unsigned* scores, int token, int slot, int count) {
  __shared__ uint4 queries[MAX_HEADS][MAX_SIZE / 8 + 4];
  __shared__ float weights[MAX_HEADS];
  int lane = threadIdx.x % 32, pieces = p.keys.size / 8;
  for (int i = threadIdx.x; i < MAX_HEADS * MAX_SIZE / 8; i += THREADS) {
    int head = i / (MAX_SIZE / 8), piece = i % (MAX_SIZE / 8);
    const T* from = static_cast<const T*>(p.queries) + token * p.query_stride + head * p.keys.size;
    queries[head][piece] = load_if<uint4>(head < p.heads && piece < pieces, from + 8 * piece);
    if (!piece)
      weights[head] =
          head < p.heads ? float(static_cast<const T*>(p.weights)[token * p.weight_stride + head]) : 0;
  }
  __syncthreads();
  for (int first = threadIdx.x / 32 * 8; first < count; first += THREADS / 32 * 8) {
    int key = min(first + lane / 4, count - 1);
    int64_t at = p.keys.at(p.block_table.page(slot, key), 0, p.block_table.offset(key));
    uint4 b[MAX_SIZE / 32];
#pragma unroll
    for (int i = 0; i < MAX_SIZE / 32; i++) {
      int piece = 4 * i + lane % 4;
      b[i] = p.fp8 ? widen<T>(load_if<uint2>(piece < pieces,
                                             static_cast<const char*>(p.keys.base) + at + 8 * piece))
                   : load_if<uint4>(piece < pieces, static_cast<const T*>(p.keys.base) + at + 8 * piece);
    }
    float sums[2] = {};
    for (int head = lane / 4; head < round_up(p.heads, 16); head += 16) {
      float acc[4] = {};
#pragma unroll
      for (int i = 0; i < MAX_SIZE / 32; i++) {
        uint4 upper = queries[head][4 * i + lane % 4], lower = queries[head + 8][4 * i + lane % 4];
        mma<T>(acc, {upper.x, lower.x, upper.y, lower.y}, b[i].x, b[i].y);
        mma<T>(acc, {upper.z, lower.z, upper.w, lower.w}, b[i].z, b[i].w);
      }
      for (int i = 0; i < 4; i++) sums[i % 2] += weights[head + i / 2 * 8] * fmaxf(acc[i], 0);
    }
    for (int i = 0; i < 2; i++) {
      for (int lanes = 4; lanes < 32; lanes *= 2) sums[i] += __shfl_xor_sync(FULL_MASK, sums[i], lanes);
      if (int position = first + 2 * lane + i; lane < 4 && position < count)
        scores[position] = sort_key(sums[i]);
    }
  }
  __syncthreads();
}

// The k-th greatest score, and how many of its equals are among the best k.
DEVICE uint2 radix_select(const unsigned* scores, int count, int k) {
  __shared__ int histogram[256];
  __shared__ uint2 found;
  unsigned prefix = 0, digit = 255 - threadIdx.x;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (digit < 256) histogram[digit] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += THREADS)
      if (unsigned rest = (scores[i] ^ prefix) >> shift; rest < 256) atomicAdd(&histogram[rest], 1);
    __syncthreads();
    int own = digit < 256 ? histogram[digit] : 0, above = block_prefix(own).before;
    if (above < k && k <= above + own) found = {prefix | digit << shift, unsigned(k - above)};
    __syncthreads();
    prefix = found.x, k = found.y;
  }
  return {prefix, unsigned(k)};
}

template <class T>
__global__ void __launch_bounds__(THREADS) select_positions_kernel(const __grid_constant__ Problem p) {
  pdl_wait();
  unsigned* scores = p.scores + int64_t(blockIdx.x) * p.max_positions;
  for (int token = blockIdx.x; token < p.tokens; token += gridDim.x) {
    int* selected = p.selected + int64_t(token) * p.top_k;
    int count = p.positions[token] + 1;
    if (count <= p.top_k) {
      for (int i = threadIdx.x; i < count; i += THREADS) selected[i] = i;
      continue;
    }
    score_keys<T>(p, scores, token, p.slots[token], count);
    auto [least, ties] = radix_select(scores, count, p.top_k);
    for (int first = 0, listed = 0, tied = 0; first < count; first += THREADS) {
      int position = first + threadIdx.x;
      bool inside = position < count, ties_here = inside && scores[position] == least;
      Prefix equal = block_prefix(ties_here);
      bool kept = ties_here ? tied + equal.before < ties : inside && scores[position] > least;
      Prefix before = block_prefix(kept);
      if (kept) selected[listed + before.before] = position;
      listed += before.total, tied += equal.total;
    }
  }
}

void select_positions(Tensor selected, Tensor scores, Tensor queries, Tensor weights, Tensor keys,
                      Tensor block_table, Tensor slots, Tensor positions) {
  REQUIRE(queries.size(1) <= MAX_HEADS && queries.size(2) <= MAX_SIZE && queries.size(2) % 8 == 0);
  Problem p = {data<int>(selected),
               data<unsigned>(scores),
               data(queries),
               data(weights),
               keys,
               {block_table, int(keys.size(2))},
               data<int>(slots),
               data<int>(positions),
               queries.stride(0),
               weights.stride(0),
               int(queries.size(0)),
               int(queries.size(1)),
               int(selected.size(1)),
               int(scores.size(1)),
               keys.dtype().bits == 8};
  with_half_type(queries, [&]<class T>(T) {
    launch(select_positions_kernel<T>, queries, {.grid = scores.size(0), .block = THREADS, .pdl = true}, p);
  });
}

}  // namespace

EXPORT(select_positions);
