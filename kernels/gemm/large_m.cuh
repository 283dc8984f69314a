// Large-M GEMM by wgmma, over the pipeline of `gemm/pipeline.cuh`.
//
// Tiles: up to 128 tokens by 32 to 256 weight rows. With under 64 tokens, wgmma reads past x into the
//        weights, for rows that nobody stores.
// Warps: one or two consumer warpgroups of 64 tokens each, and a producer warp or warpgroup.
#pragma once

#include "common/mma.cuh"
#include "common/wgmma.cuh"
#include "gemm/fp8_scales.cuh"

// A warp reads a tile's scales between its lanes during the main loop, and deals them out afterwards.
template <int BLOCK_N, bool BLOCK_SCALED>
struct TileScales {
  float of_tokens[2], of_columns[ceil_div(BLOCK_N, 32)];

  DEVICE void read(Scales scales, Tile tile, const Gemm& p) {
    int lane = threadIdx.x % 32, token = threadIdx.x / 32 * 16 + lane / 4;
    for (int h = 0; h < 2; h++) of_tokens[h] = scales.of_token(p, tile, token + 8 * h);
    if constexpr (!BLOCK_SCALED)
#pragma unroll
      for (int i = 0; i < ceil_div(BLOCK_N, 32); i++) of_columns[i] = scales.of_row(p, tile, 32 * i + lane);
  }

  DEVICE void apply(float (&acc)[BLOCK_N / 2]) const {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; i++) {
      int lane = i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float scale = BLOCK_SCALED ? 1 : __shfl_sync(FULL_MASK, of_columns[i / 8], lane);
      for (int h = 0; h < 2; h++) {
        float& sum = acc[i / 2 * 4 + 2 * h + i % 2];
        sum = __fmul_rn(sum, of_tokens[h] * scale);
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

// The same for FP8 with a scale for each chunk. The tensor cores wait for a warpgroup's rescaling, so all
// else happens while they run, and two warpgroups take turns.
template <int BLOCK_N, class Meanwhile>
DEVICE void block_scaled_mainloop(float (&acc)[BLOCK_N / 2], Pipeline& pipe, const Gemm& p, Scales scales,
                                  Tile tile, bool pingpong, Meanwhile meanwhile) {
  constexpr int GROUPS = BLOCK_N / RATIO_ROWS;
  int lane = threadIdx.x % 32, warpgroup = warp_uniform(threadIdx.x / 128);
  const float* ratios = scales.ratios(p, tile, lane % GROUPS * RATIO_ROWS);
  float own = __ldg(ratios);
  uint32_t first_x = warp_uniform(p.x_at(0) + warpgroup * 64 * 128),
           first_weights = warp_uniform(p.weights_at(0));
  uint64_t a, b;
  auto begin_stage = [&] {
    a = smem_descriptor(first_x + pipe.stage * p.stage_bytes());
    b = smem_descriptor(first_weights + pipe.stage * p.stage_bytes());
    pipe.wait_full();
  };
  begin_stage();
  Pipeline behind = pipe;
#pragma unroll 1
  for (int block = 0, chunk = 0; block < scales.blocks; block++) {
    bool is_last = block + 1 == scales.blocks;
    if (pingpong) pingpong_wait(warpgroup);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++) wgmma<fp8>(acc, a | 2 * k, b | 2 * k, block | k);
    wgmma_commit();
    if (pingpong) pingpong_arrive(warpgroup);
    if (chunk == 0 && block > 0) behind.release(p.cluster);
    meanwhile();
    float of_groups[GROUPS];
#pragma unroll
    for (int i = 0; i < GROUPS; i++) of_groups[i] = GROUPS > 1 ? __shfl_sync(FULL_MASK, own, i) : own;
    own = __ldg(ratios + block + !is_last);
    a += p.block_m * 8, b += BLOCK_N * 8;
    if (++chunk == p.k_chunks || is_last) {
      chunk = 0, behind = pipe, pipe.next();
      if (!is_last) begin_stage();
    }
    wgmma_wait<0>();
    fence_registers(acc);
#pragma unroll
    for (int i = 0; i < BLOCK_N / 2; i++) acc[i] = __fmul_rn(acc[i], of_groups[i / (RATIO_ROWS / 2)]);
    fence_registers(acc);
  }
  behind.release(p.cluster);
}

enum class KLoop { PLAIN, SPLIT, BLOCK_SCALED };

// A wide tile is stored while the next one multiplies, so that the tensor cores do not wait for the
// activation or the memory. That takes the registers of a whole producer warpgroup.
__host__ __device__ constexpr int producer_warps(int block_n) { return block_n > 160 ? 4 : 1; }

template <class T, class In, int BLOCK_N, bool GATED, KLoop LOOP = KLoop::PLAIN, class Problem = Gemm>
__global__ void __launch_bounds__(2 * 128 + 32 * producer_warps(BLOCK_N), 1)
    large_m_gemm(const __grid_constant__ Problem p, Scales scales) {
  constexpr bool DEFERRED_EPILOGUE = producer_warps(BLOCK_N) > 1;
  warp_specialize<producer_warps(BLOCK_N)>(p, [&](Pipeline pipe) {
    float acc[BLOCK_N / 2];
    Epilogue<T, BLOCK_N, GATED> results = {p};
    auto store_earlier = [&] { return DEFERRED_EPILOGUE && results.store_next(); };
    bool pingpong = LOOP == KLoop::BLOCK_SCALED && BLOCK_N >= 128 && p.block_m > 64;
    if (pingpong && threadIdx.x >= 128) pingpong_arrive(1);
    for (int index = p.first_tile(), tiles = p.tiles(); index < tiles; index += p.tile_stride()) {
      Tile tile = p.tile(index);
      TileScales<BLOCK_N, LOOP == KLoop::BLOCK_SCALED> tile_scales;
      if constexpr (LOOP == KLoop::BLOCK_SCALED) scales.prefetch_ratios(p, tile);
      if constexpr (sizeof(In) == 1) pdl_wait(), tile_scales.read(scales, tile, p);
      if constexpr (LOOP == KLoop::SPLIT) split_k_mainloop<In, BLOCK_N>(acc, pipe, p);
      else if constexpr (LOOP == KLoop::BLOCK_SCALED)
        block_scaled_mainloop<BLOCK_N>(acc, pipe, p, scales, tile, pingpong, store_earlier);
      else mainloop<In, BLOCK_N>(acc, p.steps, pipe, p, store_earlier);
      while (store_earlier()) continue;  // with a short K, some pieces are left
      if constexpr (sizeof(In) == 1) tile_scales.apply(acc);
      results.take(acc, tile);
      if (!DEFERRED_EPILOGUE || index + p.tile_stride() >= tiles) results.store_all();
    }
    if (pingpong && threadIdx.x < 128) pingpong_wait(0);
  });
}

// `ops/gemm/tiling.py` chooses among the same widths, and the tests launch each.
template <class T, class In, bool GATED, KLoop LOOP, int... BLOCK_N, class Problem>
void launch_large_m(Tensor where, const Problem& p, Scales scales = {}) {
  Launch how = p.launch(ceil_div(p.block_m, 64) * 4 + producer_warps(p.block_n),
                        std::max(0, round_up(p.block_m, 64) - p.block_m - p.k_chunks * p.block_n));
  with_constant<BLOCK_N...>(p.block_n, [&](auto n) {
    launch(large_m_gemm<T, In, n, GATED, LOOP, Problem>, where, how, p, scales);
  });
}
