// Attention on Hopper, for heads of 64 and 128 and rows of any width. One block a multiprocessor.
//
// Two warpgroups read 64 rows each through the tiles that a third brings. Items of up to 64 rows go to
// each in turn, so that one fetches its queries while the other still multiplies.
#include "attention/kv_producer.cuh"
#include "common/wgmma.cuh"

namespace {

constexpr int READERS = 256, FP8_RING_BYTES = 64 * 1024;

// The warpgroups take turns at the softmax, so that one has the tensor cores meanwhile.
DEVICE void await_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
DEVICE void pass_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

template <class T, int SIZE>
DEVICE void read(const Attention& a, Tiles tiles) {
  constexpr int GROUP_BYTES = 8 * SIZE * 2;
  Ring& ring = tiles.ring;
  int warpgroup = uniform(threadIdx.x / 128);
  auto* earlier_sums =
      static_cast<float*>(__cvta_shared_to_generic(tiles.memory + RINGS_BYTES)) + threadIdx.x * 4;
  auto earlier = [&](int i) -> float& { return earlier_sums[i / 4 * 4 * READERS + i % 4]; };
  if (warpgroup == 1) pass_turn(1);
  await_previous();
  for (int taker = 0;; taker ^= 1) {
    ring.await_full();
    Item item = tiles.item();
    if (item.tokens == 0) break;
    bool both = item.tokens * a.group > 64;
    if (!both && warpgroup != taker) {
      for (int left = tiles_of(item); left; left--, ring.next()) ring.await_full(), ring.release();
      continue;
    }
    Queries<T, SIZE, KEYS> queries(a, item, threadIdx.x / 32 % (both ? 8 : 4) * 16);
    // A decoding item has rows for one warp. The others multiply zeros, which takes less power.
    bool has_rows = uniform(queries.first_row < item.tokens * a.group);
    for (int key = item.key_begin; key < item.key_end; key += KEYS) {
      queries.begin_tile(key, earlier);
      float scores[KEYS / 2];
      uint32_t weights[KEYS / 16][4];

      ring.await_full();
      uint64_t tile = describe(tiles.tile(), GROUP_BYTES);
      begin_wgmmas();
#pragma unroll
      for (int c = 0; c < SIZE / 16; c++)
        wgmma<T, false>(scores, queries.q[c], tile + c / 4 * 64 + c % 4 * 2, c);
      commit_wgmmas();
      await_wgmmas<0>();
      ring.release(), ring.next();

      if (both) await_turn(warpgroup);
      pin(scores);
      if (has_rows) queries.soften(scores, weights, key);
      else memset(weights, 0, sizeof(weights));
      pin(queries.sums);
      if (both) pass_turn(warpgroup);

      ring.await_full();
      tile = describe(tiles.tile(), GROUP_BYTES, 1024);
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < KEYS / 16; k++)
        wgmma<T, true>(queries.sums, weights[k], tile + k * GROUP_BYTES / 8, 1);
      commit_wgmmas();
      await_wgmmas<0>();
      pin(queries.sums);
      ring.release(), ring.next();
    }
    queries.finish(earlier);
  }
  if (warpgroup == 0) await_turn(0);
}

template <class T, int SIZE, bool FP8>
__global__ void __launch_bounds__(READERS + 128, 1)
    attend_items(const __grid_constant__ Attention a, const __grid_constant__ CUtensorMap cache) {
  constexpr int WIDE_BYTES = RINGS_BYTES - FP8 * FP8_RING_BYTES;
  __shared__ Tiles::Shared shared[1 + FP8];
  if (blockIdx.x >= a.work()) return;
  // A step this small leaves most of the memory's bandwidth to the next product's weights.
  if (a.work() <= gridDim.x) allow_next();
  Tiles wide(shared[0], aligned_shared_memory(), WIDE_BYTES, KEYS * SIZE * 2);
  Tiles narrow(shared[FP8], wide.memory + WIDE_BYTES, FP8_RING_BYTES, KEYS * SIZE);
  if (threadIdx.x == READERS) prefetch_map(cache);
  wide.ring.set_up(READERS / 32);
  if (FP8) narrow.ring.set_up(WIDENING_WARPS);
  __syncthreads();
  if (threadIdx.x < READERS) {
    take_registers();
    read<T, SIZE>(a, wide);
  } else {
    give_registers();
    if (threadIdx.x < READERS + 32) feed<SIZE, FP8>(a, cache, FP8 ? narrow : wide);
    else if (FP8) widen_tiles<T, SIZE>(narrow, wide, threadIdx.x - READERS - 32);
  }
}

template <class T, int SIZE>
void launch_items(Tensor queries, const Attention& a) {
  int groups = 1 << (a.block_shift - 3);
  CUtensorMap cache = tensor_map(const_cast<void*>(a.cache), {8, SIZE, 8}, {SIZE / 64, 64, SIZE / 64},
                                 {int64_t(2) * a.cache_blocks * a.kv_heads * groups, 8 * SIZE, groups});
  constexpr int BYTES =
      1024 + RINGS_BYTES + READERS * SIZE / 2 * sizeof(float);  // the last, for earlier sums
  Launch how = {.grid = multiprocessors(), .block = READERS + 128, .shared_bytes = BYTES, .early = true};
  launch(a.fp8 ? attend_items<T, SIZE, true> : attend_items<T, SIZE, false>, queries, how, a, cache);
}

}  // namespace

void attend_hopper(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    with_constant<64, 128>(attention.head_size,
                           [&](auto size) { launch_items<T, size>(queries, attention); });
  });
}
