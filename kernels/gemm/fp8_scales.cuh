// The scales of an FP8 GEMM. An accumulator is multiplied by its token's scale and by its weight row's.
//
// Where each block of 128 inputs has a scale of its own, the weights' are ratios, [rows / RATIO_ROWS,
// blocks]: each block's scale over the next one's, and the last as it is. Rescaling by these needs no second
// accumulator, so the tiles stay as large.
#pragma once

#include "gemm/pipeline.cuh"

constexpr int RATIO_ROWS = 32;

struct Scales {
  const float *tokens, *weights;
  int64_t token_stride;
  int blocks;

  Scales() = default;
  Scales(Tensor x, int inputs, Tensor of_weights)
      : tokens(data<float>(x) + inputs / 4),
        weights(data<float>(of_weights)),
        token_stride(x.stride(0) / 4),
        blocks(of_weights.view->ndim == 2 ? of_weights.size(1) : 0) {}

  // These count from the tile's first, and give the matrix's last for any past it.
  DEVICE float of_token(const Gemm& p, Tile tile, int token) const {
    return tokens[min(tile.token + token, p.tokens - 1) * token_stride];
  }
  DEVICE float of_row(const Gemm& p, Tile tile, int row) const { return weights[row_index(p, tile, row)]; }
  DEVICE const float* ratios(const Gemm& p, Tile tile, int row) const {
    return weights + row_index(p, tile, row) / RATIO_ROWS * blocks;
  }

  // The first rescaling would else wait for the memory. Call it before the PDL wait.
  DEVICE void prefetch_ratios(const Gemm& p, Tile tile) const {
    const float* end = ratios(p, tile, p.block_n - 1) + blocks;
    for (const float* at = ratios(p, tile, 0) + threadIdx.x % 32 * 8; at < end; at += 32 * 8) prefetch(at);
  }

 private:
  DEVICE static int row_index(const Gemm& p, Tile tile, int row) {
    return tile.expert * p.outputs + min(tile.output + row, p.outputs - 1);
  }
};
