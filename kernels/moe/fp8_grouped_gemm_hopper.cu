// Grouped GEMM in FP8: the kernels of `gemm/narrow.cuh` and `gemm/large_m.cuh`, over a list of tiles.
#include "gemm/large_m.cuh"
#include "gemm/narrow.cuh"

namespace {

void grouped_linear_fp8(Tensor out, Tensor x, Tensor weight, Tensor weight_scales, OptionalTensor bias,
                        int experts, Tensor tiles, bool fresh_tiles, int block_m, int block_n, int k_chunks,
                        int stages) {
  Tiling tiling = {block_m, block_n, k_chunks, stages, 1, false};
  GroupedGemm p(out, x, weight, bias, SILU, tiling, experts, tiles, fresh_tiles);
  REQUIRE(p.parts == 1);
  Scales scales(x, weight.size(1), weight_scales);
  with_half_type(out, [&]<class T>(T) {
    if (is_narrow(p)) launch_narrow<T, fp8, 8>(out, p, scales);
    else if (scales.blocks) launch_large_m<T, fp8, false, KLoop::BLOCK_SCALED, 96, 128, 256>(out, p, scales);
    else launch_large_m<T, fp8, false, KLoop::PLAIN, 96, 128, 256>(out, p, scales);
  });
}

}  // namespace

EXPORT(grouped_linear_fp8);
