// A router's GEMM. Its logits stay in float32, since rounding them would change which experts are chosen.
//
// Tiles: 16 experts by 8 tokens, up to 64 by 64. Operands go from global memory straight to registers.
// Warps: eight, which take pieces of 32 inputs in turn, and are summed from first to last. A router is
//        narrow, so one chain of MMAs over all of K would be most of its time.
// K may be walked in any fixed order, so a lane takes eight neighbours at once as its part of two MMAs.
#include "common/mma.cuh"

namespace {

constexpr int WARPS = 8, PIECE = 32;

struct Problem {
  float* logits;
  const void *x, *weights, *bias;
  int64_t x_stride;
  int tokens, experts, inputs;
};

// This lane's part of some rows, in groups of eight, for a warp's next few pieces.
template <class T, int GROUPS, int AHEAD>
struct Operand {
  uint4 words[AHEAD][GROUPS];

  DEVICE void load(const void* matrix, int64_t stride, int first_row, int rows, int done, int inputs) {
#pragma unroll
    for (int i = 0; i < AHEAD * GROUPS; i++) {
      int row = first_row + i % GROUPS * 8 + threadIdx.x % 32 / 4;
      int at = done + (i / GROUPS * WARPS + threadIdx.x / 32) * PIECE + threadIdx.x % 4 * 8;
      words[i / GROUPS][i % GROUPS] =
          load_if<uint4>(row < rows && at < inputs, static_cast<const T*>(matrix) + row * stride + at);
    }
  }
};

template <class T, int EXPERTS, int TOKENS, int AHEAD>
__global__ void __launch_bounds__(WARPS * 32) router_gemm(const __grid_constant__ Problem p) {
  __shared__ float of_warps[WARPS][TOKENS][16 + 4];
  pdl_launch_dependents();
  int lane = threadIdx.x % 32, first_expert = blockIdx.x * EXPERTS, first_token = blockIdx.y * TOKENS;
  float acc[EXPERTS / 16][TOKENS / 8][4] = {}, bias[EXPERTS / 16];
#pragma unroll
  for (int m = 0; m < EXPERTS / 16; m++) {
    int expert = first_expert + 16 * m + lane % 16;
    bias[m] = p.bias && expert < p.experts ? float(static_cast<const T*>(p.bias)[expert]) : 0;
  }
#pragma unroll 1
  for (int done = 0; done < p.inputs; done += AHEAD * WARPS * PIECE) {
    Operand<T, EXPERTS / 8, AHEAD> weights;
    Operand<T, TOKENS / 8, AHEAD> x;
    weights.load(p.weights, p.inputs, first_expert, p.experts, done, p.inputs);
    pdl_wait();
    x.load(p.x, p.x_stride, first_token, p.tokens, done, p.inputs);
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
#pragma unroll
      for (int tile = 0; tile < EXPERTS / 16 * TOKENS / 8; tile++) {
        int m = tile / (TOKENS / 8), n = tile % (TOKENS / 8);
        uint4 upper = weights.words[i][2 * m], lower = weights.words[i][2 * m + 1], b = x.words[i][n];
        mma<T>(acc[m][n], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma<T>(acc[m][n], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
  }

#pragma unroll
  for (int m = 0; m < EXPERTS / 16; m++) {
    if (m) __syncthreads();
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++)
      of_warps[threadIdx.x / 32][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] =
          acc[m][i / 4][i % 4];
    __syncthreads();
    int expert = first_expert + 16 * m + lane % 16;
    for (int token = threadIdx.x / 16; token < min(TOKENS, p.tokens - first_token); token += 2 * WARPS) {
      float sum = bias[m];
      for (auto& of_warp : of_warps) sum += of_warp[token][lane % 16];
      if (expert < p.experts) p.logits[int64_t(first_token + token) * p.experts + expert] = sum;
    }
  }
}

void router_logits(Tensor logits, Tensor x, Tensor weights, OptionalTensor bias) {
  Problem p = {data<float>(logits), data(x),        data(weights),        data(bias),
               x.stride(0),         int(x.size(0)), int(weights.size(0)), int(x.size(1))};
  REQUIRE(p.inputs % 8 == 0 && x.stride(1) == 1 && weights.is_contiguous());
  auto tiles = [&](int experts, int tokens) {
    return Launch{.grid = dim3(ceil_div(p.experts, experts), ceil_div(p.tokens, tokens)),
                  .block = WARPS * 32,
                  .pdl = true};
  };
  // The smallest tiles that all run at once.
  auto fits = [](Launch how) { return how.grid.x * how.grid.y <= num_sms(); };
  with_half_type(x, [&]<class T>(T) {
    if (fits(tiles(16, 8))) launch(router_gemm<T, 16, 8, 12>, x, tiles(16, 8), p);
    else if (fits(tiles(32, 32))) launch(router_gemm<T, 32, 32, 4>, x, tiles(32, 32), p);
    else launch(router_gemm<T, 64, 64, 1>, x, tiles(64, 64), p);
  });
}

}  // namespace

EXPORT(router_logits);
