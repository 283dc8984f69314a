// Large-M GEMM by wgmma, over the pipeline of `gemm/pipeline.cuh`.
//
// Tiles: up to 128 tokens by 32 to 256 weight rows. With under 64 tokens, wgmma reads past x into the
//        weights, for rows that nobody stores.
// Warps: one or two consumer warpgroups of 64 tokens each, and a producer warp or warpgroup.
#pragma once

#include "common/mma.cuh"
#include "common/wgmma.cuh"
#include "gemm/pipeline.cuh"

// In FP8, an accumulator is multiplied by its token's scale and by its weight row's.
struct Scales {
  const float *tokens, *weights;
  int64_t token_stride;
};

// A warp reads a tile's scales between its lanes during the main loop, and deals them out afterwards.
template <int BLOCK_N>
struct TileScales {
  float of_tokens[2], of_columns[ceil_div(BLOCK_N, 32)];

  DEVICE void read(Scales scales, Tile tile, const Gemm& p) {
    int lane = threadIdx.x % 32, token = tile.token + threadIdx.x / 32 * 16 + lane / 4;
    for (int h = 0; h < 2; h++)
      of_tokens[h] = scales.tokens[min(token + 8 * h, p.tokens - 1) * scales.token_stride];
#pragma unroll
    for (int i = 0; i < ceil_div(BLOCK_N, 32); i++)
      of_columns[i] = scales.weights[min(tile.output + 32 * i + lane, p.outputs - 1)];
  }

  DEVICE void apply(float (&acc)[BLOCK_N / 2]) const {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; i++) {
      float scale = __shfl_sync(FULL_MASK, of_columns[i / 8], i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      for (int h = 0; h < 2; h++) {
        float& sum = acc[i / 2 * 4 + 2 * h + i % 2];
        sum = __fmul_rn(sum, __fmul_rn(of_tokens[h], scale));
      }
    }
  }
};

// A tile's accumulators, rounded. They are stored in pieces of 16 outputs.
template <class T, int BLOCK_N, bool GATED>
struct Epilogue {
  static constexpr int BLOCKS = BLOCK_N / (GATED ? 16 : 8), PIECES = BLOCKS / 2;
  const Gemm& p;
  uint32_t words[BLOCK_N / 8][2];  // of each block, for a lane's two tokens
  T* out;
  int ends[2], stored = PIECES;

  DEVICE void take(float (&acc)[BLOCK_N / 2], Tile tile) {
    if (p.bias) add_bias(acc, tile);
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; i++) words[i / 2][i % 2] = pack<T>(acc[2 * i], acc[2 * i + 1]);
    int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    out = static_cast<T*>(p.out) + int64_t(tile.token + row) * p.outputs + tile.output;
    for (int h = 0; h < 2; h++) ends[h] = row + 8 * h < tile.tokens ? p.outputs - tile.output : 0;
    stored = 0;
  }

  DEVICE void add_bias(float (&acc)[BLOCK_N / 2], Tile tile) const {
    int first = tile.output + threadIdx.x % 4 * 2, matrix = tile.expert * (1 + GATED);
#pragma unroll
    for (int block = 0; block < BLOCK_N / 8; block++) {
      int at = (matrix + block / BLOCKS) * p.outputs + min(first + block % BLOCKS * 8, p.outputs - 2);
      float2 shift = unpack<T>(__ldg(static_cast<const uint32_t*>(p.bias) + at / 2));
      for (int i = 4 * block; i < 4 * block + 4; i += 2) acc[i] += shift.x, acc[i + 1] += shift.y;
    }
  }

  DEVICE void store(int piece, int h) const {
    auto result = [&](int block) {
      return GATED ? p.gate.template times<T>(words[block][h], words[block + GATED * BLOCKS][h])
                   : words[block][h];
    };
    store_fragments(out + 8 * h * p.outputs, 16 * piece, ends[h], result(2 * piece), result(2 * piece + 1));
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

// Replaces a warpgroup's accumulators by the next stages' result, and calls `meanwhile` during each.
template <class In, int BLOCK_N, class Meanwhile>
DEVICE void mainloop(float (&acc)[BLOCK_N / 2], int steps, Pipeline& pipe, const Gemm& p,
                     Meanwhile meanwhile) {
  uint32_t first_x = warp_uniform(p.x_at(0) + threadIdx.x / 128 * 64 * 128),
           first_weights = warp_uniform(p.weights_at(0));
  Pipeline behind = pipe;
#pragma unroll 1
  for (int step = 0; step < steps; step++, behind = pipe, pipe.next()) {
    pipe.wait_full();
    uint32_t x = first_x + pipe.stage * p.stage_bytes(),
             weights = first_weights + pipe.stage * p.stage_bytes();
#pragma unroll 1
    for (int chunk = 0; chunk < p.k_chunks; chunk++, x += p.block_m * 128, weights += BLOCK_N * 128) {
      uint64_t a = smem_descriptor(x), b = smem_descriptor(weights);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) wgmma<In>(acc, a | 2 * k, b | 2 * k, step | chunk | k);
      wgmma_commit();
      wgmma_wait<1>();
      if (chunk == 0 && step > 0) behind.release(p.cluster);
    }
    meanwhile();
  }
  wgmma_wait<0>();
  fence_registers(acc);
  behind.release(p.cluster);
}

// The same for each split of K, added up from first to last, as `gemm/quantized_hopper.cu` does.
template <class In, int BLOCK_N>
DEVICE void split_k_mainloop(float (&acc)[BLOCK_N / 2], Pipeline& pipe, const Gemm& p) {
  float of_split[BLOCK_N / 2];
#pragma unroll
  for (float& sum : acc) sum = 0;
#pragma unroll 1
  for (int split = 0; split < p.splits; split++) {
    mainloop<In, BLOCK_N>(of_split, p.steps / p.splits, pipe, p, [] {});
#pragma unroll
    for (int i = 0; i < BLOCK_N / 2; i++) acc[i] += of_split[i];
  }
}

// A wide tile is stored while the next one multiplies, so that the tensor cores do not wait for the
// activation or the memory. That takes the registers of a whole producer warpgroup.
__host__ __device__ constexpr int producer_warps(int block_n) { return block_n > 160 ? 4 : 1; }

template <class T, class In, int BLOCK_N, bool GATED, bool SPLIT = false, class Problem = Gemm>
__global__ void __launch_bounds__(2 * 128 + 32 * producer_warps(BLOCK_N), 1)
    large_m_gemm(const __grid_constant__ Problem p, Scales scales) {
  constexpr bool DEFERRED_EPILOGUE = producer_warps(BLOCK_N) > 1;
  warp_specialize<producer_warps(BLOCK_N)>(p, [&](Pipeline pipe) {
    float acc[BLOCK_N / 2];
    Epilogue<T, BLOCK_N, GATED> results = {p};
    auto store_earlier = [&] { return DEFERRED_EPILOGUE && results.store_next(); };
    for (int index = p.first_tile(), tiles = p.tiles(); index < tiles; index += p.tile_stride()) {
      Tile tile = p.tile(index);
      TileScales<BLOCK_N> tile_scales;
      if constexpr (sizeof(In) == 1) pdl_wait(), tile_scales.read(scales, tile, p);
      if constexpr (SPLIT) split_k_mainloop<In, BLOCK_N>(acc, pipe, p);
      else mainloop<In, BLOCK_N>(acc, p.steps, pipe, p, store_earlier);
      while (store_earlier()) continue;  // with a short K, some pieces are left
      if constexpr (sizeof(In) == 1) tile_scales.apply(acc);
      results.take(acc, tile);
      if (!DEFERRED_EPILOGUE || index + p.tile_stride() >= tiles) results.store_all();
    }
  });
}

inline Launch large_m_launch(const Gemm& p) {
  return p.launch(ceil_div(p.block_m, 64) * 4 + producer_warps(p.block_n),
                  std::max(0, round_up(p.block_m, 64) - p.block_m - p.k_chunks * p.block_n));
}

template <class T, class In>
void launch_large_m(Tensor where, const Gemm& p, Scales scales = {}) {
  auto run = [&](auto kernel) { launch(kernel, where, large_m_launch(p), p, scales); };
  // `ops/gemm/tiling.py` chooses among these widths, and the tests launch each.
  if constexpr (sizeof(In) == 2) {
    if (p.splits > 1)
      return with_constant<64, 128>(p.block_n, [&](auto n) { run(large_m_gemm<T, In, n, false, true>); });
    if (p.parts == 2)
      return with_constant<32, 64, 128, 224, 256>(p.block_n,
                                                  [&](auto n) { run(large_m_gemm<T, In, n, true>); });
  }
  with_constant<32, 48, 64, 96, 128, 160, 192, 224, 256>(p.block_n,
                                                         [&](auto n) { run(large_m_gemm<T, In, n, false>); });
}
