// FP8 (e4m3) numbers. A quantized row is its numbers and then its float32 scale.
#pragma once

#include "common/reduce.cuh"

constexpr float FP8_MAX = 448;

// Two numbers in 16 bits. What is too large, and what is not a number, saturates.
DEVICE uint32_t to_fp8(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({fminf(first, FP8_MAX), fminf(second, FP8_MAX)}, __NV_SATFINITE, __NV_E4M3);
}

// Takes the low byte of each half of the word. Moved into half's fields, it is 256 times too small.
DEVICE float2 from_fp8(uint32_t word) {
  float2 small = unpack<half>((word & 0x00800080) << 8 | (word & 0x007f007f) << 7);
  return {small.x * 256, small.y * 256};
}

// Eight numbers, exactly. Their bits go into T's fields, and a multiplication mends the exponent's bias.
template <class T>
DEVICE uint4 widen(uint2 bytes) {
  constexpr int SHIFT = std::is_same_v<T, bf16> ? 4 : 7;
  constexpr uint32_t MEND = std::is_same_v<T, bf16> ? 0x7b807b80 : 0x5c005c00;
  auto two = [](uint32_t word, int places) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(places));  // each byte with its sign before it
    return as_word(__hmul2(as_two<T>(word << SHIFT & (0x80008000 | 0x007f007f << SHIFT)), as_two<T>(MEND)));
  };
  return {two(bytes.x, 0x9180), two(bytes.x, 0xb3a2), two(bytes.y, 0x9180), two(bytes.y, 0xb3a2)};
}

template <class T>
DEVICE float abs_max(const Vec8<T>& values, float so_far) {
  for (int i = 0; i < 8; i++) so_far = fmaxf(so_far, fabsf(values[i]));
  return so_far;
}

// The row's scale: the fixed one unless that is 0. The whole block must call this.
DEVICE float choose_scale(uint8_t* row, int size, float fixed, float amax) {
  if (!fixed)
    fixed = __fdiv_rn(fmaxf(block_reduce(amax, 0.f, [](float a, float b) { return fmaxf(a, b); }), 1e-12f),
                      FP8_MAX);
  if (threadIdx.x == 0) *reinterpret_cast<float*>(row + size) = fixed;
  return fixed;
}

template <class T>
DEVICE void store_fp8(uint8_t* to, const Vec8<T>& values, float scale) {
  float inverse = __frcp_rn(scale);
  auto pair = [&](int i) { return to_fp8(values[i] * inverse, values[i + 1] * inverse); };
  *reinterpret_cast<uint2*>(to) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// A block quantizes one row, of which make(at) gives eight numbers. Those past what it keeps are made twice.
template <class Make>
DEVICE void quantize_row(uint8_t* out, int size, float fixed, Make make) {
  constexpr int KEPT = 4;
  int first = threadIdx.x * 8, stride = blockDim.x * 8;
  decltype(make(0)) kept[KEPT] = {};
  float amax = 0;
#pragma unroll
  for (int i = 0; i < KEPT; i++)
    if (first + i * stride < size) kept[i] = make(first + i * stride);
#pragma unroll
  for (auto& eight : kept) amax = abs_max(eight, amax);
  for (int at = first + KEPT * stride; at < size; at += stride) amax = abs_max(make(at), amax);
  float scale = choose_scale(out, size, fixed, amax);
#pragma unroll
  for (int i = 0; i < KEPT; i++)
    if (first + i * stride < size) store_fp8(out + first + i * stride, kept[i], scale);
  for (int at = first + KEPT * stride; at < size; at += stride) store_fp8(out + at, make(at), scale);
}

// A few rows are done soonest by many threads each. Of many rows, more are in flight with fewer.
inline Launch launch_quantizing(Tensor out, int size) {
  int each = out.size(0) <= num_sms() ? 8 : 32;
  return {.grid = out.size(0), .block = std::min(round_up(ceil_div(size, each), 32), 1024), .pdl = true};
}
