// FP8 GEMM: `gemm/narrow.cuh` up to 32 tokens, else `gemm/large_m.cuh`. A row of x is laid out as in
// `elementwise/fp8.cuh`.
#include "gemm/large_m.cuh"
#include "gemm/narrow.cuh"

namespace {

void linear_fp8(Tensor out, Tensor x, Tensor weight, Tensor weight_scales, OptionalTensor bias, int block_m,
                int block_n, int k_chunks, int stages, int cluster, bool multicast_weights) {
  Gemm p(out, x, weight, bias, SILU, {block_m, block_n, k_chunks, stages, cluster, multicast_weights});
  REQUIRE(p.parts == 1);
  Scales scales(x, weight.size(1), weight_scales);
  with_half_type(out, [&]<class T>(T) {
    if (is_narrow(p)) launch_narrow<T, fp8, 8, 16, 24, 32>(out, p, scales);
    else if (scales.blocks)
      launch_large_m<T, fp8, false, KLoop::BLOCK_SCALED, 32, 64, 96, 128, 192, 224, 256>(out, p, scales);
    else launch_large_m<T, fp8, false, KLoop::PLAIN, 32, 48, 64, 96, 128, 160, 192, 224, 256>(out, p, scales);
  });
}

}  // namespace

EXPORT(linear_fp8);
