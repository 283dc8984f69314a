// The product for many tokens: one or two warpgroups multiply 64 tokens each by a tile's weights.
//
// With under 64 tokens, wgmma reads past x into the weights, for rows that nobody stores.
#pragma once

#include "common/mma.cuh"
#include "gemm/pipeline.cuh"
#include "common/wgmma.cuh"

// In FP8, a sum is multiplied by its token's scale and by its weight row's.
struct Scales {
  const float *tokens, *weights;
  int64_t token_stride;
};

// A warp reads a tile's scales between its lanes while the products run, and deals them out afterwards.
template <int COLUMNS>
struct TileScales {
  float of_tokens[2], of_columns[ceil_div(COLUMNS, 32)];

  DEVICE void read(Scales scales, int2 corner, const Product& p) {
    int lane = threadIdx.x % 32, token = corner.x + threadIdx.x / 32 * 16 + lane / 4;
    for (int h = 0; h < 2; h++)
      of_tokens[h] = scales.tokens[min(token + 8 * h, p.tokens - 1) * scales.token_stride];
#pragma unroll
    for (int i = 0; i < ceil_div(COLUMNS, 32); i++)
      of_columns[i] = scales.weights[min(corner.y + 32 * i + lane, p.outputs - 1)];
  }

  DEVICE void apply(float (&sums)[COLUMNS / 2]) const {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) {
      float scale = __shfl_sync(ALL_LANES, of_columns[i / 8], i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      for (int h = 0; h < 2; h++) {
        float& sum = sums[i / 2 * 4 + 2 * h + i % 2];
        sum = __fmul_rn(sum, __fmul_rn(of_tokens[h], scale));
      }
    }
  }
};

// A tile's sums, rounded. They are stored in pieces of 16 outputs.
template <class T, int COLUMNS, bool GATED>
struct Results {
  static constexpr int BLOCKS = COLUMNS / (GATED ? 16 : 8), PIECES = BLOCKS / 2;
  const Product& p;
  uint32_t words[COLUMNS / 8][2];  // of each block, for a lane's two tokens
  T* out;
  int ends[2], stored = PIECES;

  DEVICE void take(float (&sums)[COLUMNS / 2], int2 corner) {
    if (p.bias) add_bias(sums, corner.y + threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) words[i / 2][i % 2] = pack<T>(sums[2 * i], sums[2 * i + 1]);
    int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, rows = min(p.rows, p.tokens - corner.x);
    out = static_cast<T*>(p.out) + int64_t(corner.x + row) * p.outputs + corner.y;
    for (int h = 0; h < 2; h++) ends[h] = row + 8 * h < rows ? p.outputs - corner.y : 0;
    stored = 0;
  }

  DEVICE void add_bias(float (&sums)[COLUMNS / 2], int first) const {
#pragma unroll
    for (int block = 0; block < COLUMNS / 8; block++) {
      int at = block / BLOCKS * p.outputs + min(first + block % BLOCKS * 8, p.outputs - 2);
      float2 shift = unpack<T>(__ldg(static_cast<const uint32_t*>(p.bias) + at / 2));
      for (int i = 4 * block; i < 4 * block + 4; i += 2) sums[i] += shift.x, sums[i + 1] += shift.y;
    }
  }

  DEVICE void store(int piece, int h) const {
    auto result = [&](int block) {
      return GATED ? p.gate.template times<T>(words[block][h], words[block + GATED * BLOCKS][h])
                   : words[block][h];
    };
    store_blocks(out + 8 * h * p.outputs, 16 * piece, ends[h], result(2 * piece), result(2 * piece + 1));
  }

  DEVICE void store_all() const {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++) store(i % PIECES, i / PIECES);
  }

  // Says whether there was one. A register array takes only constant indices, hence the loop.
  DEVICE bool store_next() {
    if (stored == PIECES) return false;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
      if (piece == stored) store(piece, 0), store(piece, 1);
    stored++;
    return true;
  }
};

// Replaces a warpgroup's sums by those of the ring's next stages, and calls `meanwhile` as each multiplies.
template <class In, int COLUMNS, class Meanwhile>
DEVICE void multiply_stages(float (&sums)[COLUMNS / 2], int steps, Ring& ring, const Product& p,
                            Meanwhile meanwhile) {
  uint32_t first_x = uniform(p.x_at(0) + threadIdx.x / 128 * 64 * 128),
           first_weights = uniform(p.weights_at(0));
  Ring behind = ring;
#pragma unroll 1
  for (int step = 0; step < steps; step++, behind = ring, ring.next()) {
    ring.await_full();
    uint32_t x = first_x + ring.stage * p.stage_bytes(),
             weights = first_weights + ring.stage * p.stage_bytes();
#pragma unroll 1
    for (int chunk = 0; chunk < p.depth; chunk++, x += p.rows * 128, weights += COLUMNS * 128) {
      uint64_t a = describe(x), b = describe(weights);
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < 4; k++) wgmma<In>(sums, a | 2 * k, b | 2 * k, step | chunk | k);
      commit_wgmmas();
      await_wgmmas<1>();
      if (chunk == 0 && step > 0) behind.release(p.cluster);
    }
    meanwhile();
  }
  await_wgmmas<0>();
  pin(sums);
  behind.release(p.cluster);
}

// The same for each split of the inputs, added up from first to last, as `gemm/quantized_hopper.cu` does.
template <class In, int COLUMNS>
DEVICE void multiply_splits(float (&sums)[COLUMNS / 2], Ring& ring, const Product& p) {
  float of_split[COLUMNS / 2];
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int split = 0; split < p.splits; split++) {
    multiply_stages<In, COLUMNS>(of_split, p.steps / p.splits, ring, p, [] {});
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) sums[i] += of_split[i];
  }
}

// A broad tile is stored while the next one multiplies, so that the tensor cores do not wait for the
// activation or the memory. That takes the registers of a whole feeding warpgroup.
__host__ __device__ constexpr int feeding_warps(int columns) { return columns > 160 ? 4 : 1; }

template <class T, class In, int COLUMNS, bool GATED, bool SPLIT = false>
__global__ void __launch_bounds__(2 * 128 + 32 * feeding_warps(COLUMNS), 1)
    wide_product(const __grid_constant__ Product p, Scales scales) {
  constexpr bool BROAD = feeding_warps(COLUMNS) > 1;
  feed_and_multiply<feeding_warps(COLUMNS)>(p, [&](Ring ring) {
    float sums[COLUMNS / 2];
    Results<T, COLUMNS, GATED> results = {p};
    auto store_earlier = [&] { return BROAD && results.store_next(); };
    for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride()) {
      int2 corner = p.corner(tile);
      TileScales<COLUMNS> tile_scales;
      if constexpr (sizeof(In) == 1) await_previous(), tile_scales.read(scales, corner, p);
      if constexpr (SPLIT) multiply_splits<In, COLUMNS>(sums, ring, p);
      else multiply_stages<In, COLUMNS>(sums, p.steps, ring, p, store_earlier);
      while (store_earlier()) continue;  // with few inputs, some pieces are left
      if constexpr (sizeof(In) == 1) tile_scales.apply(sums);
      results.take(sums, corner);
      if (!BROAD || tile + p.tile_stride() >= p.tiles()) results.store_all();
    }
  });
}

template <class T, class In>
void launch_wide(Tensor where, const Product& p, Scales scales = {}) {
  Launch how = p.launch(ceil_div(p.rows, 64) * 4 + feeding_warps(p.columns),
                        std::max(0, round_up(p.rows, 64) - p.rows - p.depth * p.columns));
  auto run = [&](auto kernel) { launch(kernel, where, how, p, scales); };
  // `ops/tiling.py` chooses among these widths, and the tests launch each.
  if constexpr (sizeof(In) == 2) {
    if (p.splits > 1)
      return with_constant<64, 128>(p.columns, [&](auto n) { run(wide_product<T, In, n, false, true>); });
    if (p.parts == 2)
      return with_constant<32, 64, 128, 224, 256>(p.columns,
                                                  [&](auto n) { run(wide_product<T, In, n, true>); });
  }
  with_constant<32, 48, 64, 96, 128, 160, 192, 224, 256>(p.columns,
                                                         [&](auto n) { run(wide_product<T, In, n, false>); });
}
