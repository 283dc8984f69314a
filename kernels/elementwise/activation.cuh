// The activations. Every rounding is spelt out, so that a fused use gives the bits of a plain one.
#pragma once

#include "common/common.cuh"

enum Activation { SILU, GELU, GELU_TANH, RELU, RELU2, SIGMOID, SWIGLU_OAI };

DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// SiLU, GELU's tanh form and gpt-oss's SwiGLU are all x / (1 + 2^(linear x + cubic x^3)).
struct SigmoidGate {
  float linear, cubic;
  float limit = INFINITY, up_offset = 0;  // gpt-oss clamps both operands, and adds 1 to `up`

  __host__ __device__ static SigmoidGate of(int activation) {
    constexpr double TANH = 2 * 0.7978845608028654 * 1.4426950408889634;
    if (activation == GELU_TANH) return {float(-TANH), float(-TANH * 0.044715)};
    if (activation == SWIGLU_OAI) return {-1.702f * LOG2_E, 0, 7, 1};
    return {-LOG2_E, 0};
  }

  DEVICE float sigmoid(float x) const {
    float exponent = __fmul_rn(x, __fmaf_rn(__fmul_rn(cubic, x), x, linear));
    return fast_rcp(__fadd_rn(1, fast_exp2(exponent)));
  }

  DEVICE float operator()(float gate, float up) const {
    gate = min_or_nan(gate, limit), up = __fsub_rn(up_offset, min_or_nan(-min_or_nan(up, limit), limit));
    return __fmul_rn(__fmul_rn(gate, sigmoid(gate)), up);
  }

  // For a word of each.
  template <class T>
  DEVICE uint32_t times(uint32_t gates, uint32_t ups) const {
    float2 gate = unpack<T>(gates), up = unpack<T>(ups);
    return pack<T>((*this)(gate.x, up.x), (*this)(gate.y, up.y));
  }
};

// f(x) * up
DEVICE float apply(int activation, float x, float up = 1) {
  if (activation == RELU) return __fmul_rn(fmaxf(x, 0), up);
  if (activation == RELU2) return __fmul_rn(fmaxf(x, 0) * fmaxf(x, 0), up);
  if (activation == GELU) return __fmul_rn(0.5f * x * erfcf(x * -0.7071067811865476f), up);
  if (activation == SIGMOID) return __fmul_rn(SigmoidGate::of(SILU).sigmoid(x), up);
  return SigmoidGate::of(activation)(x, up);
}
