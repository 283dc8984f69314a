// Routes tokens to experts, lists each expert's share, and mixes the results. No host waits for any of it.
#include "common/reduce.cuh"
#include "moe/experts.cuh"

namespace {

constexpr int MAX_EXPERTS = 512, MIX_THREADS = 128;

// A block a token, and a thread an expert, whose place is the number of those that beat it.
// The weights are a softmax over all the experts, or over the chosen if `renormalized`.
template <class T>
__global__ void route_tokens(int* ids, float* weights, const T* logits, int64_t stride, int experts,
                             int top_k, bool renormalized) {
  __shared__ __align__(16) float values[MAX_EXPERTS];
  pdl_launch_dependents();
  pdl_wait();
  int expert = threadIdx.x, token = blockIdx.x, place = 0;
  // A graph's padding may not be numbers, and must still choose experts.
  float own = expert < experts ? fminf(fmaxf(logits[token * stride + expert], -1e30f), 1e30f) : -INFINITY;
  float greatest = values[expert] = own;
  __syncthreads();
#pragma unroll 32
  for (int other = 0; other < blockDim.x; other++) {
    place += (values[other] > own) | ((values[other] == own) & (other < expert));
    greatest = fmaxf(greatest, values[other]);
  }
  float weight = renormalized && place >= top_k ? 0 : __expf(own - greatest), mass = block_sum(weight);
  if (place < top_k) ids[token * top_k + place] = expert, weights[token * top_k + place] = weight / mass;
}

// A counting sort, by one block. The order within an expert varies, and no result depends on it.
__global__ void __launch_bounds__(MAX_EXPERTS) group_choices(ExpertTile* tiles, int tile_count, int* order,
                                                             const int* ids, int choices, int tile_tokens) {
  __shared__ int cursors[MAX_EXPERTS];
  pdl_launch_dependents();
  int expert = threadIdx.x;
  cursors[expert] = 0;
  __syncthreads();
  pdl_wait();
  for (int c = threadIdx.x; c < choices; c += blockDim.x) atomicAdd(&cursors[ids[c]], 1);
  __syncthreads();
  int count = cursors[expert], first = cursors[expert] = block_prefix(count).before;
  Prefix listed = block_prefix(ceil_div(count, tile_tokens));
  for (int done = 0; done < count; done += tile_tokens)
    tiles[listed.before++] = {expert, first + done, min(tile_tokens, count - done)};
  for (int i = listed.total + threadIdx.x; i < tile_count; i += blockDim.x) tiles[i] = {};
  for (int c = threadIdx.x; c < choices; c += blockDim.x) order[atomicAdd(&cursors[ids[c]], 1)] = c;
}

template <class T>
__global__ void mix_choices(T* out, const T* results, const float* weights, int size, int top_k) {
  pdl_launch_dependents();
  pdl_wait();
  int64_t token = blockIdx.x, at = (blockIdx.y * MIX_THREADS + threadIdx.x) * 8;
  if (at >= size) return;
  float acc[8] = {};
#pragma unroll 4
  for (int64_t c = token * top_k; c < (token + 1) * top_k; c++) {
    Vec8<T> values = Vec8<T>::load(results + c * size + at);
    for (int i = 0; i < 8; i++) acc[i] += weights[c] * values[i];
  }
  Vec8<T> mixed;
  for (int i = 0; i < 8; i++) mixed.set(i, acc[i]);
  mixed.store(out + token * size + at);
}

void route(Tensor ids, Tensor weights, Tensor tiles, Tensor order, Tensor logits, bool renormalized,
           int tile_tokens) {
  int experts = logits.size(1), top_k = ids.size(1);
  REQUIRE(experts <= MAX_EXPERTS && top_k <= experts);
  with_half_type(logits, [&]<class T>(T) {
    launch(route_tokens<T>, ids, {.grid = ids.size(0), .block = round_up(experts, 32), .pdl = true},
           data<int>(ids), data<float>(weights), data<T>(logits), logits.stride(0), experts, top_k,
           renormalized);
  });
  launch(group_choices, ids, {.grid = 1, .block = MAX_EXPERTS, .pdl = true}, data<ExpertTile>(tiles),
         tiles.size(0), data<int>(order), data<int>(ids), ids.numel(), tile_tokens);
}

void mix(Tensor out, Tensor results, Tensor weights) {
  REQUIRE(out.size(1) % 8 == 0);
  Launch how = {
      .grid = dim3(out.size(0), ceil_div(out.size(1), 8 * MIX_THREADS)), .block = MIX_THREADS, .pdl = true};
  with_half_type(out, [&]<class T>(T) {
    launch(mix_choices<T>, out, how, data<T>(out), data<T>(results), data<float>(weights), out.size(1),
           weights.size(1));
  });
}

}  // namespace

EXPORT(route);
EXPORT(mix);
