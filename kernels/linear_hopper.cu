// out = x times the transposed weight, with the bias and a gated activation, for any number of tokens.
//
// Every sum walks the inputs in order into one float32 accumulator, so no tiling changes a bit.
// One thread feeds a ring of stages by bulk copies, and one or two warpgroups multiply 64 tokens
// each by a tile's weights. A stage is [x, weights], each `depth` chunks of [rows, 64 inputs].
// With under 64 tokens, wgmma reads past x into the weights, for rows that nobody stores.
// A gated tile's weights are its gates and then its ups, so that one thread holds both of a pair.
//
// With few tokens the time is that of reading the weights. They do not depend on the kernels
// before, so the first are read while those still run, and the memory does not rest in between.
#include "activation.cuh"
#include "hopper.cuh"
#include "mma.cuh"
#include "wgmma.cuh"

namespace {

constexpr int BAND_TOKENS = 2048;  // tiles run down a band of x, which stays in L2, before they run across

struct Product {
  int tokens, outputs, steps;  // a step is one stage's worth of inputs
  int rows, depth, stages;     // of x in a tile; chunks in a stage; stages in the ring
  int cluster;                 // neighbouring tiles that share one operand's copies
  bool share_weights;          // else they share x
  int prefetch_steps;
  int tiles_down, tiles_across;  // counted in clusters
  SigmoidGate gate;
};

template <int COLUMNS, bool GATED>
struct Tiles {
  static constexpr int OUTPUTS = GATED ? COLUMNS / 2 : COLUMNS;
  const Product& p;
  uint32_t memory;

  DEVICE int rank() const { return blockIdx.x & (p.cluster - 1); }
  DEVICE int first() const { return blockIdx.x / p.cluster; }
  DEVICE int stride() const { return gridDim.x / p.cluster; }
  DEVICE int count() const { return p.tiles_down * p.tiles_across; }
  DEVICE int stage_bytes() const { return p.depth * (p.rows + COLUMNS) * 128; }
  DEVICE uint32_t x(int stage) const { return memory + stage * stage_bytes(); }
  DEVICE uint32_t weights(int stage) const { return x(stage) + p.depth * p.rows * 128; }

  // The tile's first token and first output.
  DEVICE int2 corner(int tile) const {
    int band = BAND_TOKENS / (p.rows * (p.share_weights ? p.cluster : 1));
    int above = tile / (band * p.tiles_across) * band, height = min(band, p.tiles_down - above);
    tile -= above * p.tiles_across;
    int down = above + tile % height, across = tile / height;
    if (p.share_weights) down = down * p.cluster + rank();
    else across = across * p.cluster + rank();
    return {down * p.rows, across * OUTPUTS};
  }
};

template <class Tiles>
DEVICE void feed(const Tiles& tiles, Ring ring, const CUtensorMap& x, const CUtensorMap& weights) {
  const Product& p = tiles.p;
  // The blocks of a cluster take turns to copy the operand that they share.
  auto copy = [&](uint32_t to, const CUtensorMap& map, int row, int step, const Ring& at, bool shared, uint64_t keep) {
    int3 box = {row, 0, step * p.depth};
    if (!shared || p.cluster == 1) copy_box(to, map, box, at.full(), keep);
    else if ((step & (p.cluster - 1)) == tiles.rank()) broadcast_box(to, map, box, at.full(), keep, p.cluster);
  };
  auto copy_x = [&](int2 corner, int step, const Ring& at) {
    copy(tiles.x(at.stage), x, corner.x, step, at, !p.share_weights, READ_AGAIN);
  };
  auto copy_weights = [&](int2 corner, int step, const Ring& at) {
    at.await_empty();
    at.expect(tiles.stage_bytes());
    copy(tiles.weights(at.stage), weights, corner.y, step, at, p.share_weights,
         p.tiles_down == 1 ? READ_ONCE : READ_AGAIN);
  };

  int2 corner = tiles.corner(tiles.first());
  int lead = min(p.stages, p.steps), step = 0;
  for (Ring ahead = ring; step < lead; step++, ahead.next()) copy_weights(corner, step, ahead);
  for (; step < min(lead + p.prefetch_steps, p.steps); step++) prefetch_box(weights, {corner.y, 0, step * p.depth});
  prefetch_map(x);
  await_previous();
  for (step = 0; step < lead; step++, ring.next()) copy_x(corner, step, ring);

  for (int tile = tiles.first(); tile < tiles.count(); tile += tiles.stride(), step = 0)
    for (corner = tiles.corner(tile); step < p.steps; step++, ring.next()) {
      copy_weights(corner, step, ring);
      copy_x(corner, step, ring);
    }
  // Only now, so that the next product's first reads fall into the gap after our last.
  allow_next();
}

template <class T, int COLUMNS, bool GATED>
DEVICE void store_tile(const float (&sums)[COLUMNS / 2], T* out, const T* bias, int2 corner, const Product& p) {
  constexpr int BLOCKS = COLUMNS / (GATED ? 16 : 8);
  auto rounded = [&](int block, int half, int part) {
    int at = (part * BLOCKS + block) * 4 + half * 2, column = corner.y + block * 8 + threadIdx.x % 4 * 2;
    float2 shift = {};
    if (bias && column < p.outputs)
      shift = unpack<T>(*reinterpret_cast<const uint32_t*>(bias + part * p.outputs + column));
    return pack<T>(sums[at] + shift.x, sums[at + 1] + shift.y);
  };
  auto result = [&](int block, int half) {
    if constexpr (!GATED) return rounded(block, half, 0);
    else {
      float2 gate = unpack<T>(rounded(block, half, 0)), up = unpack<T>(rounded(block, half, 1));
      return pack<T>(__fmul_rn(p.gate(gate.x), up.x), __fmul_rn(p.gate(gate.y), up.y));
    }
  };
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int first = corner.x + threadIdx.x / 32 * 16 + half * 8, token = first + threadIdx.x % 32 / 4;
    if (first >= p.tokens) break;
#pragma unroll
    for (int block = 0; block < BLOCKS; block += 2)
      store_blocks(out + int64_t(token) * p.outputs, corner.y + block * 8, token < p.tokens ? p.outputs : 0,
                   result(block, half), result(block + 1, half));
  }
}

template <class T, int COLUMNS, bool GATED>
DEVICE void multiply(const Tiles<COLUMNS, GATED>& tiles, Ring ring, T* out, const T* bias) {
  const Product& p = tiles.p;
  int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  float sums[COLUMNS / 2];
  for (int tile = tiles.first(); tile < tiles.count(); tile += tiles.stride()) {
    Ring behind = ring;
    for (int step = 0; step < p.steps; step++, behind = ring, ring.next()) {
      ring.await_full();
      uint64_t a = describe(tiles.x(ring.stage) + warpgroup * 64 * 128), b = describe(tiles.weights(ring.stage));
#pragma unroll 1
      for (int chunk = 0; chunk < p.depth; chunk++, a += p.rows * 8, b += COLUMNS * 8) {
        begin_wgmmas();
#pragma unroll
        for (int k = 0; k < 4; k++) wgmma<T>(sums, a + 2 * k, b + 2 * k, step | chunk | k);
        commit_wgmmas();
        await_wgmmas<1>();
        if (chunk == 0 && step > 0) behind.release(p.cluster);
      }
    }
    await_wgmmas<0>();
    pin(sums);
    behind.release(p.cluster);
    if (bias) store_tile<T, COLUMNS, GATED>(sums, out, bias, tiles.corner(tile), p);
    else store_tile<T, COLUMNS, GATED>(sums, out, static_cast<const T*>(nullptr), tiles.corner(tile), p);
  }
}

template <class T, int COLUMNS, bool GATED>
__global__ void __launch_bounds__(2 * 128 + 32, 1)
    product(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weights, T* out,
            const T* bias, const __grid_constant__ Product p) {
  __shared__ Ring::Barriers barriers;
  Ring ring = {shared_address(barriers), p.stages};
  Tiles<COLUMNS, GATED> tiles = {p, aligned_shared_memory()};
  int multiplying = blockDim.x - 32;
  if (threadIdx.x == multiplying) prefetch_map(weights);
  ring.set_up(multiplying / 32 * p.cluster);
  p.cluster > 1 ? sync_cluster() : __syncthreads();
  if (threadIdx.x < multiplying) multiply(tiles, ring, out, bias);
  else if (threadIdx.x == multiplying) feed(tiles, ring, x, weights);
  // No block may leave while another still releases stages to it.
  if (p.cluster > 1) sync_cluster();
}

template <int... CHOICES, class Body>
void with_columns(int columns, Body body) {
  bool found = ((columns == CHOICES && (body(std::integral_constant<int, CHOICES>{}), true)) || ...);
  REQUIRE(found) << "No tile has " << columns << " columns.";
}

// Gated if the weight has twice out's columns. The tiling is chosen in `ops/tiling.py`.
void linear(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, int rows, int columns,
            int depth, int stages, int cluster, bool share_weights, int prefetch_steps) {
  int tokens = x.size(0), inputs = x.size(1), outputs = out.size(1), parts = weight.size(0) / outputs;
  REQUIRE(inputs % 64 == 0 && outputs % 4 == 0 && x.stride(1) == 1 && weight.is_contiguous());
  REQUIRE(2 <= stages && stages <= Ring::MOST_STAGES && rows % 8 == 0 && (rows <= 128));
  int tiles_down = ceil_div(tokens, rows * (share_weights ? cluster : 1));
  int tiles_across = ceil_div(outputs, columns / parts * (share_weights ? 1 : cluster));
  Product p = {tokens, outputs, ceil_div(inputs, 64 * depth), rows, depth, stages, cluster, share_weights,
               prefetch_steps, tiles_down, tiles_across, SigmoidGate::of(activation)};
  Axis chunks = {inputs / 64, 64, depth};
  CUtensorMap x_map = tensor_map(data(x), {tokens, tokens > 1 ? x.stride(0) : inputs, rows}, {1, inputs, 1}, chunks);
  CUtensorMap weight_map = tensor_map(data(weight), {outputs, inputs, columns / parts},
                                      {parts, int64_t(outputs) * inputs, parts}, chunks);
  int overread = std::max(0, round_up(rows, 64) - rows - depth * columns);
  Launch how = {.grid = std::min(tiles_down * tiles_across, multiprocessors() / cluster) * cluster,
                .block = ceil_div(rows, 64) * 128 + 32,
                .shared_bytes = (stages * depth * (rows + columns) + overread) * 128 + 1024,
                .early = true,
                .cluster = cluster};
  with_half_type(x, [&]<class T>(T) {
    auto run = [&](auto kernel) { launch(kernel, x, how, x_map, weight_map, data<T>(out), data<T>(bias), p); };
    if (parts == 2) with_columns<32, 64, 96, 128, 224, 256>(columns, [&](auto n) { run(product<T, n, true>); });
    else with_columns<32, 48, 64, 96, 128, 160, 192, 256>(columns, [&](auto n) { run(product<T, n, false>); });
  });
}

}  // namespace

EXPORT(linear);
