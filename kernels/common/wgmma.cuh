// wgmma, Hopper's asynchronous MMA: a warpgroup adds a (64 x 16) times b (16 x N) to its accumulators.
#pragma once

#include "common/common.cuh"

// Describes a matrix in shared memory: rows of 128 swizzled bytes, in groups of eight that lie
// `group_stride` apart. A transposed b that is wider than one such row goes on `leading_stride` further.
DEVICE uint64_t smem_descriptor(uint32_t address, int group_stride = 1024, int leading_stride = 16) {
  return uint64_t(1 << 30 | group_stride >> 4) << 32 | (leading_stride >> 4 << 16 | (address & 0x3ffff) >> 4);
}

// Call after other instructions have touched the accumulators or a, and before the next wgmma.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Two consumer warpgroups hand a turn back and forth.
DEVICE void pingpong_wait(int warpgroup) { named_barrier_sync(1 + warpgroup, 256); }
DEVICE void pingpong_arrive(int warpgroup) { named_barrier_arrive(2 - warpgroup, 256); }

// Keeps the compiler from moving other uses of these registers across this point.
template <int COUNT>
DEVICE void fence_registers(float (&acc)[COUNT]) {
#pragma unroll
  for (float& sum : acc) asm volatile("" : "+f"(sum)::"memory");
}

// clang-format off
// An instruction names each of its N / 2 accumulators, so each N needs its own list.
#define ACC_8(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC_N8 "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define ACC_N16 ACC_8(0)
#define ACC_N24 ACC_N16, "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11])
#define ACC_N32 ACC_N16, ACC_8(8)
#define ACC_N48 ACC_N32, ACC_8(16)
#define ACC_N64 ACC_N48, ACC_8(24)
#define ACC_N96 ACC_N64, ACC_8(32), ACC_8(40)
#define ACC_N128 ACC_N96, ACC_8(48), ACC_8(56)
#define ACC_N160 ACC_N128, ACC_8(64), ACC_8(72)
#define ACC_N192 ACC_N160, ACC_8(80), ACC_8(88)
#define ACC_N224 ACC_N192, ACC_8(96), ACC_8(104)
#define ACC_N256 ACC_N224, ACC_8(112), ACC_8(120)
#define NAMES_N8 "%0,%1,%2,%3"
#define NAMES_N16 NAMES_N8 ",%4,%5,%6,%7"
#define NAMES_N24 NAMES_N16 ",%8,%9,%10,%11"
#define NAMES_N32 NAMES_N24 ",%12,%13,%14,%15"
#define NAMES_N48 NAMES_N32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_N64 NAMES_N48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_N96 NAMES_N64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_N128 NAMES_N96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_N160 NAMES_N128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_N192 NAMES_N160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_N224 NAMES_N192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_N256 NAMES_N224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA(N, shape, flag, operands, ...)                                                         \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                                     \
               "wgmma.mma_async.sync.aligned.m64n" #N shape " {" NAMES_N##N "}, " operands "; }"     \
               : ACC_N##N                                                                           \
               : __VA_ARGS__)
#define WGMMA_FOR_T(N, ...)                                                                          \
  if constexpr (std::is_same_v<T, bf16>) WGMMA(N, "k16.f32.bf16.bf16", __VA_ARGS__);                 \
  else WGMMA(N, "k16.f32.f16.f16", __VA_ARGS__)

// With a in shared memory. Unless `add` is set, the result replaces the accumulators. FP8 has K = 32.
#define FROM_SHARED(N, flag, a_and_b)                                                                \
  template <class T>                                                                                 \
  DEVICE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, int add) {                            \
    if constexpr (std::is_same_v<T, fp8>)                                                            \
      WGMMA(N, "k32.f32.e4m3.e4m3", flag, a_and_b ", add, 1, 1", "r"(add), "l"(a), "l"(b));          \
    else WGMMA_FOR_T(N, flag, a_and_b ", add, 1, 1, 0, 0", "r"(add), "l"(a), "l"(b));                \
  }
FROM_SHARED(8, "%4", "%5, %6")
FROM_SHARED(16, "%8", "%9, %10")
FROM_SHARED(24, "%12", "%13, %14")
FROM_SHARED(32, "%16", "%17, %18")
FROM_SHARED(48, "%24", "%25, %26")
FROM_SHARED(64, "%32", "%33, %34")
FROM_SHARED(96, "%48", "%49, %50")
FROM_SHARED(128, "%64", "%65, %66")
FROM_SHARED(160, "%80", "%81, %82")
FROM_SHARED(192, "%96", "%97, %98")
FROM_SHARED(224, "%112", "%113, %114")
FROM_SHARED(256, "%128", "%129, %130")

// With a in registers, laid out as for mma.
#define FROM_REGISTERS(N, flag, a_and_b, transposed)                                                  \
  template <class T, int TRANSPOSED_B>                                                                \
  DEVICE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, int add) {                 \
    WGMMA_FOR_T(N, flag, a_and_b ", add, 1, 1, " transposed, "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), \
                "r"(a[3]), "l"(b), "n"(TRANSPOSED_B));                                                \
  }
FROM_REGISTERS(16, "%8", "{%9, %10, %11, %12}, %13", "%14")
FROM_REGISTERS(32, "%16", "{%17, %18, %19, %20}, %21", "%22")
FROM_REGISTERS(48, "%24", "{%25, %26, %27, %28}, %29", "%30")
FROM_REGISTERS(64, "%32", "{%33, %34, %35, %36}, %37", "%38")
FROM_REGISTERS(96, "%48", "{%49, %50, %51, %52}, %53", "%54")
FROM_REGISTERS(128, "%64", "{%65, %66, %67, %68}, %69", "%70")
FROM_REGISTERS(192, "%96", "{%97, %98, %99, %100}, %101", "%102")
FROM_REGISTERS(256, "%128", "{%129, %130, %131, %132}, %133", "%134")
