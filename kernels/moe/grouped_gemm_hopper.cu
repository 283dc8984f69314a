// Grouped GEMM with 16-bit experts: the kernels of `gemm/small_m.cuh` and `gemm/large_m.cuh`, over a list of
// tiles.
#include "gemm/large_m.cuh"
#include "gemm/small_m.cuh"

namespace {

void grouped_linear(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, int experts,
                    Tensor tiles, bool fresh_tiles, int block_m, int block_n, int k_chunks, int stages) {
  Tiling tiling = {block_m, block_n, k_chunks, stages, 1, false};
  GroupedGemm p(out, x, weight, bias, activation, tiling, experts, tiles, fresh_tiles);
  with_half_type(out, [&]<class T>(T) {
    if (block_m <= SMALL_M) launch_small_m<T, 8, 16>(out, p);
    else if (p.parts == 2) launch_large_m<T, T, true, KLoop::PLAIN, 128, 256>(out, p);
    else launch_large_m<T, T, false, KLoop::PLAIN, 128, 256>(out, p);
  });
}

}  // namespace

EXPORT(grouped_linear);
