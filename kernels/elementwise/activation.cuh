// The activations. Every rounding is spelt out, so that a fused use gives the bits of a plain one.
#pragma once

#include "common/common.cuh"

enum Activation { SILU, GELU, GELU_TANH, RELU };

// SiLU and GELU's tanh form are both x / (1 + 2^(linear x + cubic x^3)).
struct SigmoidGate {
  float linear, cubic;

  __host__ __device__ static SigmoidGate of(int activation) {
    constexpr double LOG2_E = 1.4426950408889634, TANH = 2 * 0.7978845608028654 * LOG2_E;
    if (activation == SILU) return {float(-LOG2_E), 0};
    return {float(-TANH), float(-TANH * 0.044715)};
  }

  DEVICE float operator()(float x) const {
    float exponent = __fmul_rn(x, __fmaf_rn(__fmul_rn(cubic, x), x, linear));
    float share = __fadd_rn(1, fast_exp2(exponent));
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
    return __fmul_rn(x, share);
  }

  // f(gate) * up, for a word of each.
  template <class T>
  DEVICE uint32_t times(uint32_t gates, uint32_t ups) const {
    float2 gate = unpack<T>(gates), up = unpack<T>(ups);
    return pack<T>(__fmul_rn((*this)(gate.x), up.x), __fmul_rn((*this)(gate.y), up.y));
  }
};

DEVICE float apply(int activation, float x) {
  if (activation == RELU) return fmaxf(x, 0);
  if (activation == GELU) return 0.5f * x * erfcf(x * -0.7071067811865476f);
  return SigmoidGate::of(activation)(x);
}
