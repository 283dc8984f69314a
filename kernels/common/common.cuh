// What every kernel file needs: launching, and the 16-bit number formats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "common/ffi.cuh"

using bf16 = __nv_bfloat16;
using fp8 = __nv_fp8_e4m3;

#define DEVICE __device__ __forceinline__

constexpr unsigned FULL_MASK = 0xffffffff;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls `body` with a value of the tensor's element type.
template <class Body>
void with_half_type(Tensor tensor, Body body) {
  REQUIRE(tensor.dtype().bits == 16);
  tensor.dtype().code == kDLBfloat ? body(bf16{}) : body(half{});
}

template <class Body>
void with_float_type(Tensor tensor, Body body) {
  tensor.dtype().bits == 32 ? body(float{}) : with_half_type(tensor, body);
}

// Calls `body` with the value as a constant, which it must be one of.
template <int... CHOICES, class Body>
void with_constant(int value, Body body) {
  bool found = ((value == CHOICES && (body(std::integral_constant<int, CHOICES>{}), true)) || ...);
  REQUIRE(found) << "No kernel is built for " << value << ".";
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw Error{"RuntimeError", "CUDA: "} << cudaGetErrorString(status);
}

bool runs_hopper_code();
int num_sms();
int memory_bytes_per_cycle();  // of an SM's clock, by the data sheet

struct Launch {
  dim3 grid, block;
  int shared_bytes = 0;
  // Programmatic dependent launch: on Hopper, start while the kernel before runs. Needs pdl_wait().
  bool pdl = false;
  int cluster = 1;
};

void launch_kernel(const void* kernel, Tensor where, Launch how, void** arguments);

// Launches on torch's current stream for the device of `where`.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), Tensor where, Launch how,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_kernel(reinterpret_cast<const void*>(kernel), where, how, pointers);
}

// Lets the next kernel start, if it is launched with PDL, once every block has called this or ended.
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended. Until then a kernel may read only weights, earlier steps' keys,
// and the step's batch and plan, which were written by kernels without PDL.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A barrier for a whole block whose warps are in different branches.
DEVICE void block_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Barrier `id` for so many threads. The block's own is 0.
DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Keeps a value in a register, where the compiler would compute it anew in every round of a loop.
DEVICE uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Past the L1 cache, which a kernel launched with PDL may find stale.
template <class Words, class T>
DEVICE Words load_if(bool valid, const T* from) {
  return valid ? __ldcg(reinterpret_cast<const Words*>(from)) : Words{};
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
DEVICE T* generic_address(uint32_t shared) {
  return static_cast<T*>(__cvta_shared_to_generic(shared));
}

// The first lane's value. The compiler then knows that the warp agrees, and computes with it only once.
DEVICE uint32_t warp_uniform(uint32_t value) { return __shfl_sync(FULL_MASK, value, 0); }

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A word holds two numbers, the first in its low half.
template <class T>
DEVICE uint32_t pack(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

template <class T>
DEVICE float2 unpack(uint32_t word) {
  if constexpr (std::is_same_v<T, bf16>)
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  else return __half22float2(reinterpret_cast<half2&>(word));
}

// The same two numbers, for arithmetic on both at once.
template <class T>
DEVICE auto as_two(uint32_t word) {
  return reinterpret_cast<std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, half2>&>(word);
}

template <class Two>
DEVICE uint32_t as_word(Two two) {
  return reinterpret_cast<uint32_t&>(two);
}

// What is not a number becomes the least finite one.
template <class T>
DEVICE uint32_t finite(uint32_t word) {
  constexpr uint32_t MAX = std::is_same_v<T, bf16> ? 0x7f7f7f7f : 0x7bff7bff;
  return as_word(__hmin2(__hmax2(as_two<T>(word), as_two<T>(MAX | 0x80008000)), as_two<T>(MAX)));
}

// Eight numbers, which move as one 16-byte access.
template <class T>
struct alignas(16) Vec8 {
  T values[8];

  DEVICE float operator[](int i) const { return float(values[i]); }
  DEVICE void set(int i, float value) { values[i] = T(value); }

  DEVICE static Vec8 load(const T* from) {
    uint4 bits = *reinterpret_cast<const uint4*>(from);
    return reinterpret_cast<Vec8&>(bits);
  }
  DEVICE void store(T* to) const { *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(*this); }
};
