// The product for many tokens: one or two warpgroups multiply 64 tokens each by a tile's weights.
//
// With under 64 tokens, wgmma reads past x into the weights, for rows that nobody stores.
#pragma once

#include "mma.cuh"
#include "product.cuh"
#include "wgmma.cuh"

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

template <class T, int COLUMNS, bool GATED>
DEVICE void store_tile(const float (&sums)[COLUMNS / 2], const T* bias, int2 corner, const Product& p) {
  constexpr int BLOCKS = COLUMNS / (GATED ? 16 : 8);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int first = corner.x + threadIdx.x / 32 * 16 + half * 8, token = first + threadIdx.x % 32 / 4;
    if (first >= min(p.tokens, corner.x + p.rows)) break;
    auto rounded = [&](int block, int part) {
      int at = (part * BLOCKS + block) * 4 + half * 2;
      int row = part * p.outputs + min(corner.y + block * 8 + int(threadIdx.x) % 4 * 2, p.outputs - 2);
      if (!bias) return pack<T>(sums[at], sums[at + 1]);
      float2 shift = unpack<T>(__ldg(reinterpret_cast<const uint32_t*>(bias + row)));
      return pack<T>(sums[at] + shift.x, sums[at + 1] + shift.y);
    };
    auto result = [&](int block) {
      return GATED ? p.gate.template times<T>(rounded(block, 0), rounded(block, GATED)) : rounded(block, 0);
    };
    T* out = static_cast<T*>(p.out) + int64_t(token) * p.outputs;
#pragma unroll
    for (int block = 0; block < BLOCKS; block += 2)
      store_blocks(out, corner.y + block * 8, token < p.tokens ? p.outputs : 0, result(block),
                   result(block + 1));
  }
}

// Replaces a warpgroup's sums by those of the ring's next stages.
template <class In, int COLUMNS>
DEVICE void multiply_stages(float (&sums)[COLUMNS / 2], int steps, Ring& ring, const Product& p) {
  int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  Ring behind = ring;
  for (int step = 0; step < steps; step++, behind = ring, ring.next()) {
    ring.await_full();
    uint64_t a = describe(p.x_at(ring.stage) + warpgroup * 64 * 128), b = describe(p.weights_at(ring.stage));
#pragma unroll 1
    for (int chunk = 0; chunk < p.depth; chunk++, a += p.rows * 8, b += COLUMNS * 8) {
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < 4; k++) wgmma<In>(sums, a + 2 * k, b + 2 * k, step | chunk | k);
      commit_wgmmas();
      await_wgmmas<1>();
      if (chunk == 0 && step > 0) behind.release(p.cluster);
    }
  }
  await_wgmmas<0>();
  pin(sums);
  behind.release(p.cluster);
}

// The same for each split of the inputs, added up from first to last, as `packed_hopper.cu` does.
template <class In, int COLUMNS>
DEVICE void multiply_splits(float (&sums)[COLUMNS / 2], Ring& ring, const Product& p) {
  float of_split[COLUMNS / 2];
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int split = 0; split < p.splits; split++) {
    multiply_stages<In, COLUMNS>(of_split, p.steps / p.splits, ring, p);
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) sums[i] += of_split[i];
  }
}

template <class T, class In, int COLUMNS, bool GATED, bool SPLIT = false>
__global__ void __launch_bounds__(2 * 128 + 32, 1)
    wide_product(const __grid_constant__ Product p, Scales scales) {
  feed_and_multiply(p, [&](Ring ring) {
    float sums[COLUMNS / 2];
    for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride()) {
      int2 corner = p.corner(tile);
      TileScales<COLUMNS> tile_scales;
      if constexpr (sizeof(In) == 1) await_previous(), tile_scales.read(scales, corner, p);
      if constexpr (SPLIT) multiply_splits<In, COLUMNS>(sums, ring, p);
      else multiply_stages<In, COLUMNS>(sums, p.steps, ring, p);
      if constexpr (sizeof(In) == 1) tile_scales.apply(sums);
      // Two copies, so that the one without a bias has no branches.
      if (p.bias) store_tile<T, COLUMNS, GATED>(sums, static_cast<const T*>(p.bias), corner, p);
      else store_tile<T, COLUMNS, GATED>(sums, static_cast<const T*>(nullptr), corner, p);
    }
  });
}

template <class T, class In>
void launch_wide(Tensor where, const Product& p, Scales scales = {}) {
  Launch how =
      p.launch(ceil_div(p.rows, 64) * 4, std::max(0, round_up(p.rows, 64) - p.rows - p.depth * p.columns));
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
