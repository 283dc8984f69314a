// Small-M GEMM for narrow tiles, over the pipeline of `gemm/pipeline.cuh`. Their time is one chain of MMAs
// over K, and a wgmma with few columns follows the one before it sooner than an mma.sync or a wider one does.
//
// Tiles:  8 to 32 tokens by 16 to 64 weight rows, which are wgmma's A. With under 64 it reads past them, for
//         rows that nobody stores.
// Stages: four chunks each.
// Warps:  one consumer warpgroup, and the producer.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/fp8_scales.cuh"
#include "gemm/swapped_mma.cuh"

constexpr int NARROW_N = 64, NARROW_CHUNKS = 4;

// In FP8 a chunk is a block, and a warp's 16 rows have one ratio for it. Each lane holds a stage's, since a
// load in the chain would wait behind the weights.
struct StageRatios {
  const float* ratios;
  int blocks;
  float held[NARROW_CHUNKS], before_chunks[NARROW_CHUNKS];

  // The last block's is left for the end: a chunk of padding would drop the low bits of a rescaled sum.
  DEVICE void advance(int step) {
    if (step % 32 == 0)
#pragma unroll
      for (int chunk = 0; chunk < NARROW_CHUNKS; chunk++) {
        int block = (step + threadIdx.x % 32) * NARROW_CHUNKS + chunk;
        held[chunk] = 0 < block && block < blocks ? __ldg(ratios + block - 1) : 1;
      }
#pragma unroll
    for (int chunk = 0; chunk < NARROW_CHUNKS; chunk++)
      before_chunks[chunk] = __shfl_sync(FULL_MASK, held[chunk], step);
  }
};

template <int COUNT>
DEVICE void rescale(float (&acc)[COUNT], float ratio) {
  wgmma_wait<0>();
  fence_registers(acc);
#pragma unroll
  for (float& sum : acc) sum = __fmul_rn(sum, ratio);
  fence_registers(acc);
}

template <class In, bool BLOCK_SCALED, int TOKENS>
DEVICE void narrow_mainloop(float (&acc)[TOKENS / 2], Pipeline& pipe, const Gemm& p, StageRatios ratios) {
  // Whatever is worked out between two stages lengthens the chain.
  uint64_t first_x = smem_descriptor(warp_uniform(p.x_at(0))),
           first_weights = smem_descriptor(warp_uniform(p.weights_at(0)));
  uint32_t stride = warp_uniform(p.stage_bytes() / 16);
  pipe.barriers = warp_uniform(pipe.barriers);
  Pipeline behind = pipe;
#pragma unroll 1
  for (int step = 0; step < p.steps; step++, behind = pipe, pipe.next()) {
    uint64_t x = first_x + pipe.stage * stride, weights = first_weights + pipe.stage * stride;
    if constexpr (BLOCK_SCALED) ratios.advance(step);
    pipe.wait_full();
#pragma unroll
    for (int chunk = 0; chunk < NARROW_CHUNKS; chunk++, x += TOKENS * 8, weights += p.block_n * 8) {
      if constexpr (BLOCK_SCALED) rescale(acc, ratios.before_chunks[chunk]);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) wgmma<In>(acc, weights + 2 * k, x + 2 * k, 1);
      wgmma_commit();
      if (chunk > 0) continue;
      wgmma_wait<1>();
      if (step > 0) behind.release();
    }
  }
  wgmma_wait<0>();
  fence_registers(acc);
  behind.release();
}

// The scales of a lane's tokens and of its two rows, read ahead of the main loop. They multiply in the order
// of `gemm/large_m.cuh`.
template <int TOKENS, bool BLOCK_SCALED>
struct LaneScales {
  float of_tokens[TOKENS / 4], of_rows[2];

  DEVICE void read(Scales scales, Tile tile, const Gemm& p) {
    int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
    for (int h = 0; h < 2; h++)
      of_rows[h] =
          BLOCK_SCALED ? scales.ratios(p, tile, row)[scales.blocks - 1] : scales.of_row(p, tile, row + 8 * h);
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++)
      of_tokens[i] = scales.of_token(p, tile, i / 2 * 8 + lane % 4 * 2 + i % 2);
  }

  DEVICE void apply(float (&acc)[TOKENS / 2]) const {
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
      float of_token = of_tokens[i / 4 * 2 + i % 2], of_row = of_rows[i / 2 % 2];
      acc[i] = BLOCK_SCALED ? __fmul_rn(__fmul_rn(acc[i], of_row), of_token)
                            : __fmul_rn(acc[i], of_token * of_row);
    }
  }
};

template <class T, class In, int TOKENS, bool BLOCK_SCALED, class Problem>
__global__ void __launch_bounds__(128 + 32, 1) narrow_gemm(const __grid_constant__ Problem p, Scales scales) {
  warp_specialize<1>(p, [&](Pipeline pipe) {
    int first = threadIdx.x / 32 * 16;
    for (int index = p.first_tile(), tiles = p.tiles(); index < tiles; index += p.tile_stride()) {
      Tile tile = p.tile(index);
      SwappedMma<T, TOKENS> sums;
      auto& acc = reinterpret_cast<float (&)[TOKENS / 2]>(sums.acc);
      LaneScales<TOKENS, BLOCK_SCALED> lane_scales;
      if constexpr (BLOCK_SCALED) scales.prefetch_ratios(p, tile);
      if constexpr (sizeof(In) == 1) pdl_wait(), lane_scales.read(scales, tile, p);
      narrow_mainloop<In, BLOCK_SCALED, TOKENS>(acc, pipe, p, {scales.ratios(p, tile, first), scales.blocks});
      if constexpr (sizeof(In) == 1) lane_scales.apply(acc);
      auto out_row = [&](int token) {
        return static_cast<T*>(p.out) + int64_t(tile.token + token) * p.outputs;
      };
      if (first < p.block_n)
        sums.store(out_row, tile.tokens, tile.output + first, p.outputs,
                   expert_bias<T>(p.bias, tile.expert, p.outputs), false, p.gate);
    }
  });
}

inline bool is_narrow(const Gemm& p) {
  return p.block_m <= SMALL_M && p.block_n <= NARROW_N && p.k_chunks == NARROW_CHUNKS && p.parts == 1 &&
         p.cluster == 1;
}

template <class T, class In, int... BLOCK_M, class Problem>
void launch_narrow(Tensor where, const Problem& p, Scales scales = {}) {
  with_constant<BLOCK_M...>(p.block_m, [&](auto n) {
    auto kernel = narrow_gemm<T, In, n, false, Problem>;
    if constexpr (sizeof(In) == 1)
      if (scales.blocks) kernel = narrow_gemm<T, In, n, true, Problem>;
    launch(kernel, where, p.launch(4 + 1, NARROW_N - p.block_n), p, scales);
  });
}
