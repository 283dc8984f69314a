// A small GEMM for each head, as latent attention needs: out[t, h] = weights[h] x[t, h].
//
// Tiles: a block keeps 32 to 192 weight rows of one head in shared memory, and a warp takes 16 tokens at a
// time. K may be walked in any fixed order, so a lane takes eight neighbours at once as its part of two MMAs.
#include "common/mma.cuh"

namespace {

constexpr int WARPS = 8, AHEAD = 8, TOKENS_EACH = 512;

struct Problem {
  void* out;
  const void *x, *weights;
  int64_t out_token_stride, out_head_stride, x_token_stride, x_head_stride;
  int tokens, outputs, inputs;

  // In pieces of 16 bytes. Two neighbouring rows then cover the banks.
  __host__ __device__ int row_stride() const { return round_up(inputs, 64) / 8 + 4; }
};

template <class T, int BLOCK_N>
__global__ void __launch_bounds__(WARPS * 32) batched_gemm(const __grid_constant__ Problem p) {
  extern __shared__ uint4 weights[];
  pdl_launch_dependents();
  int lane = threadIdx.x % 32, head = blockIdx.y, first = blockIdx.z * BLOCK_N, stride = p.row_stride();
  const T* matrix = static_cast<const T*>(p.weights) + int64_t(head) * p.outputs * p.inputs;
  for (int i = threadIdx.x; i < BLOCK_N * stride; i += blockDim.x) {
    int row = first + i / stride, column = i % stride * 8;
    bool valid = row < p.outputs && column < p.inputs;
    cp_async(weights + i, matrix + (valid ? row * p.inputs + column : 0), valid);
  }
  cp_async_commit(), cp_async_wait<0>();
  __syncthreads();
  pdl_wait();
  int end = min(p.tokens, int(blockIdx.x + 1) * TOKENS_EACH);
  for (int tile = blockIdx.x * TOKENS_EACH + threadIdx.x / 32 * 16; tile < end; tile += WARPS * 16) {
    int token = tile + lane / 4;
    const T* x = static_cast<const T*>(p.x) + token * p.x_token_stride + head * p.x_head_stride;
    float acc[BLOCK_N / 8][4] = {};
    for (int done = 0; done < p.inputs; done += 32 * AHEAD) {
      uint4 a[AHEAD][2];
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; i++) {
        int at = done + i / 2 * 32 + lane % 4 * 8, h = i % 2;
        a[i / 2][h] = load_if<uint4>(token + 8 * h < end && at < p.inputs, x + 8 * h * p.x_token_stride + at);
      }
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        if (done + 32 * i >= p.inputs) break;
#pragma unroll
        for (int n = 0; n < BLOCK_N / 8; n++) {
          uint4 b = weights[(8 * n + lane / 4) * stride + done / 8 + 4 * i + lane % 4];
          mma<T>(acc[n], {a[i][0].x, a[i][1].x, a[i][0].y, a[i][1].y}, b.x, b.y);
          mma<T>(acc[n], {a[i][0].z, a[i][1].z, a[i][0].w, a[i][1].w}, b.z, b.w);
        }
      }
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      T* out = static_cast<T*>(p.out) + (token + 8 * h) * p.out_token_stride + head * p.out_head_stride;
      auto word = [&](int n) { return pack<T>(acc[n][2 * h], acc[n][2 * h + 1]); };
#pragma unroll
      for (int n = 0; n < BLOCK_N / 8; n += 2)
        store_fragments(out, first + 8 * n, token + 8 * h < end ? p.outputs : 0, word(n), word(n + 1));
    }
  }
}

void batched_linear(Tensor out, Tensor x, Tensor weights) {
  Problem p = {data(out),   data(x),     data(weights),  out.stride(0),    out.stride(1),
               x.stride(0), x.stride(1), int(x.size(0)), int(out.size(2)), int(x.size(2))};
  REQUIRE(p.inputs % 8 == 0 && p.inputs <= 704 && p.outputs % 4 == 0 && weights.is_contiguous());
  auto with_rows = [&](int block_n) {
    return Launch{.grid = dim3(ceil_div(p.tokens, TOKENS_EACH), x.size(1), ceil_div(p.outputs, block_n)),
                  .block = WARPS * 32,
                  .shared_bytes = block_n * p.row_stride() * 16,
                  .pdl = true};
  };
  // The widest tile that fills the GPU, since each reads all of its x.
  int block_n = 32, max_bytes = (runs_hopper_code() ? 200 : 99) * 1024;
  for (int wider : {64, 128, 192}) {
    auto [across, heads, down] = with_rows(wider).grid;
    if (wider <= p.outputs && across * heads * down >= 1.25 * num_sms() &&
        with_rows(wider).shared_bytes <= max_bytes)
      block_n = wider;
  }
  with_half_type(x, [&]<class T>(T) {
    with_constant<32, 64, 128, 192>(block_n, [&](auto n) { launch(batched_gemm<T, n>, x, with_rows(n), p); });
  });
}

}  // namespace

EXPORT(batched_linear);
