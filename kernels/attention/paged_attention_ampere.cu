// Attention for every GPU and head size. Four warps take an item's 64 rows through its keys.
//
// Shared memory is [2 stages, keys or values, KEYS, SIZE + 8]: the padding spreads a column over
// the banks. Heads narrower than SIZE are filled up with zeros.
#include "attention/paged_attention.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int THREADS = 128;

template <int SIZE>
constexpr int KEYS = SIZE > 128 ? 32 : 64;

template <class T, int SIZE>
using Stage = T[2][KEYS<SIZE>][SIZE + 8];

template <class T, int SIZE>
DEVICE void fetch_tile(Stage<T, SIZE>& stage, const Attention& a, const Item& item, int first_key) {
  constexpr int PIECES = SIZE / 8;
  int column = threadIdx.x % PIECES * 8;
  int64_t values = (int64_t(a.cache_blocks) * a.kv_heads << a.block_shift) * a.head_size;
#pragma unroll
  for (int pass = 0; pass < KEYS<SIZE> * PIECES / THREADS; pass++) {
    int row = (pass * THREADS + threadIdx.x) / PIECES, key = min(first_key + row, item.key_end - 1);
    bool valid = first_key + row < item.key_end && column < a.head_size;
    int64_t page = int64_t(a.block_of(item, key)) * a.kv_heads + item.kv_head;
    int64_t place = (page << a.block_shift) + (key & ((1 << a.block_shift) - 1));
    int64_t at = place * a.head_size + (valid ? column : 0);
    for (int v = 0; v < 2; v++, at += values) {
      auto* to = reinterpret_cast<uint4*>(&stage[v][row][column]);
      if (a.fp8) *to = widen<T>(valid ? __ldcg(static_cast<const uint2*>(a.cache) + at / 8) : uint2{});
      else copy_async(to, static_cast<const T*>(a.cache) + at, valid);
    }
  }
  commit_copies();
}

template <class T, int SIZE>
DEVICE void read_tile(Queries<T, SIZE, KEYS<SIZE>>& queries, const Stage<T, SIZE>& stage, int key) {
  int lane = threadIdx.x % 32;
  float scores[KEYS<SIZE> / 2] = {};
  uint32_t weights[KEYS<SIZE> / 16][4], b[4];
#pragma unroll
  for (int c = 0; c < SIZE / 16; c++)
#pragma unroll
    for (int k = 0; k < KEYS<SIZE> / 16; k++) {
      load_matrices(b,
                    shared_address(&stage[0][k * 16 + lane / 16 * 8 + lane % 8][c * 16 + lane / 8 % 2 * 8]));
      mma<T>(scores + 8 * k, queries.q[c], b[0], b[1]);
      mma<T>(scores + 8 * k + 4, queries.q[c], b[2], b[3]);
    }
  queries.soften(scores, weights, key);
#pragma unroll
  for (int k = 0; k < KEYS<SIZE> / 16; k++)
#pragma unroll
    for (int c = 0; c < SIZE / 16; c++) {
      load_matrices<true>(b, shared_address(&stage[1][k * 16 + lane % 16][c * 16 + lane / 16 * 8]));
      mma<T>(queries.sums + 8 * c, weights[k], b[0], b[1]);
      mma<T>(queries.sums + 8 * c + 4, weights[k], b[2], b[3]);
    }
}

template <class T, int SIZE>
__global__ void __launch_bounds__(THREADS) attend_items(const __grid_constant__ Attention a) {
  extern __shared__ uint4 memory[];
  auto* stages = reinterpret_cast<Stage<T, SIZE>*>(memory);
  // Touched once a segment: being volatile keeps these sums out of the registers.
  volatile float earlier_sums[SIZE / 2];
  auto earlier = [&](int i)->volatile float& { return earlier_sums[i]; };
  await_previous();
  for (int index = blockIdx.x; index < a.work(); index += gridDim.x) {
    Item item = a.take(index, KEYS<SIZE>);
    if (item.key_begin >= item.key_end) continue;
    fetch_tile<T, SIZE>(stages[0], a, item, item.key_begin);
    Queries<T, SIZE, KEYS<SIZE>> queries(a, item, threadIdx.x / 32 * 16);
    bool has_rows = queries.first_row < item.tokens * a.group;
    for (int key = item.key_begin, stage = 0; key < item.key_end; key += KEYS<SIZE>, stage ^= 1) {
      await_copies<0>();
      __syncthreads();
      if (key + KEYS<SIZE> < item.key_end) fetch_tile<T, SIZE>(stages[stage ^ 1], a, item, key + KEYS<SIZE>);
      if (!has_rows) continue;
      queries.begin_tile(key, earlier);
      read_tile<T, SIZE>(queries, stages[stage], key);
    }
    if (has_rows) queries.finish(earlier);
    __syncthreads();
  }
}

template <class T, int SIZE>
void launch_items(Tensor queries, const Attention& attention) {
  constexpr int BYTES = 2 * sizeof(Stage<T, SIZE>);
  static_assert(BYTES <= 99 * 1024, "the smallest supported GPUs have no more shared memory");
  // More blocks than fit at once, so that those with short items make room for others.
  Launch how = {.grid = 8 * multiprocessors(), .block = THREADS, .shared_bytes = BYTES, .early = true};
  launch(attend_items<T, SIZE>, queries, how, attention);
}

}  // namespace

void attend_ampere(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    if (attention.head_size <= 64) launch_items<T, 64>(queries, attention);
    else if (attention.head_size <= 128) launch_items<T, 128>(queries, attention);
    else launch_items<T, 256>(queries, attention);
  });
}
