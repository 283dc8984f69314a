// What Hopper's GEMMs share: the tiles of out = x times the transposed weight, and their TMA producer.
//
// Tiles:  block_m tokens by block_n weight rows, on a persistent grid. A gated tile's rows are its gates
//         and then its ups. K is walked in order into one float32 accumulator, so no tiling changes a bit.
// Stages: [x, weights], each `k_chunks` chunks of [rows, 128 bytes of K]. A weight is [rows, K], or
//         chunk-major: see `empty_chunk_major` in `ops/gemm/linear.py`.
// Warps:  the last is the producer, of which one thread issues the copies; the others are consumers. If the
//         prefetch is paced, a consumer loads x for the prefetched stages.
//
// Small-M GEMM is bandwidth-bound: prefetch weights by TMA before the PDL wait. They go at the memory's own
// pace, since the loads of the small kernels that it waits for would queue behind a burst.
#pragma once

#include "common/tma.cuh"
#include "elementwise/activation.cuh"
#include "moe/experts.cuh"

constexpr int SMALL_M = 32;           // up to so many tokens, the weights are the MMA's A
constexpr int GROUP_M_TOKENS = 2048;  // tiles run down a band of x, which stays in L2, before they run across
constexpr int EARLY_LAUNCH_TOKENS = 64;  // up to here a GEMM leaves room for small kernels beside it
constexpr int PACED_TOKENS = 32;
constexpr int GUESSING_MEAN = 2;  // from so many tokens an expert on, few experts have none
// Else two blocks could take the first SM that is free, share its tensor cores, and take twice as long.
constexpr int OVER_HALF_AN_SM = 114 * 1024;

// Chosen in `ops/gemm/tiling.py`.
struct Tiling {
  int block_m, block_n;  // of x and of the weight, in a tile
  int k_chunks, stages;
  int cluster;             // neighbouring tiles that share one operand's copies
  bool multicast_weights;  // else they share x
};

struct Tile {
  int token, tokens, output, expert;  // the first token, and how many there are
};

struct Gemm : Tiling {
  CUtensorMap x, weights;
  void* out;
  const void* bias;
  int tokens, outputs, parts;  // two parts if gated
  int steps;                   // a step is one stage's worth of K
  int m_tiles, n_tiles;        // counted in clusters
  SigmoidGate gate;
  bool fresh_weight = false;  // the kernel before writes it, so none of it can be read early
  int splits = 1;             // of K, each with an accumulator of its own
  int pace;                   // cycles between the prefetches of two stages

  Gemm(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, Tiling tiling,
       int experts = 1)
      : Tiling(tiling), out(data(out)), bias(data(bias)), tokens(out.size(0)), outputs(out.size(1)) {
    // To TMA, two 8-bit numbers are one of 16.
    int packed = 16 / weight.dtype().bits, inputs = weight.numel(1) / packed;
    bool chunk_major = weight.view->ndim == 3;
    REQUIRE(inputs % 64 == 0 && outputs % 4 == 0 && x.stride(1) == 1);
    REQUIRE(chunk_major ? weight.stride(0) == 64 && weight.size(2) == 64 : weight.is_contiguous());
    REQUIRE(2 <= stages && stages <= Pipeline::MAX_STAGES && block_m % 8 == 0 && block_m <= 128);
    parts = weight.size(0) / experts / outputs, steps = ceil_div(inputs, 64 * k_chunks),
    gate = SigmoidGate::of(activation);
    m_tiles = ceil_div(tokens, block_m * (multicast_weights ? cluster : 1));
    n_tiles = ceil_div(outputs, tile_outputs() * (multicast_weights ? 1 : cluster));
    Axis chunks = {inputs / 64, 64, k_chunks};
    Axis rows = {tokens, tokens > 1 ? x.stride(0) / packed : inputs, block_m};
    this->x = tensor_map(data(x), {rows, {1, inputs, 1}, chunks});
    int64_t row_stride = chunk_major ? 64 : inputs;
    if (chunk_major) chunks.stride = weight.size(0) * 64;
    Axis matrices = {experts * parts, outputs * row_stride, parts};
    weights = tensor_map(data(weight), {{outputs, row_stride, tile_outputs()}, matrices, chunks});
    pace = std::min(experts * n_tiles, num_sms()) * k_chunks * block_n * 128 / memory_bytes_per_cycle();
  }

  Launch launch(int warps, int spare_rows) const {
    return {.grid = std::min(m_tiles * n_tiles, num_sms() / cluster) * cluster,
            .block = warps * 32,
            .shared_bytes = std::max(stages * stage_bytes() + spare_rows * 128 + 1024, OVER_HALF_AN_SM),
            .pdl = !fresh_weight,
            .cluster = cluster};
  }

  __host__ __device__ int tile_outputs() const { return block_n >> (parts - 1); }
  __host__ __device__ int stage_bytes() const { return k_chunks * (block_m + block_n) * 128; }
  DEVICE uint32_t x_at(int stage) const { return aligned_shared_memory() + stage * stage_bytes(); }
  DEVICE uint32_t weights_at(int stage) const { return x_at(stage) + k_chunks * block_m * 128; }

  DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  DEVICE int first_tile() const { return blockIdx.x / cluster; }
  DEVICE int tile_stride() const { return gridDim.x / cluster; }
  DEVICE int tiles() const { return m_tiles * n_tiles; }
  DEVICE uint64_t weight_hint() const { return m_tiles == 1 ? EVICT_FIRST : EVICT_NORMAL; }
  DEVICE void wait_for_tiles(bool is_producer) const {}
  DEVICE bool is_paced() const { return tokens <= PACED_TOKENS; }
  DEVICE int lead() const { return min(stages, steps); }  // the steps whose weights are prefetched

  DEVICE Tile tile(int tile) const {
    int down = 0, across = tile;
    if (m_tiles > 1) {
      int band = GROUP_M_TOKENS / (block_m * (multicast_weights ? cluster : 1));
      int above = tile / (band * n_tiles) * band, height = min(band, m_tiles - above);
      tile -= above * n_tiles;
      down = above + tile % height, across = tile / height;
    }
    if (multicast_weights) down = down * cluster + rank();
    else across = across * cluster + rank();
    return {down * block_m, min(block_m, tokens - down * block_m), across * tile_outputs(), 0};
  }
};

DEVICE void wait_until(uint32_t began, uint32_t cycles) {
  while (uint32_t(clock()) - began < cycles) continue;
}

// Grouped GEMM: the rows of x are sorted by expert, and a list on the device cuts them into tiles.
struct GroupedGemm : Gemm {
  const ExpertTile* list;
  bool fresh_list;  // the kernel before writes it
  bool guesses;     // that each expert has one tile

  GroupedGemm(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, Tiling tiling,
              int experts, Tensor tiles, bool fresh_tiles)
      : Gemm(out, x, weight, bias, activation, tiling, experts),
        list(data<ExpertTile>(tiles)),
        fresh_list(fresh_tiles),
        guesses(fresh_tiles && tokens >= GUESSING_MEAN * experts && experts * n_tiles >= num_sms()) {
    m_tiles = tiles.size(0);
  }

  DEVICE int tiles() const { return __ldcg(&list->total) * n_tiles; }
  DEVICE uint64_t weight_hint() const { return block_m <= 64 ? EVICT_FIRST : EVICT_NORMAL; }
  DEVICE bool is_paced() const { return false; }

  DEVICE void wait_for_tiles(bool is_producer) const {
    if (guesses && is_producer) prefetch_likely_tile();
    if (fresh_list) pdl_wait();
  }

  // The memory is idle while the tokens are routed. If the guess is off, some other block wants these
  // weights. L2 is not much faster than the memory, so its hits must be spread among the misses.
  DEVICE void prefetch_likely_tile() const {
    int output = blockIdx.x % n_tiles * tile_outputs(), matrix = blockIdx.x / n_tiles * parts;
#pragma unroll 1
    for (uint32_t began = clock(), i = 0; i < lead(); i++) {
      wait_until(began, i * pace);
      tma_prefetch(weights, int3{output, matrix, int(i * steps / lead() * k_chunks)});
    }
  }

  DEVICE Tile tile(int tile) const {
    ExpertTile rows = ExpertTile::load(list + tile / n_tiles);
    return {rows.first, rows.count, tile % n_tiles * tile_outputs(), rows.expert};
  }
};

// The blocks of a cluster take turns to multicast the operand that they share.
DEVICE void load_operand(const Gemm& p, uint32_t to, const CUtensorMap& map, int2 origin, int step,
                         const Pipeline& at, bool shared, uint64_t cache_hint) {
  int3 box = {origin.x, origin.y, step * p.k_chunks};
  if (!shared || p.cluster == 1) tma_load(to, map, box, at.full(), cache_hint);
  else if ((step & (p.cluster - 1)) == p.rank())
    tma_load_multicast(to, map, box, at.full(), cache_hint, p.cluster);
}

DEVICE void load_x(const Gemm& p, Tile tile, int step, const Pipeline& at) {
  load_operand(p, p.x_at(at.stage), p.x, {tile.token, 0}, step, at, !p.multicast_weights, EVICT_NORMAL);
}

// Waits for the kernel before, and completes the stages whose weights are prefetched.
DEVICE void load_first_x(const Gemm& p, Tile tile, Pipeline pipe) {
  pdl_wait();
  // So the next kernel is in place when we end, and an adapter shrinks x beside us.
  if (p.tokens <= EARLY_LAUNCH_TOKENS) pdl_launch_dependents();
#pragma unroll 1
  for (int step = 0; step < p.lead(); step++, pipe.next()) load_x(p, tile, step, pipe);
}

template <class Problem>
DEVICE void produce(const Problem& p, const Pipeline start) {
  Pipeline pipe = start;
  auto load_weights = [&](Tile tile, int step) {
    pipe.wait_empty();
    pipe.expect_tx(p.stage_bytes());
    load_operand(p, p.weights_at(pipe.stage), p.weights, {tile.output, tile.expert * p.parts}, step, pipe,
                 p.multicast_weights, p.weight_hint());
  };

  int tiles = p.tiles(), step = 0;
  Tile tile = p.tile(p.first_tile());  // before the test, so that a list's two loads overlap
  if (p.first_tile() >= tiles) return pdl_wait();
  prefetch_tensor_map(p.x);
#pragma unroll 1
  for (uint32_t began = clock(); step < p.lead(); step++, pipe.next()) {
    if (p.is_paced()) wait_until(began, step * p.pace);
    load_weights(tile, step);
  }
  p.is_paced() ? pdl_wait() : load_first_x(p, tile, start);

  for (int index = p.first_tile(); index < tiles; index += p.tile_stride(), step = 0)
#pragma unroll 1
    for (tile = p.tile(index); step < p.steps; step++, pipe.next()) {
      load_weights(tile, step);
      load_x(p, tile, step, pipe);
    }
  pdl_launch_dependents();
}

// The consumers call consume(pipeline). A whole producer warpgroup gives up most of its registers.
template <int PRODUCER_WARPS, class Problem, class Consume>
DEVICE void warp_specialize(const Problem& p, Consume consume) {
  __shared__ Pipeline::Barriers barriers;
  Pipeline pipe = {shared_address(barriers), p.stages};
  int consumer_threads = blockDim.x - 32 * PRODUCER_WARPS;
  if (threadIdx.x == consumer_threads) prefetch_tensor_map(p.weights);
  pipe.init(consumer_threads / 32 * p.cluster);
  p.cluster > 1 ? cluster_sync() : __syncthreads();
  p.wait_for_tiles(threadIdx.x == consumer_threads);
  if (warp_uniform(threadIdx.x) < consumer_threads) {
    // The producer may still be prefetching when x is ready.
    if (p.is_paced() && threadIdx.x == 0) load_first_x(p, p.tile(p.first_tile()), pipe);
    __syncwarp();
    if (PRODUCER_WARPS == 4) warpgroup_reg_alloc();
    consume(pipe);
  } else {
    if (PRODUCER_WARPS == 4) warpgroup_reg_dealloc();
    if (threadIdx.x == consumer_threads) produce(p, pipe);
  }
  // No block may leave while another still releases stages to it.
  if (p.cluster > 1) cluster_sync();
}
