// Attention on Hopper, for heads of 64 and 128 and rows of any width. One block a multiprocessor.
//
// Two warpgroups read 64 rows each through the tiles that a third brings. Items of up to 64 rows go to
// each in turn, so that one fetches its queries while the other still multiplies.
#include "attention/kv_producer.cuh"
#include "common/wgmma.cuh"

namespace {

constexpr int CONSUMER_THREADS = 256, FP8_PIPELINE_BYTES = 64 * 1024;

// The warpgroups take turns at the softmax, so that one has the tensor cores meanwhile.
DEVICE void pingpong_wait(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}
DEVICE void pingpong_arrive(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory");
}

template <class T, int HEAD_DIM>
DEVICE void consume(const Attention& a, KVPipeline tiles) {
  constexpr int GROUP_BYTES = 8 * HEAD_DIM * 2;
  Pipeline& pipe = tiles.pipe;
  int warpgroup = warp_uniform(threadIdx.x / 128);
  auto* earlier_acc =
      static_cast<float*>(__cvta_shared_to_generic(tiles.memory + PIPELINE_BYTES)) + threadIdx.x * 4;
  auto earlier = [&](int i) -> float& { return earlier_acc[i / 4 * 4 * CONSUMER_THREADS + i % 4]; };
  if (warpgroup == 1) pingpong_arrive(1);
  pdl_wait();
  for (int taker = 0;; taker ^= 1) {
    pipe.wait_full();
    WorkItem item = tiles.item();
    if (item.tokens == 0) break;
    bool both = item.tokens * a.group > 64;
    if (!both && warpgroup != taker) {
      for (int left = tiles_of(item); left; left--, pipe.next()) pipe.wait_full(), pipe.release();
      continue;
    }
    QueryTile<T, HEAD_DIM, BLOCK_N> queries(a, item, threadIdx.x / 32 % (both ? 8 : 4) * 16);
    // A decoding item has rows for one warp. The others multiply zeros, which takes less power.
    bool has_rows = warp_uniform(queries.first_row < item.tokens * a.group);
    for (int key = item.key_begin; key < item.key_end; key += BLOCK_N) {
      queries.begin_tile(key, earlier);
      float scores[BLOCK_N / 2];
      uint32_t probs[BLOCK_N / 16][4];

      pipe.wait_full();
      uint64_t tile = smem_descriptor(tiles.tile(), GROUP_BYTES);
      wgmma_fence();
#pragma unroll
      for (int c = 0; c < HEAD_DIM / 16; c++)
        wgmma<T, false>(scores, queries.q[c], tile + c / 4 * 64 + c % 4 * 2, c);
      wgmma_commit();
      wgmma_wait<0>();
      pipe.release(), pipe.next();

      if (both) pingpong_wait(warpgroup);
      fence_registers(scores);
      if (has_rows) queries.online_softmax(scores, probs, key);
      else memset(probs, 0, sizeof(probs));
      fence_registers(queries.acc);
      if (both) pingpong_arrive(warpgroup);

      pipe.wait_full();
      tile = smem_descriptor(tiles.tile(), GROUP_BYTES, 1024);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < BLOCK_N / 16; k++)
        wgmma<T, true>(queries.acc, probs[k], tile + k * GROUP_BYTES / 8, 1);
      wgmma_commit();
      wgmma_wait<0>();
      fence_registers(queries.acc);
      pipe.release(), pipe.next();
    }
    queries.finish(earlier);
  }
  if (warpgroup == 0) pingpong_wait(0);
}

template <class T, int HEAD_DIM, bool FP8>
__global__ void __launch_bounds__(CONSUMER_THREADS + 128, 1)
    attention_kernel(const __grid_constant__ Attention a, const __grid_constant__ CUtensorMap cache) {
  constexpr int WIDE_BYTES = PIPELINE_BYTES - FP8 * FP8_PIPELINE_BYTES;
  __shared__ KVPipeline::Shared shared[1 + FP8];
  if (blockIdx.x >= a.work()) return;
  // A step this small leaves most of the memory's bandwidth to the next product's weights.
  if (a.work() <= gridDim.x) pdl_launch_dependents();
  KVPipeline wide(shared[0], aligned_shared_memory(), WIDE_BYTES, BLOCK_N * HEAD_DIM * 2);
  KVPipeline narrow(shared[FP8], wide.memory + WIDE_BYTES, FP8_PIPELINE_BYTES, BLOCK_N * HEAD_DIM);
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(cache);
  wide.pipe.init(CONSUMER_THREADS / 32);
  if (FP8) narrow.pipe.init(CONVERTER_WARPS);
  __syncthreads();
  if (threadIdx.x < CONSUMER_THREADS) {
    warpgroup_reg_alloc();
    consume<T, HEAD_DIM>(a, wide);
  } else {
    warpgroup_reg_dealloc();
    if (threadIdx.x < CONSUMER_THREADS + 32) produce<HEAD_DIM, FP8>(a, cache, FP8 ? narrow : wide);
    else if (FP8) convert_fp8_tiles<T, HEAD_DIM>(narrow, wide, threadIdx.x - CONSUMER_THREADS - 32);
  }
}

template <class T, int HEAD_DIM>
void launch_attention(Tensor queries, const Attention& a) {
  int groups = 1 << (a.block_shift - 3);
  CUtensorMap cache =
      tensor_map(const_cast<void*>(a.cache), {8, HEAD_DIM, 8}, {HEAD_DIM / 64, 64, HEAD_DIM / 64},
                 {int64_t(2) * a.cache_blocks * a.kv_heads * groups, 8 * HEAD_DIM, groups});
  constexpr int BYTES =
      1024 + PIPELINE_BYTES + CONSUMER_THREADS * HEAD_DIM / 2 * sizeof(float);  // the last, for earlier sums
  Launch how = {.grid = num_sms(), .block = CONSUMER_THREADS + 128, .shared_bytes = BYTES, .pdl = true};
  launch(a.fp8 ? attention_kernel<T, HEAD_DIM, true> : attention_kernel<T, HEAD_DIM, false>, queries, how, a,
         cache);
}

}  // namespace

void paged_attention_hopper(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    with_constant<64, 128>(attention.head_size,
                           [&](auto size) { launch_attention<T, size>(queries, attention); });
  });
}
