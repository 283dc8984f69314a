// The product of FP8 activations and FP8 weights. A row of x is laid out as in `elementwise/fp8.cuh`.
#include "gemm/large_m.cuh"

namespace {

void linear_fp8(Tensor out, Tensor x, Tensor weight, Tensor weight_scales, OptionalTensor bias, int rows,
                int columns, int depth, int stages, int cluster, bool share_weights) {
  Product p(out, x, weight, bias, SILU, {rows, columns, depth, stages, cluster, share_weights});
  REQUIRE(p.parts == 1);
  Scales scales = {data<float>(x) + weight.size(1) / 4, data<float>(weight_scales), x.stride(0) / 4};
  with_half_type(out, [&]<class T>(T) { launch_wide<T, fp8>(out, p, scales); });
}

}  // namespace

EXPORT(linear_fp8);
