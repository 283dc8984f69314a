// Routes tokens, and copies each to a row for every expert that it chose, sorted by expert. No host waits.
//
// Up to 32 tokens take one launch: every block routes them all, a warp each, and copies its own.
// More take three: route, a counting sort by one block, and the copy. Their order within an expert
// varies, and no result depends on it.
#include "moe/experts.cuh"
#include "moe/route.cuh"

namespace {

constexpr int SORT_THREADS = 1024, FUSED_TOKENS = 32, ROUTE_WARPS = 4, COPY_THREADS = 256;

struct Dispatch {
  Router router;
  const void* x;
  void* sorted;
  int* rows;       // [tokens, choices], in `sorted`
  float* weights;  // the same
  ExpertTile* tiles;
  int tokens, size, max_tiles, block_m;
  bool weighs_inputs;  // then the weights are left as 1
};

// Thread e has the count of expert e. Gives its first row.
DEVICE int list_tiles(const Dispatch& d, int count, bool writes) {
  int first = block_prefix(count).before, expert = threadIdx.x;
  if (!writes) return first;
  Prefix listed = block_prefix(ceil_div(count, d.block_m));
  for (int done = 0; done < count; done += d.block_m)
    d.tiles[listed.before++] = {expert, first + done, min(d.block_m, count - done), listed.total};
  for (int i = listed.total + threadIdx.x; i < d.max_tiles; i += blockDim.x) d.tiles[i] = {};
  return first;
}

template <class T>
DEVICE Vec8<T> load_piece(const Dispatch& d, int at) {
  return Vec8<T>::load(static_cast<const T*>(d.x) + int64_t(blockIdx.x) * d.size + min(at, d.size - 8));
}

// A block copies its token, of which a thread has loaded its first `values`. In every warp, lane i has the
// row and the weight of choice i.
template <class T>
DEVICE void copy_token(const Dispatch& d, Vec8<T> values, int row, float weight) {
  int choices = d.router.choices(), lane = threadIdx.x % 32;
  for (int at = threadIdx.x * 8; at - lane * 8 < d.size; at += blockDim.x * 8) {
    if (at != threadIdx.x * 8) values = load_piece<T>(d, at);
    for (int c = 0; c < choices; c++) {
      int64_t to = __shfl_sync(FULL_MASK, row, c);
      Vec8<T> copy = values;
      if (d.weighs_inputs) {
        float scale = __shfl_sync(FULL_MASK, weight, c);
        for (int i = 0; i < 8; i++) copy.set(i, values[i] * scale);
      }
      if (at < d.size) copy.store(static_cast<T*>(d.sorted) + to * d.size + at);
    }
  }
  __syncthreads();
  if (threadIdx.x >= choices) return;
  d.rows[blockIdx.x * choices + lane] = row;
  d.weights[blockIdx.x * choices + lane] = d.weighs_inputs ? 1 : weight;
}

template <class T, int EACH>
__global__ void __launch_bounds__(32 * FUSED_TOKENS) route_and_copy(const __grid_constant__ Dispatch d) {
  __shared__ unsigned choosers[32 * FUSED_TOKENS];  // of each expert, a bit for each token
  __shared__ int firsts[32 * FUSED_TOKENS];
  __shared__ Choice own[32];
  int token = threadIdx.x / 32, lane = threadIdx.x % 32;
  choosers[threadIdx.x] = 0;
  __syncthreads();
  pdl_launch_dependents();
  pdl_wait();
  Vec8<T> values = load_piece<T>(d, threadIdx.x * 8);
  if (token < d.tokens) {
    Choice choice = route<EACH>(d.router, token);
    if (lane < d.router.choices()) atomicOr(&choosers[choice.expert], 1u << token);
    if (token == blockIdx.x) own[lane] = lane < d.router.choices() ? choice : Choice{};
  }
  __syncthreads();
  firsts[threadIdx.x] = list_tiles(d, __popc(choosers[threadIdx.x]), blockIdx.x == 0);
  __syncthreads();
  auto [expert, weight] = own[lane];
  copy_token<T>(d, values, firsts[expert] + __popc(choosers[expert] & ((1u << blockIdx.x) - 1)), weight);
}

// Leaves the experts in `rows`.
template <int EACH>
__global__ void route_tokens(const __grid_constant__ Dispatch d) {
  pdl_launch_dependents();
  pdl_wait();
  int token = blockIdx.x * ROUTE_WARPS + threadIdx.x / 32, lane = threadIdx.x % 32,
      choices = d.router.choices();
  if (token >= d.tokens) return;
  Choice choice = route<EACH>(d.router, token);
  if (lane < choices)
    d.rows[token * choices + lane] = choice.expert, d.weights[token * choices + lane] = choice.weight;
}

// Replaces each expert in `rows` by a row.
__global__ void __launch_bounds__(SORT_THREADS) sort_choices(const __grid_constant__ Dispatch d) {
  constexpr int AHEAD = 8;
  __shared__ int cursors[SORT_THREADS];
  cursors[threadIdx.x] = 0;
  __syncthreads();
  pdl_launch_dependents();
  pdl_wait();
  int count = d.tokens * d.router.choices();
  auto each_choice = [&](auto body) {
    for (int first = threadIdx.x; first < count; first += AHEAD * SORT_THREADS) {
      int experts[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) experts[i] = d.rows[min(first + i * SORT_THREADS, count - 1)];
#pragma unroll
      for (int i = 0; i < AHEAD; i++)
        if (int at = first + i * SORT_THREADS; at < count) body(at, atomicAdd(&cursors[experts[i]], 1));
    }
  };
  each_choice([](int, int) {});
  __syncthreads();
  cursors[threadIdx.x] = list_tiles(d, cursors[threadIdx.x], true);
  __syncthreads();
  each_choice([&](int at, int row) { d.rows[at] = row; });
}

template <class T>
__global__ void copy_tokens(const __grid_constant__ Dispatch d) {
  pdl_launch_dependents();
  pdl_wait();
  int choices = d.router.choices(), at = blockIdx.x * choices + min(int(threadIdx.x % 32), choices - 1);
  copy_token<T>(d, load_piece<T>(d, threadIdx.x * 8), d.rows[at], d.weights[at]);
}

void dispatch(Tensor sorted, Tensor rows, Tensor weights, Tensor tiles, Tensor x, Tensor logits, int block_m,
              int experts, int top_k, bool sigmoid, bool renormalized, double scale, int groups,
              int top_groups, OptionalTensor correction_bias, OptionalTensor expert_scales, int shared,
              bool gated_shared, bool weighs_inputs) {
  REQUIRE(experts <= MAX_ROUTED && top_k <= experts && top_k + shared <= 32 && groups <= 32);
  REQUIRE(x.is_contiguous() && x.size(1) % 8 == 0 && logits.dtype().bits == 32);
  Router router = {data<float>(logits),
                   data<float>(correction_bias),
                   data<float>(expert_scales),
                   logits.stride(0),
                   experts,
                   top_k,
                   groups,
                   top_groups,
                   shared,
                   sigmoid,
                   renormalized,
                   gated_shared,
                   float(scale)};
  int tokens = x.size(0);
  Dispatch d = {router,
                data(x),
                data(sorted),
                data<int>(rows),
                data<float>(weights),
                data<ExpertTile>(tiles),
                tokens,
                int(x.size(1)),
                int(tiles.size(0)),
                block_m,
                weighs_inputs};
  with_half_type(x, [&]<class T>(T) {
    with_constant<4, 8, 16>(
        experts <= 128   ? 4
        : experts <= 256 ? 8
                         : 16,
        [&](auto each) {
          int threads = std::max(
              {32 * tokens, round_up(experts + shared, 32), std::min(round_up(d.size / 8, 32), 512)});
          if (tokens <= FUSED_TOKENS)
            return launch(route_and_copy<T, each>, x, {.grid = tokens, .block = threads, .pdl = true}, d);
          launch(route_tokens<each>, x,
                 {.grid = ceil_div(tokens, ROUTE_WARPS), .block = 32 * ROUTE_WARPS, .pdl = true}, d);
          launch(sort_choices, x, {.grid = 1, .block = SORT_THREADS, .pdl = true}, d);
          launch(copy_tokens<T>, x, {.grid = tokens, .block = COPY_THREADS, .pdl = true}, d);
        });
  });
}

}  // namespace

EXPORT(dispatch);
