// 16-bit GEMM with a fused bias and gate: `gemm/small_m.cuh` or `gemm/narrow.cuh` up to 32 tokens, else
// `gemm/large_m.cuh`.
#include "gemm/large_m.cuh"
#include "gemm/narrow.cuh"
#include "gemm/small_m.cuh"

namespace {

// Gated if the weight has twice out's columns.
void linear(Tensor out, Tensor x, Tensor weight, OptionalTensor bias, int activation, bool fresh_weight,
            int splits, int block_m, int block_n, int k_chunks, int stages, int cluster,
            bool multicast_weights) {
  Gemm p(out, x, weight, bias, activation, {block_m, block_n, k_chunks, stages, cluster, multicast_weights});
  p.fresh_weight = fresh_weight, p.splits = splits;
  REQUIRE(splits == 1 || (p.parts == 1 && block_m > SMALL_M && x.size(1) % (splits * k_chunks * 64) == 0));
  with_half_type(out, [&]<class T>(T) {
    if (is_narrow(p)) launch_narrow<T, T, 8, 16, 24, 32>(out, p);
    else if (block_m <= SMALL_M) launch_small_m<T, 8, 16, 24, 32>(out, p);
    else if (splits > 1) launch_large_m<T, T, false, KLoop::SPLIT, 64, 128>(out, p);
    else if (p.parts == 2) launch_large_m<T, T, true, KLoop::PLAIN, 32, 64, 128, 224, 256>(out, p);
    else launch_large_m<T, T, false, KLoop::PLAIN, 32, 48, 64, 96, 128, 160, 192, 224, 256>(out, p);
  });
}

}  // namespace

EXPORT(linear);
