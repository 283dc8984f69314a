// The accumulator of small-M GEMMs, with swapped operands: a warp's 16 weight rows are mma's A.
//
// If gated, a warp's rows are eight gates and then their ups, so that a lane holds both.
#pragma once

#include "common/mma.cuh"
#include "elementwise/activation.cuh"

template <class T, int TOKENS>
struct SwappedMma {
  float acc[TOKENS / 8][4] = {};

  // Two steps of 16 inputs. x_row(t) is the address of this lane's eight inputs of token t, for ldmatrix.
  template <class Address>
  DEVICE void add(const uint32_t (&first)[4], const uint32_t (&second)[4], Address x_row) {
    uint32_t b[TOKENS / 8][4];
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) ldmatrix(b[i], x_row(8 * i + threadIdx.x % 8));
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) mma<T>(acc[i], first, b[i][0], b[i][1]);
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) mma<T>(acc[i], second, b[i][2], b[i][3]);
  }

  // `first` is the warp's first output, and out_row(t) is where token t's outputs begin.
  template <class Row>
  DEVICE void store(Row out_row, int tokens, int first, int outputs, const T* bias, bool gated,
                    SigmoidGate gate) const {
    int upper = first + threadIdx.x % 32 / 4, lower = upper + (gated ? outputs : 8);
    if (upper >= outputs) return;
    bool has_lower = gated || lower < outputs;
    float shifts[2] = {bias ? float(bias[upper]) : 0, bias && has_lower ? float(bias[lower]) : 0};
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) {
      int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= tokens) break;
      T* out = out_row(token);
      T a = T(acc[i / 2][i % 2] + shifts[0]), b = T(acc[i / 2][2 + i % 2] + shifts[1]);
      out[upper] = gated ? T(gate(float(a), float(b))) : a;
      if (!gated && has_lower) out[lower] = b;
    }
  }
};
