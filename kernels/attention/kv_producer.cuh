// Brings tiles of keys and of values to the readers of `attention/paged_attention_hopper.cu`, through a ring.
//
// One warp takes items and makes a bulk copy for each cache block. It runs ahead across items, so the
// memory stays busy through short sequences. An FP8 cache goes to a ring of its own, from which three
// more warps widen it. A tile is [16 groups of keys, halves of the head, 8 keys, 64], swizzled.
#pragma once

#include "attention/paged_attention.cuh"
#include "common/tma.cuh"
#include "elementwise/fp8.cuh"

constexpr int BLOCK_N = 128, PIPELINE_BYTES = 160 * 1024, CONVERTER_WARPS = 3;

// A ring with its memory. An item is announced with its first tile; one of no tokens ends the work.
struct KVPipeline {
  struct Shared {
    Pipeline::Barriers barriers;
    WorkItem announced[Pipeline::MAX_STAGES];
  };

  Pipeline pipe;
  WorkItem* announced;
  uint32_t memory;
  int tile_bytes;

  DEVICE KVPipeline(Shared& shared, uint32_t memory, int bytes, int tile_bytes)
      : pipe{shared_address(shared.barriers), bytes / tile_bytes},
        announced(shared.announced),
        memory(memory),
        tile_bytes(tile_bytes) {}
  DEVICE uint32_t tile() const { return memory + pipe.stage * tile_bytes; }
  DEVICE WorkItem& item() const { return announced[pipe.stage]; }
};

DEVICE int tiles_of(const WorkItem& item) { return 2 * ceil_div(item.key_end - item.key_begin, BLOCK_N); }

template <int HEAD_DIM, bool FP8>
DEVICE void produce(const Attention& a, const CUtensorMap& cache, KVPipeline to) {
  int lane = threadIdx.x % 32, work = a.work();
  int groups = 1 << (a.block_shift - 3), plane = a.cache_blocks * a.kv_heads * groups;
  bool copies = lane * groups < BLOCK_N / 8;
  WorkItem item = a.take(blockIdx.x, BLOCK_N);
  // A lane's block of a tile, as its first group of keys. Past the end, any finite numbers will do.
  auto locate = [&](int key) {
    key += lane << a.block_shift;
    bool inside = copies && (FP8 || key < item.key_end);
    return inside ? (a.block_of(item, min(key, item.key_end - 1)) * a.kv_heads + item.kv_head) * groups
                  : 2 * plane;
  };
  int group = locate(item.key_begin);
  // The kernel before may yet write some of these keys, so they can come only as far as the L2 cache.
  for (int key = item.key_begin;
       !FP8 && key < min(item.key_end, item.key_begin + (work <= gridDim.x ? 4 : 2) * BLOCK_N);
       key += BLOCK_N)
    if (int ahead = locate(key); ahead < plane)
      tma_prefetch(cache, {0, 0, ahead}), tma_prefetch(cache, {0, 0, ahead + plane});
  pdl_wait();
  while (true) {
    unsigned taken;
    if (lane == 0) taken = atomicInc(&a.counts->taken, work - 1);
    uint64_t keep = item.tokens == 1 ? EVICT_FIRST : EVICT_NORMAL;
    for (int key = item.key_begin; key < item.key_end; key += BLOCK_N) {
      int next_group = locate(key + BLOCK_N);
      for (int values = 0; values < 2; values++, to.pipe.next()) {
        to.pipe.wait_empty();
        if (lane == 0) {
          if (key == item.key_begin && !values) to.item() = item;
          to.pipe.expect_tx(to.tile_bytes);
        }
        __syncwarp();
        int bytes = groups * to.tile_bytes / (BLOCK_N / 8), first = group + values * plane;
        if (copies && FP8)
          bulk_load(to.tile() + lane * bytes,
                    static_cast<const char*>(a.cache) + int64_t(first) * 8 * HEAD_DIM, bytes, to.pipe.full(),
                    keep);
        else if (copies) tma_load(to.tile() + lane * bytes, cache, {0, 0, first}, to.pipe.full(), keep);
      }
      group = next_group;
    }
    int index = gridDim.x + warp_uniform(taken);
    if (index >= work) break;
    item = a.take(index, BLOCK_N);
    group = locate(item.key_begin);
  }
  pdl_launch_dependents();
  to.pipe.wait_empty();
  if (lane == 0) to.item().tokens = 0, to.pipe.expect_tx(0);
}

// `thread` counts among the widening warps.
template <class T, int HEAD_DIM>
DEVICE void convert_fp8_tiles(KVPipeline from, KVPipeline to, int thread) {
  constexpr int THREADS = CONVERTER_WARPS * 32, PIECES = HEAD_DIM / 8;  // of eight numbers, in a key
  unsigned lane = threadIdx.x % 32;
  for (int left = 0, ended = false; !ended; left--, from.pipe.next(), to.pipe.next()) {
    from.pipe.wait_full(), to.pipe.wait_empty();
    if (!left) {
      left = tiles_of(from.item()), ended = !from.item().tokens;
      if (thread == 0) to.item() = from.item();
    }
    auto* narrow = static_cast<const uint2*>(__cvta_shared_to_generic(from.tile())) + lane;
    auto* wide = static_cast<uint4*>(__cvta_shared_to_generic(to.tile()));
#pragma unroll 2
    for (int group = thread / 32; group < BLOCK_N / 8; group += CONVERTER_WARPS) {
      uint2 bytes[PIECES / 4];
#pragma unroll
      for (int i = 0; i < PIECES / 4; i++) bytes[i] = narrow[group * 8 * PIECES + i * 32];
#pragma unroll
      for (int i = 0; i < PIECES / 4; i++) {
        unsigned key = (i * 32 + lane) / PIECES, piece = lane % PIECES;
        wide[group * 8 * PIECES + piece / 8 * 64 + key * 8 + ((piece ^ key) & 7)] = widen<T>(bytes[i]);
      }
    }
    from.pipe.release();
    asm volatile("fence.proxy.async.shared::cta; bar.sync 3, %0;" ::"n"(THREADS) : "memory");
    if (thread == 0) to.pipe.expect_tx(0);
  }
}
