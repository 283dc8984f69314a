// Paged attention for a short step, which would else wait for a few blocks to walk through their tiles.
//
// A cluster takes an item, a split at a time, and keeps the bits of `attention/paged_attention_hopper.cu`.
// Blocks: each scores some of the keys and sends that to all. It then makes some columns of the result.
// Warps:  one for each tile's softmax. The first multiplies with the values, since that sum has an order.
// Memory: so little that it fits beside a GEMM. So old keys load while the GEMM before still runs, and the
//         next one's weights while this does.
#include "attention/kv_producer.cuh"

namespace {

constexpr int MAX_ROWS = 16;
// With the splits that `is_short` allows, each item has a cluster. A second round would be slow.
constexpr int MAX_HEAD_GROUPS = 8, CLUSTERS = 32;

// Some keys by some columns, as the 8 x 8 matrices that ldmatrix reads. A thread loads one.
template <int KEYS, int COLUMNS>
struct Slice {
  static constexpr int ACROSS = COLUMNS / 8;
  uint4 matrices[KEYS / 8 * ACROSS][8];

  DEVICE uint4* row(int matrix, int key) { return &matrices[matrix][(key ^ matrix) & 7]; }
  DEVICE uint32_t lane_row(int down, int across) {
    return shared_address(row(down * ACROSS + across, threadIdx.x));
  }
};

enum Age { OLD, FRESH };  // fresh keys are those that this step may write

template <class T, class Target>
struct SliceLoader {
  Target& target;
  const T* source;
  int stride, key, begin, end;

  DEVICE SliceLoader(Target& target, const Attention& a, const WorkItem& item, const Paged& from,
                     int first_key, int first_column)
      : target(target), stride(from.row_stride), key(first_key + threadIdx.x / Target::ACROSS * 8) {
    begin = a.window.first_key(item.position), end = item.key_end;
    int nearest = min(max(key, begin), end - 1) & -8;
    source = static_cast<const T*>(from.base) + first_column + threadIdx.x % Target::ACROSS * 8 +
             from.at(a.block_table.page(item.slot, nearest), a.kv_head(item), a.block_table.offset(nearest));
  }

  // Keys that nobody sees count as old, and become zeros.
  DEVICE void load(Age age, int first_position) const {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      bool seen = begin <= key + i && key + i < end;
      if (age == (seen && key + i >= first_position ? FRESH : OLD))
        cp_async(target.row(threadIdx.x, i), source + i * stride, seen);
    }
  }
};

struct alignas(16) Softmax {
  uint32_t probs[2];
  float row_max, sum;  // up to this tile; of this tile
};

// A thread's four scores of one row among 16 keys. Their softmax then takes their place.
union Cell {
  float scores[4];
  Softmax softmax;
};

// A block's shared memory, and the phases of one split.
template <class T, int SIZE, int HALVES>
struct Split {
  static constexpr int CLUSTER = SIZE == 64 ? 4 : 8;
  static constexpr int KEYS = SPLIT_KEYS / CLUSTER, COLUMNS = SIZE / CLUSTER, THREADS = KEYS * SIZE / 64;
  static constexpr int BLOCK_N = HeadDims<SIZE, SIZE>::BLOCK_N;  // another would change the bits
  static constexpr int STEPS = BLOCK_N / 16;
  using Rows = QueryTile<T, COLUMNS, BLOCK_N>;

  Slice<KEYS, SIZE> keys;
  Slice<SPLIT_KEYS, COLUMNS> values;
  Cell cells[8 * HALVES][SPLIT_KEYS / 16 + 1][4];  // padded for the banks
  float tops[THREADS / 32][8 * HALVES];

  DEVICE static bool has_row(const Rows& rows, int h) { return rows.token(h) < rows.item.tokens; }
  DEVICE Cell& cell(const Rows& rows, int h, int step) { return cells[rows.row(h)][step][threadIdx.x % 4]; }

  DEVICE void send_scores(const Rows& rows, const uint32_t (&q)[SIZE / 16][4], uint32_t barrier) {
    int lane = threadIdx.x % 32;
    for (int step = threadIdx.x / 32; step < KEYS / 16; step += THREADS / 32) {
      float scores[8] = {};
#pragma unroll
      for (int c = 0; c < SIZE / 16; c++) {
        uint32_t b[4];
        ldmatrix(b, keys.lane_row(2 * step + lane / 16, 2 * c + lane / 8 % 2));
        mma<T>(scores, q[c], b[0], b[1]);
        mma<T>(scores + 4, q[c], b[2], b[3]);
      }
#pragma unroll
      for (int h = 0; h < HALVES; h++) {
        uint32_t place = shared_address(&cell(rows, h, blockIdx.x % CLUSTER * KEYS / 16 + step));
        const float* own = scores + 2 * h;
        if (has_row(rows, h))
#pragma unroll
          for (int rank = 0; rank < CLUSTER; rank++)
            st_async(rank, place, {own[0], own[1], own[4], own[5]}, barrier);
      }
    }
  }

  // A tile's probabilities depend on the tiles before it only through their maximum.
  DEVICE void softmax(const Rows& rows, int first_key, int tiles) {
    int tile = threadIdx.x / 32;
    if (tile >= tiles) return;
    float scores[BLOCK_N / 2] = {}, top[HALVES];
#pragma unroll
    for (int h = 0; h < HALVES; h++)
#pragma unroll
      for (int k = 0; k < STEPS; k++) {
        Cell from = has_row(rows, h) ? cell(rows, h, tile * STEPS + k) : Cell{};
        for (int i = 0; i < 4; i++) scores[8 * k + 2 * h + i / 2 * 4 + i % 2] = from.scores[i];
      }
    rows.mask_and_find_max(scores, top, first_key + tile * BLOCK_N);
    for (int h = 0; h < HALVES; h++) tops[tile][rows.row(h)] = top[h];
    named_barrier_sync(1, 32 * tiles);
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      float row_max = NO_SCORE;
#pragma unroll
      for (int before = 0; before < SPLIT_KEYS / BLOCK_N; before++)
        if (before <= tile) row_max = fmaxf(row_max, tops[before][rows.row(h)]);
      uint32_t probs[STEPS][4];
      float sum = rows.exponentiate(h, scores, probs, row_max);
#pragma unroll
      for (int k = 0; k < STEPS; k++)
        cell(rows, h, tile * STEPS + k).softmax = {{probs[k][h], probs[k][2 + h]}, row_max, sum};
    }
  }

  DEVICE void add_values(Rows& rows, int tile) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < STEPS; k++) {
      uint32_t probs[4] = {}, b[4];
#pragma unroll
      for (int h = 0; h < HALVES; h++) {
        Softmax part = cell(rows, h, tile * STEPS + k).softmax;
        probs[h] = part.probs[0], probs[2 + h] = part.probs[1];
        if (k == 0) rows.add_to_sum(h, rows.raise_max(h, part.row_max), part.sum);
      }
#pragma unroll
      for (int c = 0; c < COLUMNS / 16; c++) {
        ldmatrix<true>(b, values.lane_row(2 * (tile * STEPS + k) + lane / 8 % 2, 2 * c + lane / 16));
        mma<T>(rows.acc + 8 * c, probs, b[0], b[1]);
        mma<T>(rows.acc + 8 * c + 4, probs, b[2], b[3]);
      }
    }
  }
};

template <class T, int SIZE, int HALVES, class S = Split<T, SIZE, HALVES>>
__global__ void __launch_bounds__(S::THREADS) cluster_attention(const __grid_constant__ Attention a) {
  __shared__ Pipeline::Barriers barriers;
  extern __shared__ uint4 memory[];
  S& split = *reinterpret_cast<S*>(memory);
  Pipeline scores = {shared_address(barriers), 1};
  scores.init(1);
  pdl_launch_dependents();
  int rank = blockIdx.x % S::CLUSTER, work = a.work(), first_position = a.counts->first_position;
  for (int index = blockIdx.x / S::CLUSTER; index < work; index += CLUSTERS) {
    WorkItem item = a.take(index, S::BLOCK_N);
    typename S::Rows rows(a, item, 0, rank * S::COLUMNS);
    float kept[S::COLUMNS / 2];
    auto earlier = [&](int i) -> auto& { return kept[i]; };
    for (int key = item.key_begin & -SPLIT_KEYS; key < item.key_end; key += SPLIT_KEYS, scores.next()) {
      SliceLoader<T, decltype(split.keys)> keys(split.keys, a, item, a.keys, key + rank * S::KEYS, 0);
      SliceLoader<T, decltype(split.values)> values(split.values, a, item, a.values, key, rows.first_column);
      cluster_arrive_relaxed(), cluster_wait();  // until all blocks are done with the split before
      if (threadIdx.x == 0) scores.expect_tx(item.tokens * a.group * SPLIT_KEYS * sizeof(float));
      keys.load(OLD, first_position), values.load(OLD, first_position);
      pdl_wait();
      uint32_t q[SIZE / 16][4];
      rows.load_queries(q);
      keys.load(FRESH, first_position), values.load(FRESH, first_position);
      cp_async_commit(), cp_async_wait<0>();
      __syncthreads();
      split.send_scores(rows, q, scores.full());
      int tiles = ceil_div(min(item.key_end - key, SPLIT_KEYS), S::BLOCK_N);
      scores.wait_full();
      split.softmax(rows, key, tiles);
      __syncthreads();
      if (threadIdx.x >= 32) continue;
      rows.begin_tile(max(key, item.key_begin), earlier);
#pragma unroll 1
      for (int tile = 0; tile < tiles; tile++) split.add_values(rows, tile);
    }
    if (threadIdx.x < 32) rows.finish(earlier);
  }
}

}  // namespace

bool suits_cluster_attention(Tensor queries, const Attention& a) {
  int tokens = queries.size(0);
  // With heads of 256, several tokens measure slower here.
  return tokens * a.group <= MAX_ROWS && a.head_groups <= MAX_HEAD_GROUPS && !a.fp8 &&
         a.keys.size == a.values.size && a.keys.size <= (tokens == 1 ? 256 : 128);
}

void cluster_attention_hopper(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    with_constant<64, 128, 256>(attention.keys.size, [&](auto size) {
      with_constant<1, 2>(ceil_div(queries.size(0) * attention.group, 8), [&](auto halves) {
        using S = Split<T, size, halves>;
        Launch how = {.grid = CLUSTERS * S::CLUSTER,
                      .block = S::THREADS,
                      .shared_bytes = sizeof(S),
                      .pdl = true,
                      .cluster = S::CLUSTER};
        launch(cluster_attention<T, size, halves>, queries, how, attention);
      });
    });
  });
}
