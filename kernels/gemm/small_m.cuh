// Small-M GEMM by mma.sync, over the pipeline of `gemm/pipeline.cuh`.
//
// Tiles: 8 to 32 tokens by 16 to 256 weight rows.
// Warps: a consumer for each 16 weight rows, and the producer.
#pragma once

#include "gemm/pipeline.cuh"
#include "gemm/swapped_mma.cuh"

// A narrow tile waits for its chain of MMAs, so unrolled chunks let the loads run ahead of it.
template <int CHUNKS, class T, int TOKENS>
DEVICE void add_chunks(SwappedMma<T, TOKENS>& acc, uint32_t x, uint32_t weights, int block_n) {
  int lane = threadIdx.x % 32;
  // The swizzle moves each 16 bytes of a row by the row's place among eight.
  auto swizzled = [&](int piece) { return (piece ^ lane % 8) * 16; };
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++, x += TOKENS * 128, weights += block_n * 128) {
    uint32_t a[4][4];
#pragma unroll
    for (int k = 0; k < 4; k++) ldmatrix(a[k], weights + swizzled(2 * k + lane / 16));
#pragma unroll
    for (int k = 0; k < 4; k += 2)
      acc.add(a[k], a[k + 1], [&](int token) { return x + token * 128 + swizzled(2 * k + lane / 8); });
  }
}

template <class T, int TOKENS, class Problem>
__global__ void __launch_bounds__(256 / 16 * 32 + 32, 1) small_m_gemm(const __grid_constant__ Problem p) {
  warp_specialize<1>(p, [&](Pipeline pipe) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, lower = lane / 8 % 2;
    bool gated = p.parts == 2;
    int first = warp * (gated ? 8 : 16), row = first + lower * (gated ? p.block_n / 2 : 8) + lane % 8;
    uint32_t first_x = pinned(p.x_at(0)), first_weights = pinned(p.weights_at(0) + row * 128),
             stage_bytes = pinned(p.stage_bytes());
    for (int index = p.first_tile(), tiles = p.tiles(); index < tiles; index += p.tile_stride()) {
      Tile tile = p.tile(index);
      SwappedMma<T, TOKENS> acc;
#pragma unroll 1
      for (int step = 0; step < p.steps; step++, pipe.next()) {
        uint32_t x = first_x + pipe.stage * stage_bytes, weights = first_weights + pipe.stage * stage_bytes;
        pipe.wait_full();
        if (p.k_chunks == 4) add_chunks<4>(acc, x, weights, p.block_n);
        else
#pragma unroll 1
          for (int chunk = 0; chunk < p.k_chunks; chunk++)
            add_chunks<1>(acc, x + chunk * TOKENS * 128, weights + chunk * p.block_n * 128, p.block_n);
        pipe.release(p.cluster);
      }
      auto out_row = [&](int token) {
        return static_cast<T*>(p.out) + int64_t(tile.token + token) * p.outputs;
      };
      acc.store(out_row, tile.tokens, tile.output + first, p.outputs,
                expert_bias<T>(p.bias, tile.expert, p.parts * p.outputs), gated, p.gate);
    }
  });
}

template <class T, int... BLOCK_M, class Problem>
void launch_small_m(Tensor where, const Problem& p) {
  REQUIRE(p.block_n % 16 == 0 && p.block_n <= 256);
  with_constant<BLOCK_M...>(p.block_m, [&](auto n) {
    launch(small_m_gemm<T, n, Problem>, where, p.launch(p.block_n / 16 + 1, 0), p);
  });
}
