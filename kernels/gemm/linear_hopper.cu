// out = x times the transposed weight, with the bias and a gated activation, in a 16-bit format.
#include "gemm/large_m.cuh"
#include "gemm/small_m.cuh"

namespace {

constexpr int SMALL_M = 32;

template <class T, int TOKENS>
__global__ void __launch_bounds__(256 / 16 * 32 + 32, 1) small_m_gemm(const __grid_constant__ Gemm p) {
  warp_specialize<1>(p, [&](Pipeline pipe) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, lower = lane / 8 % 2;
    bool gated = p.parts == 2;
    int first = warp * (gated ? 8 : 16), row = first + lower * (gated ? p.block_n / 2 : 8) + lane % 8;
    // The swizzle moves each 16 bytes of a row by the row's place among eight.
    auto swizzled = [&](int piece) { return (piece ^ lane % 8) * 16; };
    for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride()) {
      SmallMAccumulator<T, TOKENS> acc;
      for (int step = 0; step < p.steps; step++, pipe.next()) {
        uint32_t x = p.x_at(pipe.stage), weights = p.weights_at(pipe.stage) + row * 128;
        pipe.wait_full();
#pragma unroll 1
        for (int chunk = 0; chunk < p.k_chunks; chunk++, x += TOKENS * 128, weights += p.block_n * 128) {
          uint32_t a[4][4];
#pragma unroll
          for (int k = 0; k < 4; k++) ldmatrix(a[k], weights + swizzled(2 * k + lane / 16));
#pragma unroll
          for (int k = 0; k < 4; k += 2)
            acc.add(a[k], a[k + 1], [&](int token) { return x + token * 128 + swizzled(2 * k + lane / 8); });
        }
        pipe.release(p.cluster);
      }
      int2 tile_origin = p.tile_origin(tile);
      auto out_row = [&](int token) {
        return static_cast<T*>(p.out) + int64_t(tile_origin.x + token) * p.outputs;
      };
      acc.store(out_row, p.tokens - tile_origin.x, tile_origin.y + first, p.outputs,
                static_cast<const T*>(p.bias), gated, p.gate);
    }
  });
}

// Gated if the weight has twice out's columns.
void linear(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, bool fresh_weight,
            int splits, int block_m, int block_n, int k_chunks, int stages, int cluster,
            bool multicast_weights) {
  Gemm p(out, x, weight, bias, activation, {block_m, block_n, k_chunks, stages, cluster, multicast_weights});
  p.fresh_weight = fresh_weight, p.splits = splits;
  REQUIRE(splits == 1 || (p.parts == 1 && block_m > SMALL_M && x.size(1) % (splits * k_chunks * 64) == 0));
  with_half_type(out, [&]<class T>(T) {
    if (block_m > SMALL_M) return launch_large_m<T, T>(out, p);
    REQUIRE(block_n % 16 == 0 && block_n <= 256);
    with_constant<8, 16, 24, 32>(
        block_m, [&](auto n) { launch(small_m_gemm<T, n>, out, p.launch(block_n / 16 + 1, 0), p); });
  });
}

}  // namespace

EXPORT(linear);
