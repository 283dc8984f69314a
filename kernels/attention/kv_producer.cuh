// The producer of `attention/paged_attention_hopper.cu`: brings tiles of keys and of values to shared memory.
//
// One warp takes items, and a lane makes one TMA copy for each cache block. It runs ahead across items, so
// the memory stays busy through short sequences. An FP8 cache goes to a pipeline of its own, from which
// three more warps convert it. A tile is [groups of 8 keys, chunks of the head, 8 keys, 64], swizzled.
#pragma once

#include "attention/paged_attention.cuh"
#include "common/tma.cuh"
#include "elementwise/fp8.cuh"

constexpr int CONVERTER_WARPS = 3;

template <int QK, int V>
struct HeadDims {
  static constexpr int QK_DIM = QK, V_DIM = V, BLOCK_N = QK > 128 ? 64 : 128;
  static constexpr bool LATENT = QK == 576;  // the values are the keys' last columns, so one tile is both
  static constexpr int LOADS = LATENT ? 1 : 2;

  DEVICE static int loads_of(const WorkItem& item) {
    return LOADS * ceil_div(item.key_end - item.key_begin, BLOCK_N);
  }
};

// Heads of 64 would arrive faster than one warp can start their copies, so a second takes the values.
template <class Dims, bool FP8>
constexpr int PRODUCER_WARPS = Dims::QK_DIM == 64 && !FP8 ? 2 : 1;

struct KVMaps {
  CUtensorMap keys, values;
};

// A pipeline with its memory. An item is announced with its first tile; one of no tokens ends the work.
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

// The value of the first producer warp's first lane.
template <int WARPS>
DEVICE unsigned broadcast(unsigned value) {
  if constexpr (WARPS == 1) return warp_uniform(value);
  __shared__ unsigned shared;
  if (threadIdx.x % (32 * WARPS) == 0) shared = value;
  named_barrier_sync(6, 32 * WARPS);
  value = shared;
  named_barrier_sync(6, 32 * WARPS);
  return warp_uniform(value);
}

template <class Dims, bool FP8>
DEVICE void produce(const Attention& a, const KVMaps& maps, KVPipeline to) {
  constexpr int BLOCK_N = Dims::BLOCK_N, WARPS = PRODUCER_WARPS<Dims, FP8>;
  int warp = threadIdx.x / 32 % WARPS, lane = threadIdx.x % 32;
  int work = a.work(), block_size = 1 << a.block_table.block_shift;
  int first = lane * block_size, keys = min(block_size, BLOCK_N);  // this lane's part of a tile
  WorkItem item = a.take(blockIdx.x, BLOCK_N);
  // Its group of 8 keys in a page, and the page. For keys that nobody sees, any finite numbers will do:
  // TMA gives zeros past the last page. Their blocks may be another sequence's by now.
  auto locate = [&](int key) -> int2 {
    int begin = a.window.first_key(item.position) & -keys, last = (item.key_end - 1) & -keys;
    int nearest = min(max(key + first, begin), last);
    if (first >= BLOCK_N || (!FP8 && nearest != key + first)) return {0, a.pages};
    return {(a.kv_head(item) * block_size + a.block_table.offset(nearest)) / 8,
            a.block_table.page(item.slot, nearest)};
  };
  int2 place = locate(item.key_begin);
  // The kernel before may yet write some of these keys, so they can come only as far as the L2 cache.
  for (int key = item.key_begin;
       !FP8 && key < min(item.key_end, item.key_begin + (work <= gridDim.x ? 512 : 256)); key += BLOCK_N)
    if (int2 ahead = locate(key); ahead.y < a.pages) {
      if (warp == 0) tma_prefetch(maps.keys, ahead);
      if (warp == WARPS - 1 && !Dims::LATENT) tma_prefetch(maps.values, ahead);
    }
  pdl_wait();
  // A step this small leaves most of the bandwidth to the next GEMM's weights. Any sooner, they would queue
  // ahead of our first keys.
  if (work <= gridDim.x) pdl_launch_dependents();
  while (true) {
    unsigned taken;
    if (warp == 0 && lane == 0) taken = atomicInc(&a.counts->taken, work - 1);
    uint64_t hint = item.tokens == 1 && a.groups_per_kv_head == 1 ? EVICT_FIRST : EVICT_NORMAL;
    for (int key = item.key_begin; key < item.key_end; key += BLOCK_N) {
      int2 next = locate(key + BLOCK_N);
#pragma unroll
      for (int values = 0; values < Dims::LOADS; values++, to.pipe.next()) {
        if (values % WARPS != warp) continue;
        int row_bytes = (values ? Dims::V_DIM : Dims::QK_DIM) * (FP8 ? 1 : 2);
        to.pipe.wait_empty();
        if (lane == 0) {
          if (key == item.key_begin && !values) to.item() = item;
          to.pipe.expect_tx(BLOCK_N * row_bytes);
        }
        __syncwarp();
        if (first >= BLOCK_N) continue;
        const Paged& from = values ? a.values : a.keys;
        uint32_t target = to.tile() + first * row_bytes;
        if (FP8)
          bulk_load(target, static_cast<char*>(from.base) + from.at(place.y, 0, 8 * place.x),
                    keys * row_bytes, to.pipe.full(), hint);
        else tma_load(target, values ? maps.values : maps.keys, place, to.pipe.full(), hint);
      }
      place = next;
    }
    int index = gridDim.x + broadcast<WARPS>(taken);
    if (index >= work) break;
    item = a.take(index, BLOCK_N);
    place = locate(item.key_begin);
  }
  pdl_launch_dependents();
  if (warp) return;
  to.pipe.wait_empty();
  if (lane == 0) to.item().tokens = 0, to.pipe.expect_tx(0);
}

// `thread` counts among the converter warps.
template <class T, class Dims>
DEVICE void convert_fp8_tiles(KVPipeline from, KVPipeline to, int thread) {
  constexpr int PIECES = Dims::QK_DIM / 8;  // of eight numbers, in a key
  unsigned lane = threadIdx.x % 32;
  for (int left = 0, ended = false; !ended; left--, from.pipe.next(), to.pipe.next()) {
    from.pipe.wait_full(), to.pipe.wait_empty();
    if (!left) {
      left = Dims::loads_of(from.item()), ended = !from.item().tokens;
      if (thread == 0) to.item() = from.item();
    }
    auto* narrow = generic_address<const uint2>(from.tile()) + lane;
    auto* wide = generic_address<uint4>(to.tile());
#pragma unroll 2
    for (int group = thread / 32; group < Dims::BLOCK_N / 8; group += CONVERTER_WARPS) {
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
    fence_proxy_async();
    named_barrier_sync(3, CONVERTER_WARPS * 32);
    if (thread == 0) to.pipe.expect_tx(0);
  }
}
