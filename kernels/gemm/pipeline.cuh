// What Hopper's two products share: the tiles of out = x times the transposed weight, and their feed.
//
// Every sum walks the inputs in order, in float32, so no tiling changes a bit.
// One thread feeds a ring of stages by bulk copies. A stage is [x, weights], each `k_chunks` chunks of
// [rows, 128 bytes of inputs]. A gated tile's weights are its gates and then its ups.
//
// With few tokens the time is that of reading the weights. They do not depend on the kernels
// before, so the first are read while those still run, and the memory does not rest in between.
#pragma once

#include "common/tma.cuh"
#include "elementwise/activation.cuh"

constexpr int GROUP_M_TOKENS = 2048;  // tiles run down a band of x, which stays in L2, before they run across
constexpr int EARLY_LAUNCH_TOKENS = 64;  // up to here a product leaves room for small kernels beside it

// Chosen in `ops/tiling.py`.
struct Tiling {
  int block_m, block_n;  // of x and of the weight, in a tile
  int k_chunks, stages;
  int cluster;             // neighbouring tiles that share one operand's copies
  bool multicast_weights;  // else they share x
};

struct Gemm : Tiling {
  CUtensorMap x, weights;
  void* out;
  const void* bias;
  int tokens, outputs, parts;  // two parts if gated
  int steps;                   // a step is one stage's worth of inputs
  int m_tiles, n_tiles;        // counted in clusters
  SigmoidGate gate;
  bool fresh_weight = false;  // the kernel before writes it, so none of it can be read early
  int splits = 1;             // of the inputs, each with an accumulator of its own

  Gemm(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, Tiling tiling)
      : Tiling(tiling), out(data(out)), bias(data(bias)), tokens(out.size(0)), outputs(out.size(1)) {
    // To the copy engine, two 8-bit numbers are one of 16.
    int packed = 16 / weight.dtype().bits, inputs = weight.size(1) / packed;
    REQUIRE(inputs % 64 == 0 && outputs % 4 == 0 && x.stride(1) == 1 && weight.is_contiguous());
    REQUIRE(2 <= stages && stages <= Pipeline::MAX_STAGES && block_m % 8 == 0 && block_m <= 128);
    parts = weight.size(0) / outputs, steps = ceil_div(inputs, 64 * k_chunks),
    gate = SigmoidGate::of(activation);
    m_tiles = ceil_div(tokens, block_m * (multicast_weights ? cluster : 1));
    n_tiles = ceil_div(outputs, block_n / parts * (multicast_weights ? 1 : cluster));
    Axis chunks = {inputs / 64, 64, k_chunks};
    this->x = tensor_map(data(x), {tokens, tokens > 1 ? x.stride(0) / packed : inputs, block_m},
                         {1, inputs, 1}, chunks);
    weights = tensor_map(data(weight), {outputs, inputs, block_n / parts},
                         {parts, int64_t(outputs) * inputs, parts}, chunks);
  }

  Launch launch(int warps, int spare_rows) const {
    return {.grid = std::min(m_tiles * n_tiles, num_sms() / cluster) * cluster,
            .block = warps * 32,
            .shared_bytes = stages * stage_bytes() + spare_rows * 128 + 1024,
            .pdl = !fresh_weight,
            .cluster = cluster};
  }

  __host__ __device__ int stage_bytes() const { return k_chunks * (block_m + block_n) * 128; }
  DEVICE uint32_t x_at(int stage) const { return aligned_shared_memory() + stage * stage_bytes(); }
  DEVICE uint32_t weights_at(int stage) const { return x_at(stage) + k_chunks * block_m * 128; }

  DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  DEVICE int first_tile() const { return blockIdx.x / cluster; }
  DEVICE int tile_stride() const { return gridDim.x / cluster; }
  DEVICE int tiles() const { return m_tiles * n_tiles; }

  // The tile's first token and first output.
  DEVICE int2 tile_origin(int tile) const {
    int down = 0, across = tile;
    if (m_tiles > 1) {
      int band = GROUP_M_TOKENS / (block_m * (multicast_weights ? cluster : 1));
      int above = tile / (band * n_tiles) * band, height = min(band, m_tiles - above);
      tile -= above * n_tiles;
      down = above + tile % height, across = tile / height;
    }
    if (multicast_weights) down = down * cluster + rank();
    else across = across * cluster + rank();
    return {down * block_m, across * (block_n >> (parts - 1))};
  }
};

DEVICE void produce(const Gemm& p, Pipeline pipe) {
  // The blocks of a cluster take turns to copy the operand that they share.
  auto copy = [&](uint32_t to, const CUtensorMap& map, int row, int step, const Pipeline& at, bool shared,
                  uint64_t keep) {
    int3 box = {row, 0, step * p.k_chunks};
    if (!shared || p.cluster == 1) tma_load(to, map, box, at.full(), keep);
    else if ((step & (p.cluster - 1)) == p.rank())
      tma_load_multicast(to, map, box, at.full(), keep, p.cluster);
  };
  auto copy_x = [&](int2 tile_origin, int step, const Pipeline& at) {
    copy(p.x_at(at.stage), p.x, tile_origin.x, step, at, !p.multicast_weights, EVICT_NORMAL);
  };
  auto copy_weights = [&](int2 tile_origin, int step, const Pipeline& at) {
    at.wait_empty();
    at.expect_tx(p.stage_bytes());
    copy(p.weights_at(at.stage), p.weights, tile_origin.y, step, at, p.multicast_weights,
         p.m_tiles == 1 ? EVICT_FIRST : EVICT_NORMAL);
  };

  int2 tile_origin = p.tile_origin(p.first_tile());
  int lead = min(p.stages, p.steps), step = 0;
  prefetch_tensor_map(p.x);
#pragma unroll 1
  for (Pipeline ahead = pipe; step < lead; step++, ahead.next()) copy_weights(tile_origin, step, ahead);
  pdl_wait();
  // So the next kernel is in place when we end, and an adapter shrinks x beside us.
  if (p.tokens <= EARLY_LAUNCH_TOKENS) pdl_launch_dependents();
#pragma unroll 1
  for (step = 0; step < lead; step++, pipe.next()) copy_x(tile_origin, step, pipe);

  for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride(), step = 0)
#pragma unroll 1
    for (tile_origin = p.tile_origin(tile); step < p.steps; step++, pipe.next()) {
      copy_weights(tile_origin, step, pipe);
      copy_x(tile_origin, step, pipe);
    }
  pdl_launch_dependents();
}

// A block's last warps feed, and the others call multiply(ring). Four give up most of their registers.
template <int PRODUCER_WARPS, class Multiply>
DEVICE void warp_specialize(const Gemm& p, Multiply consume) {
  __shared__ Pipeline::Barriers barriers;
  Pipeline pipe = {shared_address(barriers), p.stages};
  int consumer_threads = blockDim.x - 32 * PRODUCER_WARPS;
  if (threadIdx.x == consumer_threads) prefetch_tensor_map(p.weights);
  pipe.init(consumer_threads / 32 * p.cluster);
  p.cluster > 1 ? cluster_sync() : __syncthreads();
  if (warp_uniform(threadIdx.x) < consumer_threads) {
    if (PRODUCER_WARPS == 4) warpgroup_reg_alloc();
    consume(pipe);
  } else {
    if (PRODUCER_WARPS == 4) warpgroup_reg_dealloc();
    if (threadIdx.x == consumer_threads) produce(p, pipe);
  }
  // No block may leave while another still releases stages to it.
  if (p.cluster > 1) cluster_sync();
}
