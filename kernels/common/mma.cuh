// mma.sync, ldmatrix and cp.async: tensor cores as every supported GPU has them.
//
// A warp accumulates 16 rows. In each fragment of 8 columns, lane l holds four accumulators: columns
// 2 (l % 4) and the next, of row l / 4 and then of row l / 4 + 8. Hopper's wgmma lays them out alike.
#pragma once

#include "common/common.cuh"

// acc[0..3] += a (16 x 16) times b (16 x 8).
template <class T>
DEVICE void mma(float* acc, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// Loads four 8 x 8 matrices from shared memory. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSED = false>
DEVICE void ldmatrix(uint32_t (&out)[4], uint32_t row) {
#define LDMATRIX(how)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                  \
               : "r"(row)                                                                \
               : "memory")
  if constexpr (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
}

// Transposes an 8 x 8 matrix of which each lane holds a word.
DEVICE uint32_t movmatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Starts to copy 16 or 4 bytes to shared memory, or zeros where the source is not valid.
template <int BYTES = 16>
DEVICE void cp_async(void* to, const void* from, bool valid) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 4 : 0)
                 : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Of one row of two neighbouring fragments, each lane gets four numbers that begin at `joined_column()`.
// So a quad writes a whole sector. The whole warp must call this.
DEVICE uint2 join_fragments(uint32_t left, uint32_t right) {
  bool odd = threadIdx.x & 1;
  uint32_t traded = __shfl_xor_sync(FULL_MASK, odd ? left : right, 1);
  return odd ? uint2{traded, right} : uint2{left, traded};
}

DEVICE int joined_column() { return (threadIdx.x & 1) * 8 + (threadIdx.x & 2) * 2; }

// Stores such a row, which begins at `column`, up to column `end`.
template <class T>
DEVICE void store_fragments(T* row, int column, int end, uint32_t left, uint32_t right) {
  uint2 joined = join_fragments(left, right);
  column += joined_column();
  if (column < end) *reinterpret_cast<uint2*>(row + column) = joined;
}
