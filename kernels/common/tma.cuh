// Hopper's TMA, its clusters, and the pipeline of shared-memory stages that a producer warp fills.
#pragma once

#include <cuda.h>

#include "common/common.cuh"

struct Axis {
  int64_t size, stride;
  int box;
};

// A tensor of 16-bit numbers, innermost axis first, and the box that one copy takes. Before these axes
// come 64 numbers, one row of the 128-byte swizzle that wgmma reads; or `unswizzled` many.
// Whatever of a box lies outside the tensor arrives as zeros. L2 fetches single lines, since pairs cost
// bandwidth.
inline CUtensorMap tensor_map(const void* base, std::initializer_list<Axis> axes, int unswizzled = 0) {
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint32_t rank = 1, box[5] = {cuuint32_t(unswizzled ? unswizzled : 64)}, steps[] = {1, 1, 1, 1, 1};
  cuuint64_t sizes[5] = {box[0]}, strides[4];
  for (Axis axis : axes) strides[rank - 1] = 2 * axis.stride, sizes[rank] = axis.size, box[rank++] = axis.box;
  CUtensorMap map;
  CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(base), sizes,
                           strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           unswizzled ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  REQUIRE(status == CUDA_SUCCESS) << "The driver refused a tensor map with error " << status << ".";
  return map;
}

// How long the L2 cache should keep what a copy reads.
constexpr uint64_t EVICT_FIRST = 0x12f0000000000000, EVICT_NORMAL = 0x1000000000000000;

// Copies a box of a map with three axes to shared memory, and counts its bytes on the barrier.
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier, uint64_t cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(cache_hint)
      : "memory");
}

// The same, to that place and that barrier in each of the cluster's blocks.
DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier,
                               uint64_t cache_hint, int cluster) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {0, %2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t((1 << cluster) - 1)),
      "l"(cache_hint)
      : "memory");
}

// The same for plain bytes.
DEVICE void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t cache_hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(cache_hint)
      : "memory");
}

// For a map with four axes, whose box spans the first two.
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, int2 at, uint32_t barrier, uint64_t cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, 0, 0, %2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(barrier), "l"(cache_hint)
      : "memory");
}

// To L2 only.
DEVICE void tma_prefetch(const CUtensorMap& map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z));
}

DEVICE void tma_prefetch(const CUtensorMap& map, int2 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, 0, 0, %1, %2}];" ::"l"(&map), "r"(at.x),
               "r"(at.y));
}

// Between ordinary stores to shared memory and the wgmma that reads them.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  cluster_wait();
}

// Publishes only the barriers that were set up, and so needs no slow fence.
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// Writes to that place in the shared memory of one of the cluster's blocks, and counts on its barrier.
DEVICE void st_async(int rank, uint32_t place, const float (&four)[4], uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 there, counted; mapa.shared::cluster.u32 there, %0, %2;"
      "  mapa.shared::cluster.u32 counted, %1, %2;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [there], {%3, %4, %5, %6}, [counted]; "
      "}" ::"r"(place),
      "r"(barrier), "r"(rank), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

// Of three warpgroups, the producer gives registers to the two consumers.
DEVICE void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// The swizzle repeats every 1,024 bytes, so stages begin on such a boundary. Launch with that much more.
DEVICE uint32_t aligned_shared_memory() {
  extern __shared__ char dynamic_shared[];
  return (shared_address(dynamic_shared) + 1023) & ~1023;
}

// One thread's place in a circular buffer of stages. A stage's `full` barrier opens when its bytes have
// arrived, and its `empty` barrier when every consumer warp has released it.
struct Pipeline {
  static constexpr int MAX_STAGES = 16;
  using Barriers = uint64_t[2 * MAX_STAGES];

  uint32_t barriers;
  int stages, stage = 0, phase = 0;

  DEVICE uint32_t full() const { return barriers + 16 * stage; }
  DEVICE uint32_t empty() const { return full() + 8; }

  // Every thread calls this, and then the block, or the cluster, must synchronize.
  DEVICE void init(int consumer_warps) const {
    if (threadIdx.x >= 2 * stages) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8 * threadIdx.x),
                 "r"(threadIdx.x % 2 ? consumer_warps : 1));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE void next() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  DEVICE void wait_full() const { mbarrier_wait(full(), phase); }
  DEVICE void wait_empty() const { mbarrier_wait(empty(), phase ^ 1); }

  DEVICE void expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes)
                 : "memory");
  }

  // A whole warp calls this.
  DEVICE void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty()) : "memory");
  }

  // The same for every block of a cluster, where any may refill the stage.
  DEVICE void release(int cluster) const {
    __syncwarp();
    if (int block = threadIdx.x % 32; block < cluster)
      asm volatile(
          "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
          "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(empty()),
          "r"(block)
          : "memory");
  }

  DEVICE static void mbarrier_wait(uint32_t barrier, int parity) {
    asm volatile(
        "{ .reg .pred open; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;"
        "  @!open bra AGAIN; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
};
