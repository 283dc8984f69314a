// What Hopper's two products share: the tiles of out = x times the transposed weight, and their feed.
//
// Every sum walks the inputs in order, in float32, so no tiling changes a bit.
// One thread feeds a ring of stages by bulk copies. A stage is [x, weights], each `depth` chunks of
// [rows, 128 bytes of inputs]. A gated tile's weights are its gates and then its ups.
//
// With few tokens the time is that of reading the weights. They do not depend on the kernels
// before, so the first are read while those still run, and the memory does not rest in between.
#pragma once

#include "elementwise/activation.cuh"
#include "common/tma.cuh"

constexpr int BAND_TOKENS = 2048;  // tiles run down a band of x, which stays in L2, before they run across
constexpr int FEW_TOKENS = 64;     // up to here a product leaves room for small kernels beside it

// Chosen in `ops/tiling.py`.
struct Tiling {
  int rows, columns;  // of x and of the weight, in a tile
  int depth, stages;
  int cluster;         // neighbouring tiles that share one operand's copies
  bool share_weights;  // else they share x
};

struct Product : Tiling {
  CUtensorMap x, weights;
  void* out;
  const void* bias;
  int tokens, outputs, parts;    // two parts if gated
  int steps;                     // a step is one stage's worth of inputs
  int tiles_down, tiles_across;  // counted in clusters
  SigmoidGate gate;
  bool fresh_weight = false;  // the kernel before writes it, so none of it can be read early
  int splits = 1;             // of the inputs, each with an accumulator of its own

  Product(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, Tiling tiling)
      : Tiling(tiling), out(data(out)), bias(data(bias)), tokens(out.size(0)), outputs(out.size(1)) {
    // To the copy engine, two 8-bit numbers are one of 16.
    int packed = 16 / weight.dtype().bits, inputs = weight.size(1) / packed;
    REQUIRE(inputs % 64 == 0 && outputs % 4 == 0 && x.stride(1) == 1 && weight.is_contiguous());
    REQUIRE(2 <= stages && stages <= Ring::MOST_STAGES && rows % 8 == 0 && rows <= 128);
    parts = weight.size(0) / outputs, steps = ceil_div(inputs, 64 * depth),
    gate = SigmoidGate::of(activation);
    tiles_down = ceil_div(tokens, rows * (share_weights ? cluster : 1));
    tiles_across = ceil_div(outputs, columns / parts * (share_weights ? 1 : cluster));
    Axis chunks = {inputs / 64, 64, depth};
    this->x = tensor_map(data(x), {tokens, tokens > 1 ? x.stride(0) / packed : inputs, rows}, {1, inputs, 1},
                         chunks);
    weights = tensor_map(data(weight), {outputs, inputs, columns / parts},
                         {parts, int64_t(outputs) * inputs, parts}, chunks);
  }

  Launch launch(int warps, int spare_rows) const {
    return {.grid = std::min(tiles_down * tiles_across, multiprocessors() / cluster) * cluster,
            .block = warps * 32,
            .shared_bytes = stages * stage_bytes() + spare_rows * 128 + 1024,
            .early = !fresh_weight,
            .cluster = cluster};
  }

  __host__ __device__ int stage_bytes() const { return depth * (rows + columns) * 128; }
  DEVICE uint32_t x_at(int stage) const { return aligned_shared_memory() + stage * stage_bytes(); }
  DEVICE uint32_t weights_at(int stage) const { return x_at(stage) + depth * rows * 128; }

  DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  DEVICE int first_tile() const { return blockIdx.x / cluster; }
  DEVICE int tile_stride() const { return gridDim.x / cluster; }
  DEVICE int tiles() const { return tiles_down * tiles_across; }

  // The tile's first token and first output.
  DEVICE int2 corner(int tile) const {
    int down = 0, across = tile;
    if (tiles_down > 1) {
      int band = BAND_TOKENS / (rows * (share_weights ? cluster : 1));
      int above = tile / (band * tiles_across) * band, height = min(band, tiles_down - above);
      tile -= above * tiles_across;
      down = above + tile % height, across = tile / height;
    }
    if (share_weights) down = down * cluster + rank();
    else across = across * cluster + rank();
    return {down * rows, across * (columns >> (parts - 1))};
  }
};

DEVICE void feed(const Product& p, Ring ring) {
  // The blocks of a cluster take turns to copy the operand that they share.
  auto copy = [&](uint32_t to, const CUtensorMap& map, int row, int step, const Ring& at, bool shared,
                  uint64_t keep) {
    int3 box = {row, 0, step * p.depth};
    if (!shared || p.cluster == 1) copy_box(to, map, box, at.full(), keep);
    else if ((step & (p.cluster - 1)) == p.rank()) broadcast_box(to, map, box, at.full(), keep, p.cluster);
  };
  auto copy_x = [&](int2 corner, int step, const Ring& at) {
    copy(p.x_at(at.stage), p.x, corner.x, step, at, !p.share_weights, READ_AGAIN);
  };
  auto copy_weights = [&](int2 corner, int step, const Ring& at) {
    at.await_empty();
    at.expect(p.stage_bytes());
    copy(p.weights_at(at.stage), p.weights, corner.y, step, at, p.share_weights,
         p.tiles_down == 1 ? READ_ONCE : READ_AGAIN);
  };

  int2 corner = p.corner(p.first_tile());
  int lead = min(p.stages, p.steps), step = 0;
  prefetch_map(p.x);
#pragma unroll 1
  for (Ring ahead = ring; step < lead; step++, ahead.next()) copy_weights(corner, step, ahead);
  await_previous();
  // So the next kernel is in place when we end, and an adapter shrinks x beside us.
  if (p.tokens <= FEW_TOKENS) allow_next();
#pragma unroll 1
  for (step = 0; step < lead; step++, ring.next()) copy_x(corner, step, ring);

  for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride(), step = 0)
#pragma unroll 1
    for (corner = p.corner(tile); step < p.steps; step++, ring.next()) {
      copy_weights(corner, step, ring);
      copy_x(corner, step, ring);
    }
  allow_next();
}

// A block's last warps feed, and the others call multiply(ring). Four give up most of their registers.
template <int FEEDING_WARPS, class Multiply>
DEVICE void feed_and_multiply(const Product& p, Multiply multiply) {
  __shared__ Ring::Barriers barriers;
  Ring ring = {shared_address(barriers), p.stages};
  int multiplying = blockDim.x - 32 * FEEDING_WARPS;
  if (threadIdx.x == multiplying) prefetch_map(p.weights);
  ring.set_up(multiplying / 32 * p.cluster);
  p.cluster > 1 ? sync_cluster() : __syncthreads();
  if (uniform(threadIdx.x) < multiplying) {
    if (FEEDING_WARPS == 4) take_registers();
    multiply(ring);
  } else {
    if (FEEDING_WARPS == 4) give_registers();
    if (threadIdx.x == multiplying) feed(p, ring);
  }
  // No block may leave while another still releases stages to it.
  if (p.cluster > 1) sync_cluster();
}
