// Attention for every GPU and head size. Four warps take an item's 64 rows through its keys.
//
// Shared memory is [2 stages, keys or values, BLOCK_N, HEAD_DIM + 8]: the padding spreads a column over
// the banks. Heads narrower than HEAD_DIM are filled up with zeros.
#include "attention/paged_attention.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int THREADS = 128;

template <int HEAD_DIM>
constexpr int BLOCK_N = HEAD_DIM > 128 ? 32 : 64;

template <class T, int HEAD_DIM>
using Stage = T[2][BLOCK_N<HEAD_DIM>][HEAD_DIM + 8];

template <class T, int HEAD_DIM>
DEVICE void fetch_tile(Stage<T, HEAD_DIM>& stage, const Attention& a, const WorkItem& item, int first_key) {
  constexpr int PIECES = HEAD_DIM / 8;
  int column = threadIdx.x % PIECES * 8;
  int64_t values = (int64_t(a.cache_blocks) * a.kv_heads << a.block_shift) * a.head_size;
#pragma unroll
  for (int pass = 0; pass < BLOCK_N<HEAD_DIM> * PIECES / THREADS; pass++) {
    int row = (pass * THREADS + threadIdx.x) / PIECES, key = min(first_key + row, item.key_end - 1);
    bool valid = first_key + row < item.key_end && column < a.head_size;
    int64_t page = int64_t(a.block_of(item, key)) * a.kv_heads + item.kv_head;
    int64_t place = (page << a.block_shift) + (key & ((1 << a.block_shift) - 1));
    int64_t at = place * a.head_size + (valid ? column : 0);
    for (int v = 0; v < 2; v++, at += values) {
      auto* to = reinterpret_cast<uint4*>(&stage[v][row][column]);
      if (a.fp8) *to = widen<T>(valid ? __ldcg(static_cast<const uint2*>(a.cache) + at / 8) : uint2{});
      else cp_async(to, static_cast<const T*>(a.cache) + at, valid);
    }
  }
  cp_async_commit();
}

template <class T, int HEAD_DIM>
DEVICE void read_tile(QueryTile<T, HEAD_DIM, BLOCK_N<HEAD_DIM>>& queries, const Stage<T, HEAD_DIM>& stage,
                      int key) {
  int lane = threadIdx.x % 32;
  float scores[BLOCK_N<HEAD_DIM> / 2] = {};
  uint32_t probs[BLOCK_N<HEAD_DIM> / 16][4], b[4];
#pragma unroll
  for (int c = 0; c < HEAD_DIM / 16; c++)
#pragma unroll
    for (int k = 0; k < BLOCK_N<HEAD_DIM> / 16; k++) {
      ldmatrix(b, shared_address(&stage[0][k * 16 + lane / 16 * 8 + lane % 8][c * 16 + lane / 8 % 2 * 8]));
      mma<T>(scores + 8 * k, queries.q[c], b[0], b[1]);
      mma<T>(scores + 8 * k + 4, queries.q[c], b[2], b[3]);
    }
  queries.online_softmax(scores, probs, key);
#pragma unroll
  for (int k = 0; k < BLOCK_N<HEAD_DIM> / 16; k++)
#pragma unroll
    for (int c = 0; c < HEAD_DIM / 16; c++) {
      ldmatrix<true>(b, shared_address(&stage[1][k * 16 + lane % 16][c * 16 + lane / 16 * 8]));
      mma<T>(queries.acc + 8 * c, probs[k], b[0], b[1]);
      mma<T>(queries.acc + 8 * c + 4, probs[k], b[2], b[3]);
    }
}

template <class T, int HEAD_DIM>
__global__ void __launch_bounds__(THREADS) attention_kernel(const __grid_constant__ Attention a) {
  extern __shared__ uint4 memory[];
  auto* stages = reinterpret_cast<Stage<T, HEAD_DIM>*>(memory);
  // Touched once a segment: being volatile keeps these sums out of the registers.
  volatile float earlier_acc[HEAD_DIM / 2];
  auto earlier = [&](int i)->volatile float& { return earlier_acc[i]; };
  pdl_wait();
  for (int index = blockIdx.x; index < a.work(); index += gridDim.x) {
    WorkItem item = a.take(index, BLOCK_N<HEAD_DIM>);
    if (item.key_begin >= item.key_end) continue;
    fetch_tile<T, HEAD_DIM>(stages[0], a, item, item.key_begin);
    QueryTile<T, HEAD_DIM, BLOCK_N<HEAD_DIM>> queries(a, item, threadIdx.x / 32 * 16);
    bool has_rows = queries.first_row < item.tokens * a.group;
    for (int key = item.key_begin, stage = 0; key < item.key_end; key += BLOCK_N<HEAD_DIM>, stage ^= 1) {
      cp_async_wait<0>();
      __syncthreads();
      if (key + BLOCK_N<HEAD_DIM> < item.key_end)
        fetch_tile<T, HEAD_DIM>(stages[stage ^ 1], a, item, key + BLOCK_N<HEAD_DIM>);
      if (!has_rows) continue;
      queries.begin_tile(key, earlier);
      read_tile<T, HEAD_DIM>(queries, stages[stage], key);
    }
    if (has_rows) queries.finish(earlier);
    __syncthreads();
  }
}

template <class T, int HEAD_DIM>
void launch_attention(Tensor queries, const Attention& attention) {
  constexpr int BYTES = 2 * sizeof(Stage<T, HEAD_DIM>);
  static_assert(BYTES <= 99 * 1024, "the smallest supported GPUs have no more shared memory");
  // More blocks than fit at once, so that those with short items make room for others.
  Launch how = {.grid = 8 * num_sms(), .block = THREADS, .shared_bytes = BYTES, .pdl = true};
  launch(attention_kernel<T, HEAD_DIM>, queries, how, attention);
}

}  // namespace

void paged_attention_ampere(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    if (attention.head_size <= 64) launch_attention<T, 64>(queries, attention);
    else if (attention.head_size <= 128) launch_attention<T, 128>(queries, attention);
    else launch_attention<T, 256>(queries, attention);
  });
}
