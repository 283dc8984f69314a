// out = x times the transposed weight, with the bias and a gated activation, in a 16-bit format.
#include "gemm/small_m.cuh"
#include "gemm/large_m.cuh"

namespace {

constexpr int MOST_THIN_ROWS = 32;

template <class T, int TOKENS>
__global__ void __launch_bounds__(256 / 16 * 32 + 32, 1) thin_product(const __grid_constant__ Product p) {
  feed_and_multiply<1>(p, [&](Ring ring) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, lower = lane / 8 % 2;
    bool gated = p.parts == 2;
    int first = warp * (gated ? 8 : 16), row = first + lower * (gated ? p.columns / 2 : 8) + lane % 8;
    // The swizzle moves each 16 bytes of a row by the row's place among eight.
    auto swizzled = [&](int piece) { return (piece ^ lane % 8) * 16; };
    for (int tile = p.first_tile(); tile < p.tiles(); tile += p.tile_stride()) {
      ThinSums<T, TOKENS> sums;
      for (int step = 0; step < p.steps; step++, ring.next()) {
        uint32_t x = p.x_at(ring.stage), weights = p.weights_at(ring.stage) + row * 128;
        ring.await_full();
#pragma unroll 1
        for (int chunk = 0; chunk < p.depth; chunk++, x += TOKENS * 128, weights += p.columns * 128) {
          uint32_t a[4][4];
#pragma unroll
          for (int k = 0; k < 4; k++) load_matrices(a[k], weights + swizzled(2 * k + lane / 16));
#pragma unroll
          for (int k = 0; k < 4; k += 2)
            sums.add(a[k], a[k + 1], [&](int token) { return x + token * 128 + swizzled(2 * k + lane / 8); });
        }
        ring.release(p.cluster);
      }
      int2 corner = p.corner(tile);
      auto out_row = [&](int token) {
        return static_cast<T*>(p.out) + int64_t(corner.x + token) * p.outputs;
      };
      sums.store(out_row, p.tokens - corner.x, corner.y + first, p.outputs, static_cast<const T*>(p.bias),
                 gated, p.gate);
    }
  });
}

// Gated if the weight has twice out's columns.
void linear(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, bool fresh_weight,
            int splits, int rows, int columns, int depth, int stages, int cluster, bool share_weights) {
  Product p(out, x, weight, bias, activation, {rows, columns, depth, stages, cluster, share_weights});
  p.fresh_weight = fresh_weight, p.splits = splits;
  REQUIRE(splits == 1 || (p.parts == 1 && rows > MOST_THIN_ROWS && x.size(1) % (splits * depth * 64) == 0));
  with_half_type(out, [&]<class T>(T) {
    if (rows > MOST_THIN_ROWS) return launch_wide<T, T>(out, p);
    REQUIRE(columns % 16 == 0 && columns <= 256);
    with_constant<8, 16, 24, 32>(
        rows, [&](auto n) { launch(thin_product<T, n>, out, p.launch(columns / 16 + 1, 0), p); });
  });
}

}  // namespace

EXPORT(linear);
