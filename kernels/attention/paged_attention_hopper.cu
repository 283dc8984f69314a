// Paged attention on Hopper, for prefill and decode alike, on a persistent grid.
//
// Tiles:  128 query rows by 128 keys for heads of 64 and 128; by 64 keys for 192 and 256. With values of 512
//         there are 64 rows: the first warpgroup computes their scores, and each makes half of their results.
// Stages: a tile of keys or of values each, in 160 KiB. Queries past 192 wide stay in shared memory too.
// Warps:  two consumer warpgroups in ping-pong, and the producer warpgroup of `attention/kv_producer.cuh`.
//         Items of up to 64 rows go to each consumer in turn, so one loads queries while the other
//         multiplies.
#include "attention/kv_producer.cuh"
#include "common/wgmma.cuh"

namespace {

constexpr int CONSUMER_THREADS = 256, FP8_PIPELINE_BYTES = 64 * 1024;

// A tile's softmax, on its way from the warpgroup that computed it to the other.
struct SharedSoftmax {
  uint4 probs[4][128];
  float2 states[2][32];  // row_max and row_sum, of each quad's two rows

  template <class Rows>
  DEVICE void write(const Rows& rows, const uint32_t (&from)[4][4]) {
#pragma unroll
    for (int k = 0; k < 4; k++) probs[k][threadIdx.x] = {from[k][0], from[k][1], from[k][2], from[k][3]};
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float2 state = {rows.row_max[h], quad_sum(rows.row_sum[h])};
      if (threadIdx.x % 4 == 0) states[h][threadIdx.x / 4] = state;
    }
  }

  template <class Rows>
  DEVICE void read(Rows& rows, uint32_t (&to)[4][4]) const {
#pragma unroll
    for (int k = 0; k < 4; k++) {
      uint4 words = probs[k][threadIdx.x % 128];
      memcpy(to[k], &words, sizeof(words));
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      auto [row_max, row_sum] = states[h][threadIdx.x % 128 / 4];
      rows.raise_max(h, row_max);
      rows.row_sum[h] = threadIdx.x % 4 ? 0 : row_sum;
    }
  }
};

template <int QK, int V>
struct Layout : HeadDims<QK, V> {
  static constexpr bool SHARED_ROWS = V > 256, Q_IN_SMEM = QK > 192;
  static constexpr int V_EACH = SHARED_ROWS ? V / 2 : V, Q_BYTES = 64 * QK * 2;
  static constexpr int PIPELINE_BYTES = (SHARED_ROWS ? 144 : 160) * 1024;
  // After the pipeline come the queries; or, if those are in registers, the accumulators of earlier splits.
  static constexpr int OTHER_BYTES = SHARED_ROWS ? Q_BYTES + sizeof(SharedSoftmax)
                                     : Q_IN_SMEM ? 2 * Q_BYTES
                                                 : CONSUMER_THREADS * V / 2 * 4;
};

// 64 rows as [chunks of the head, rows, 64], swizzled. All THREADS that will read them call this.
template <class T, int QK, int THREADS>
DEVICE void stage_queries(const Attention& a, const WorkItem& item, int first_row, uint32_t to, int barrier) {
  constexpr int EACH = THREADS / 64;  // threads for a row
  int row = threadIdx.x % THREADS / EACH, token = (first_row + row) / a.group;
  int head = item.head_group * a.group + (first_row + row) % a.group;
  bool valid = token < item.tokens;
  const T* from =
      static_cast<const T*>(a.queries) + a.query(item, valid * token).token * a.query_stride + head * QK;
  named_barrier_sync(barrier, THREADS);
#pragma unroll 4
  for (int piece = threadIdx.x % EACH; piece < QK / 8; piece += EACH)
    cp_async(generic_address<uint4>(to) + piece / 8 * 512 + row * 8 + ((piece ^ row) & 7), from + 8 * piece,
             valid);
  cp_async_commit(), cp_async_wait<0>();
  fence_proxy_async();
  named_barrier_sync(barrier, THREADS);
}

// The queries are in `q`, or in shared memory at `q_at`.
template <class T, class L>
DEVICE void multiply_keys(float (&scores)[L::BLOCK_N / 2], const uint32_t (*q)[4], uint32_t q_at,
                          uint64_t tile) {
  wgmma_fence();
#pragma unroll
  for (int c = 0; c < L::QK_DIM / 16; c++) {
    uint64_t keys = tile + c / 4 * 64 + c % 4 * 2;
    if constexpr (L::Q_IN_SMEM) wgmma<T>(scores, smem_descriptor(q_at) + c / 4 * 512 + c % 4 * 2, keys, c);
    else wgmma<T, false>(scores, q[c], keys, c);
  }
  wgmma_commit();
  wgmma_wait<0>();
}

template <class T, class L>
DEVICE void consume(const Attention& a, KVPipeline tiles) {
  constexpr int BLOCK_N = L::BLOCK_N, K_GROUP_BYTES = 8 * L::QK_DIM * 2;
  constexpr int V_GROUP_BYTES = L::LATENT ? K_GROUP_BYTES : 8 * L::V_DIM * 2;
  Pipeline& pipe = tiles.pipe;
  int warpgroup = warp_uniform(threadIdx.x / 128), first_column = L::SHARED_ROWS ? warpgroup * L::V_EACH : 0;
  uint32_t other = tiles.memory + L::PIPELINE_BYTES,
           q_at = other + (L::SHARED_ROWS ? 0 : warpgroup * L::Q_BYTES);
  // Touched once a split: being volatile keeps these out of the registers.
  volatile float spilled[L::Q_IN_SMEM ? L::V_EACH / 2 : 1];
  auto earlier = [&](int i) -> auto& {
    if constexpr (L::Q_IN_SMEM) return spilled[i];
    else return generic_address<float>(other)[threadIdx.x * 4 + i / 4 * 4 * CONSUMER_THREADS + i % 4];
  };
  if (warpgroup == 1) pingpong_arrive(1);
  auto& shared_softmax = *generic_address<SharedSoftmax>(other + L::Q_BYTES);
  bool has_scores = !L::SHARED_ROWS || warpgroup == 0;
  // The first item needs no announcement, so its queries load beside its keys.
  WorkItem item = a.take(blockIdx.x, BLOCK_N);
  pdl_wait();
  for (int taker = 0; (item.tokens = warp_uniform(item.tokens));
       taker ^= 1, pipe.wait_full(), item = tiles.item()) {
    // Tells the compiler that a warp agrees on these bounds.
    item.key_begin = warp_uniform(item.key_begin), item.key_end = warp_uniform(item.key_end);
    bool stacked = !L::SHARED_ROWS && item.tokens * a.group > 64, both = stacked || L::SHARED_ROWS;
    if (!both && warpgroup != taker) {
      for (int left = L::loads_of(item); left; left--, pipe.next()) pipe.wait_full(), pipe.release();
      continue;
    }
    QueryTile<T, L::V_EACH, BLOCK_N> rows(a, item, threadIdx.x / 32 % (stacked ? 8 : 4) * 16, first_column);
    uint32_t q[L::Q_IN_SMEM ? 1 : L::QK_DIM / 16][4];
    if constexpr (L::SHARED_ROWS) stage_queries<T, L::QK_DIM, 256>(a, item, 0, q_at, 4);
    else if constexpr (L::Q_IN_SMEM)
      stage_queries<T, L::QK_DIM, 128>(a, item, rows.first_row & 64, q_at, 4 + warpgroup);
    else rows.load_queries(q);
    // A decoding item has rows for one warp. The others multiply zeros, which takes less power.
    bool has_rows = warp_uniform(rows.first_row < item.tokens * a.group);
    for (int key = item.key_begin; key < item.key_end; key += BLOCK_N) {
      if (has_rows) rows.begin_tile(key, earlier);
      uint32_t probs[BLOCK_N / 16][4];
      // The warpgroups take turns at the softmax, so that one has the tensor cores meanwhile.
      auto take_turn = [&] {
        if (!L::LATENT) pipe.release(), pipe.next();
        if (both) pingpong_wait(warpgroup);
      };

      pipe.wait_full();
      if (has_scores) {
        float scores[BLOCK_N / 2];
        multiply_keys<T, L>(scores, q, q_at, smem_descriptor(tiles.tile(), K_GROUP_BYTES));
        take_turn();
        fence_registers(scores);
        if (has_rows) rows.online_softmax(scores, probs, key);
        else memset(probs, 0, sizeof(probs));
        if constexpr (L::SHARED_ROWS)
          if (has_rows) shared_softmax.write(rows, probs);
      } else if constexpr (L::SHARED_ROWS) {
        take_turn();
        if (has_rows) shared_softmax.read(rows, probs);
        else memset(probs, 0, sizeof(probs));
      }
      fence_registers(rows.acc);
      if (both) pingpong_arrive(warpgroup);

      if (!L::LATENT) pipe.wait_full();
      uint64_t tile =
          smem_descriptor(tiles.tile() + (L::LATENT + first_column / 64) * 1024, V_GROUP_BYTES, 1024);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < BLOCK_N / 16; k++)
        wgmma<T, true>(rows.acc, probs[k], tile + k * V_GROUP_BYTES / 8, 1);
      wgmma_commit();
      wgmma_wait<0>();
      fence_registers(rows.acc);
      pipe.release(), pipe.next();
    }
    if (has_rows) rows.finish(earlier);
  }
  if (warpgroup == 0) pingpong_wait(0);
}

template <class T, class L, bool FP8>
__global__ void __launch_bounds__(CONSUMER_THREADS + 128, 1)
    attention_kernel(const __grid_constant__ Attention a, const __grid_constant__ KVMaps maps) {
  constexpr int WIDE_BYTES = L::PIPELINE_BYTES - FP8 * FP8_PIPELINE_BYTES;
  // A warp must meet each of its stages in every round, or it could mistake a barrier's phase.
  static_assert(WIDE_BYTES / (L::BLOCK_N * L::QK_DIM * 2) % PRODUCER_WARPS<L, FP8> == 0);
  __shared__ KVPipeline::Shared shared[1 + FP8];
  if (blockIdx.x >= a.work()) return;
  KVPipeline wide(shared[0], aligned_shared_memory(), WIDE_BYTES, L::BLOCK_N * L::QK_DIM * 2);
  KVPipeline narrow(shared[FP8], wide.memory + WIDE_BYTES, FP8_PIPELINE_BYTES, L::BLOCK_N * L::QK_DIM);
  if (threadIdx.x == CONSUMER_THREADS && !FP8)
    prefetch_tensor_map(maps.keys), prefetch_tensor_map(maps.values);
  wide.pipe.init(CONSUMER_THREADS / 32);
  if (FP8) narrow.pipe.init(CONVERTER_WARPS);
  __syncthreads();
  if (warp_uniform(threadIdx.x) < CONSUMER_THREADS) {
    warpgroup_reg_alloc();
    consume<T, L>(a, wide);
  } else {
    warpgroup_reg_dealloc();
    if (threadIdx.x < CONSUMER_THREADS + 32 * PRODUCER_WARPS<L, FP8>)
      produce<L, FP8>(a, maps, FP8 ? narrow : wide);
    else if constexpr (FP8) convert_fp8_tiles<T, L>(narrow, wide, threadIdx.x - CONSUMER_THREADS - 32);
  }
}

template <class T, class L>
void launch_attention(Tensor queries, const Attention& a) {
  REQUIRE(a.values.size == L::V_DIM && !a.selection.blocks);
  int groups = std::min(1 << a.block_table.block_shift, L::BLOCK_N) / 8;
  auto map = [&](const Paged& of) {
    int all_groups = a.head_groups / a.groups_per_kv_head << a.block_table.block_shift >> 3;
    return tensor_map(of.base, {{8, of.size, 8},
                                {of.size / 64, 64, of.size / 64},
                                {all_groups, 8 * of.size, groups},
                                {a.pages, of.page_stride, 1}});
  };
  Launch how = {.grid = num_sms(),
                .block = CONSUMER_THREADS + 128,
                .shared_bytes = 1024 + L::PIPELINE_BYTES + L::OTHER_BYTES,
                .pdl = true};
  if (!a.fp8)
    return launch(attention_kernel<T, L, false>, queries, how, a,
                  KVMaps{map(a.keys), map(L::LATENT ? a.keys : a.values)});
  REQUIRE(L::QK_DIM <= 128);
  if constexpr (L::QK_DIM <= 128) launch(attention_kernel<T, L, true>, queries, how, a, KVMaps{});
}

}  // namespace

// `HOPPER_HEADS` in `ops/attention/plan.py` lists the same sizes.
void paged_attention_hopper(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    with_constant<64, 128, 192, 256, 512, 576>(attention.keys.size, [&](auto size) {
      constexpr int QK = size;
      launch_attention<T, Layout<QK, QK == 192 || QK == 576 ? QK - 64 : QK>>(queries, attention);
    });
  });
}
