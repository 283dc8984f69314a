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

template <class T, class In, int COLUMNS, bool GATED>
DEVICE void store_tile(const float (&sums)[COLUMNS / 2], const T* bias, int2 corner, const Product& p,
                       Scales scales) {
  constexpr int BLOCKS = COLUMNS / (GATED ? 16 : 8);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int first = corner.x + threadIdx.x / 32 * 16 + half * 8, token = first + threadIdx.x % 32 / 4;
    if (first >= min(p.tokens, corner.x + p.rows)) break;
    float token_scale = sizeof(In) == 1 ? scales.tokens[min(token, p.tokens - 1) * scales.token_stride] : 1;
    auto rounded = [&](int block, int part) {
      int at = (part * BLOCKS + block) * 4 + half * 2;
      int row = part * p.outputs + min(corner.y + block * 8 + int(threadIdx.x) % 4 * 2, p.outputs - 2);
      float2 sum = {sums[at], sums[at + 1]};
      if constexpr (sizeof(In) == 1) {
        float2 scale = __ldg(reinterpret_cast<const float2*>(scales.weights + row));
        sum = {__fmul_rn(sum.x, __fmul_rn(token_scale, scale.x)),
               __fmul_rn(sum.y, __fmul_rn(token_scale, scale.y))};
      }
      float2 shift = bias ? unpack<T>(__ldg(reinterpret_cast<const uint32_t*>(bias + row))) : float2{};
      return pack<T>(sum.x + shift.x, sum.y + shift.y);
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

template <class T, class In, int COLUMNS, bool GATED>
__global__ void __launch_bounds__(2 * 128 + 32, 1)
    wide_product(const __grid_constant__ Product p, Scales scales) {
  feed_and_multiply(p, [&](Ring ring) {
    int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
    float sums[COLUMNS / 2];
    for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride()) {
      int2 corner = p.corner(tile);
      if (int row = corner.y + threadIdx.x % 8 * 32;
          sizeof(In) == 1 && threadIdx.x < 8 * p.parts && row < p.outputs)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(scales.weights + threadIdx.x / 8 * p.outputs + row));
      Ring behind = ring;
      for (int step = 0; step < p.steps; step++, behind = ring, ring.next()) {
        ring.await_full();
        uint64_t a = describe(p.x_at(ring.stage) + warpgroup * 64 * 128),
                 b = describe(p.weights_at(ring.stage));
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
      if (p.bias) store_tile<T, In, COLUMNS, GATED>(sums, static_cast<const T*>(p.bias), corner, p, scales);
      else store_tile<T, In, COLUMNS, GATED>(sums, static_cast<const T*>(nullptr), corner, p, scales);
    }
  });
}

template <class T, class In>
void launch_wide(Tensor where, const Product& p, Scales scales = {}) {
  Launch how =
      p.launch(ceil_div(p.rows, 64) * 4, std::max(0, round_up(p.rows, 64) - p.rows - p.depth * p.columns));
  auto run = [&](auto kernel) { launch(kernel, where, how, p, scales); };
  if (p.parts == 2)
    with_constant<32, 64, 128, 224, 256>(p.columns, [&](auto n) { run(wide_product<T, In, n, true>); });
  else
    with_constant<32, 48, 64, 96, 128, 160, 192, 256>(p.columns,
                                                      [&](auto n) { run(wide_product<T, In, n, false>); });
}
