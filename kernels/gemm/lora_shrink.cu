// LoRA's shrink: a block takes 16 tokens, and some of the adapter slots that
// they use. For each slot, the rows of the other tokens count as zeros and are not stored.
//
// A sum may take its terms in any fixed order, so lanes load runs of neighbouring inputs straight
// from memory as mma's operands. No order depends on the number of tokens, or on a token's place.
#include "common/mma.cuh"

namespace {

constexpr int SHRINK_WARPS = 16;

// A lane's two tokens, as in `common/mma.cuh`, and whether they use a slot.
struct Tokens {
  int slot;
  int64_t index[2];
  bool mine[2];
};

// The blocks of a tile take its slots in turn.
template <class Body>
DEVICE void each_slot(const int* adapters, int count, Body body) {
  int lane = threadIdx.x % 32, first = blockIdx.y * 16;
  int own = lane < 16 && first + lane < count ? adapters[first + lane] : -1;
  unsigned left = __ballot_sync(FULL_MASK, own >= 0);
  for (int turn = blockIdx.z; left; turn = (turn ? turn : gridDim.z) - 1) {
    int slot = __shfl_sync(FULL_MASK, own, __ffs(left) - 1);
    unsigned users = __ballot_sync(FULL_MASK, own == slot), mine = users >> lane / 4;
    if (!turn)
      body(Tokens{slot, {first + lane / 4, first + lane / 4 + 8}, {bool(mine & 1), bool(mine & 256)}});
    left &= ~users;
  }
}

// Many tokens fill the card anyway, and most of their tiles have one slot.
int turns(int count, int slots) { return std::min({count, slots, 16, ceil_div(512, std::max(count, 1))}); }

// A block makes eight columns. Its warps share the inputs, and their sums are added in their order.
// It follows a GEMM that has read x already, so it runs beside that one, and waits only to store.
template <class T>
__global__ void __launch_bounds__(SHRINK_WARPS * 32, 2)
    shrink_tiles(T* out, const T* x, const T* down, const int* ranks, const int* adapters, int count,
                 int inputs, int64_t x_stride, int rank) {
  __shared__ float4 of_warps[SHRINK_WARPS][32];
  pdl_launch_dependents();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, columns = gridDim.x * 8;
  each_slot(adapters, count, [&](Tokens tokens) {
    if (blockIdx.x * 8 % rank >= ranks[tokens.slot]) return;
    const T* row = down + (int64_t(tokens.slot) * columns + blockIdx.x * 8 + lane / 4) * inputs;
    for (int at = warp * 256 + lane % 4 * 64; at < inputs && gridDim.z > 1; at += SHRINK_WARPS * 256)
      prefetch(row + at);
    float acc[4] = {};
    for (int first = warp * 32; first < inputs; first += 4 * SHRINK_WARPS * 32) {
      uint4 a[4][2], b[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int at = first + i * SHRINK_WARPS * 32 + lane % 4 * 8;
        b[i] = load_if<uint4>(at < inputs, row + at);
        for (int h = 0; h < 2; h++)
          a[i][h] = load_if<uint4>(tokens.mine[h] && at < inputs, x + tokens.index[h] * x_stride + at);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        mma<T>(acc, {a[i][0].x, a[i][1].x, a[i][0].y, a[i][1].y}, b[i].x, b[i].y);
        mma<T>(acc, {a[i][0].z, a[i][1].z, a[i][0].w, a[i][1].w}, b[i].z, b[i].w);
      }
    }
    __syncthreads();
    of_warps[warp][lane] = {acc[0], acc[1], acc[2], acc[3]};
    __syncthreads();
    if (warp) return;
    for (int other = 1; other < SHRINK_WARPS; other++) {
      float4 more = of_warps[other][lane];
      acc[0] += more.x, acc[1] += more.y, acc[2] += more.z, acc[3] += more.w;
    }
    pdl_wait();
    for (int h = 0; h < 2; h++)
      if (tokens.mine[h])
        *reinterpret_cast<uint32_t*>(out + tokens.index[h] * columns + blockIdx.x * 8 + lane % 4 * 2) =
            pack<T>(acc[2 * h], acc[2 * h + 1]);
  });
  if (!warp) pdl_wait();  // the next kernel waits only for this one
}

void shrink(Tensor out, Tensor x, Tensor down, Tensor ranks, Tensor adapters, int rank) {
  REQUIRE(x.size(1) % 8 == 0 && x.stride(1) == 1 && rank % 16 == 0);
  dim3 grid(down.size(1) / 8, ceil_div(x.size(0), 16), turns(x.size(0), down.size(0)));
  with_half_type(x, [&]<class T>(T) {
    launch(shrink_tiles<T>, x, {.grid = grid, .block = SHRINK_WARPS * 32, .pdl = true}, data<T>(out),
           data<T>(x), data<T>(down), data<int>(ranks), data<int>(adapters), x.size(0), x.size(1),
           x.stride(0), rank);
  });
}

}  // namespace

EXPORT(shrink);
