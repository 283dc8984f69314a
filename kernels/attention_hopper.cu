// Attention on Hopper, for heads of 64 and 128 and rows of any width. One block a multiprocessor.
//
// One warp takes items and feeds a ring with their tiles of keys and of values, a bulk copy for each
// cache block. It runs ahead across items, so the memory stays busy through short sequences.
// Two warpgroups take 64 rows each. A tile is [16 groups of keys, halves of the head, 8 keys, 64].
#include <cstdlib>

#include "attention.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

namespace {

constexpr int KEYS = 128, READERS = 256, RING_BYTES = 160 * 1024;

template <int SIZE>
struct Layout {
  static constexpr int TILE_BYTES = KEYS * SIZE * 2, GROUP_BYTES = 8 * SIZE * 2, STAGES = RING_BYTES / TILE_BYTES;
  static constexpr int BYTES = 1024 + RING_BYTES + READERS * SIZE / 2 * sizeof(float);
};

// An item is announced with its first tile, in that stage's entry of `announced`.
template <int SIZE>
DEVICE void feed(const Attention& a, const CUtensorMap& cache, Ring ring, uint32_t tiles, Item* announced) {
  using L = Layout<SIZE>;
  int lane = threadIdx.x % 32, work = a.work();
  int groups = 1 << (a.block_shift - 3), plane = a.cache_blocks * a.kv_heads * groups;
  Item item = a.take(blockIdx.x, KEYS);
  // A lane's block of a tile, as its first group of keys. Past the end it is outside the cache.
  auto locate = [&](int key) {
    key += lane << a.block_shift;
    bool inside = lane * groups < KEYS / 8 && key < item.key_end;
    return inside ? (a.block_of(item, key) * a.kv_heads + item.kv_head) * groups : 2 * plane;
  };
  int group = locate(item.key_begin);
  await_previous();
  while (true) {
    unsigned taken;
    if (lane == 0) taken = atomicInc(&a.counts->taken, work - 1);
    for (int key = item.key_begin; key < item.key_end; key += KEYS) {
      int next_group = locate(key + KEYS);
      for (int values = 0; values < 2; values++, ring.next()) {
        ring.await_empty();
        if (lane == 0) {
          if (key == item.key_begin && !values) announced[ring.stage] = item;
          ring.expect(L::TILE_BYTES);
        }
        __syncwarp();
        if (lane * groups < KEYS / 8)
          copy_box(tiles + ring.stage * L::TILE_BYTES + lane * groups * L::GROUP_BYTES, cache,
                   {0, 0, group + values * plane}, ring.full(), item.tokens == 1 ? READ_ONCE : READ_AGAIN);
      }
      group = next_group;
    }
    int index = gridDim.x + __shfl_sync(ALL_LANES, taken, 0);
    if (index >= work) break;
    item = a.take(index, KEYS);
    group = locate(item.key_begin);
  }
  allow_next();
  ring.await_empty();
  if (lane == 0) announced[ring.stage].tokens = 0, ring.expect(0);
}

// The warpgroups take turns at the softmax, so that one has the tensor cores meanwhile.
DEVICE void await_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
DEVICE void pass_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

template <class T, int SIZE>
DEVICE void read(const Attention& a, Ring ring, uint32_t tiles, const Item* announced, bool turns) {
  using L = Layout<SIZE>;
  int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  auto* earlier_sums = static_cast<float*>(__cvta_shared_to_generic(tiles + RING_BYTES)) + threadIdx.x * 4;
  auto earlier = [&](int i) -> float& { return earlier_sums[i / 4 * 4 * READERS + i % 4]; };
  if (warpgroup == 1) pass_turn(1);
  await_previous();
  while (true) {
    ring.await_full();
    Item item = announced[ring.stage];
    if (item.tokens == 0) break;
    bool both = item.tokens * a.group > 64;
    if (warpgroup == 1 && !both) {
      for (int left = 2 * ceil_div(item.key_end - item.key_begin, KEYS); left; left--, ring.next())
        ring.await_full(), ring.release();
      continue;
    }
    Queries<T, SIZE, KEYS> queries(a, item, threadIdx.x / 32 * 16);
    for (int key = item.key_begin; key < item.key_end; key += KEYS) {
      queries.begin_tile(key, earlier);
      float scores[KEYS / 2];
      uint32_t weights[KEYS / 16][4];

      ring.await_full();
      uint64_t tile = describe(tiles + ring.stage * L::TILE_BYTES, L::GROUP_BYTES);
      begin_wgmmas();
#pragma unroll
      for (int c = 0; c < SIZE / 16; c++) wgmma<T, false>(scores, queries.q[c], tile + c / 4 * 64 + c % 4 * 2, c);
      commit_wgmmas();
      await_wgmmas<0>();
      ring.release(), ring.next();

      if (both && turns) await_turn(warpgroup);
      pin(scores);
      queries.soften(scores, weights, key);
      pin(queries.sums);
      if (both && turns) pass_turn(warpgroup);

      ring.await_full();
      tile = describe(tiles + ring.stage * L::TILE_BYTES, L::GROUP_BYTES, 1024);
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < KEYS / 16; k++) wgmma<T, true>(queries.sums, weights[k], tile + k * L::GROUP_BYTES / 8, 1);
      commit_wgmmas();
      await_wgmmas<0>();
      pin(queries.sums);
      ring.release(), ring.next();
    }
    queries.finish(earlier);
  }
  if (warpgroup == 0) await_turn(0);
}

template <class T, int SIZE>
__global__ void __launch_bounds__(READERS + 128, 1)
    attend_items(const __grid_constant__ Attention a, const __grid_constant__ CUtensorMap cache, bool turns) {
  __shared__ Ring::Barriers barriers;
  __shared__ Item announced[Layout<SIZE>::STAGES];
  if (blockIdx.x >= a.work()) return;
  // A step this small leaves most of the memory's bandwidth to the next product's weights.
  if (a.work() <= gridDim.x) allow_next();
  Ring ring = {shared_address(barriers), Layout<SIZE>::STAGES};
  if (threadIdx.x == READERS) prefetch_map(cache);
  ring.set_up(READERS / 32);
  __syncthreads();
  if (threadIdx.x < READERS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    read<T, SIZE>(a, ring, aligned_shared_memory(), announced, turns);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x < READERS + 32) feed<SIZE>(a, cache, ring, aligned_shared_memory(), announced);
  }
}

template <class T, int SIZE>
void launch_items(Tensor queries, const Attention& a) {
  int groups = 1 << (a.block_shift - 3);
  CUtensorMap cache = tensor_map(const_cast<void*>(a.cache), {8, SIZE, 8}, {SIZE / 64, 64, SIZE / 64},
                                 {int64_t(2) * a.cache_blocks * a.kv_heads * groups, 8 * SIZE, groups});
  Launch how = {.grid = multiprocessors(), .block = READERS + 128, .shared_bytes = Layout<SIZE>::BYTES, .early = true};
  launch(attend_items<T, SIZE>, queries, how, a, cache, !getenv("NO_TURNS"));
}

}  // namespace

void attend_hopper(Tensor queries, const Attention& attention) {
  with_half_type(queries, [&]<class T>(T) {
    attention.head_size == 64 ? launch_items<T, 64>(queries, attention) : launch_items<T, 128>(queries, attention);
  });
}
