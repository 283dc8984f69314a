// Small-M GEMM for narrow tiles, over the pipeline of `gemm/pipeline.cuh`. Their time is one chain of MMAs
// over K, and a wgmma with few columns follows the one before it sooner than an mma.sync does.
//
// Tiles:  8 to 32 tokens by 16 to 64 weight rows, which are wgmma's A. With under 64 it reads past them, for
//         rows that nobody stores.
// Stages: four chunks each.
// Warps:  one consumer warpgroup, and the producer.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/swapped_mma.cuh"

constexpr int NARROW_N = 64, NARROW_CHUNKS = 4;

template <class T, int TOKENS>
__global__ void __launch_bounds__(128 + 32, 1) narrow_gemm(const __grid_constant__ Gemm p) {
  warp_specialize<1>(p, [&](Pipeline pipe) {
    uint32_t first_x = warp_uniform(p.x_at(0)), first_weights = warp_uniform(p.weights_at(0));
    for (int index = p.first_tile(), tiles = p.tiles(); index < tiles; index += p.tile_stride()) {
      Tile tile = p.tile(index);
      SwappedMma<T, TOKENS> sums;
      auto& acc = reinterpret_cast<float (&)[TOKENS / 2]>(sums.acc);
      Pipeline behind = pipe;
#pragma unroll 1
      for (int step = 0; step < p.steps; step++, behind = pipe, pipe.next()) {
        uint64_t x = smem_descriptor(first_x + pipe.stage * p.stage_bytes()),
                 weights = smem_descriptor(first_weights + pipe.stage * p.stage_bytes());
        pipe.wait_full();
        wgmma_fence();
#pragma unroll
        for (int chunk = 0; chunk < NARROW_CHUNKS; chunk++, x += TOKENS * 8, weights += p.block_n * 8)
#pragma unroll
          for (int k = 0; k < 4; k++) wgmma<T>(acc, weights + 2 * k, x + 2 * k, 1);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) behind.release();
      }
      wgmma_wait<0>();
      fence_registers(acc);
      behind.release();
      auto out_row = [&](int token) {
        return static_cast<T*>(p.out) + int64_t(tile.token + token) * p.outputs;
      };
      if (int first = threadIdx.x / 32 * 16; first < p.block_n)
        sums.store(out_row, tile.tokens, tile.output + first, p.outputs, static_cast<const T*>(p.bias), false,
                   p.gate);
    }
  });
}

inline bool is_narrow(const Gemm& p) {
  return p.block_n <= NARROW_N && p.k_chunks == NARROW_CHUNKS && p.parts == 1 && p.cluster == 1;
}

template <class T>
void launch_narrow(Tensor where, const Gemm& p) {
  with_constant<8, 16, 24, 32>(
      p.block_m, [&](auto n) { launch(narrow_gemm<T, n>, where, p.launch(4 + 1, NARROW_N - p.block_n), p); });
}
