// Dequantizes a whole matrix, for a GEMM with many tokens. A quad takes one block of one row.
#include "common/mma.cuh"
#include "gemm/dequantizers.cuh"

namespace {

constexpr int THREADS = 256;

template <class T, class Dequantizer>
__global__ void dequantize_blocks(T* out, const __grid_constant__ Matrix matrix, int rows, int inputs) {
  int quad = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / 4, index = quad % matrix.blocks;
  int64_t row = min(quad / matrix.blocks, rows - 1);
  Dequantizer dequantizer({matrix, matrix.qweight + row * matrix.row_bytes + index * Dequantizer::BYTES,
                           matrix.scales_zeros + row * matrix.scale_words + index * Dequantizer::SCALE_WORDS,
                           row, index});
  auto pair = [&](int p) {
    if constexpr (!requires { Dequantizer::OUTPUT_SCALE; }) return dequantizer.pair(p);
    float2 two = unpack<T>(dequantizer.pair(p));
    apply_output_scale<Dequantizer>(two.x), apply_output_scale<Dequantizer>(two.y);
    return pack<T>(two.x, two.y);
  };
#pragma unroll
  for (int p = 0; p < 16; p += 2)
    store_fragments(out + row * inputs, index * QUANT_BLOCK_K + 8 * p,
                    quad / matrix.blocks < rows ? inputs : 0, pair(p), pair(p + 1));
}

void dequantize(Tensor out, int format, Tensor qweight, OptionalTensor scales_zeros, OptionalTensor per_row,
                OptionalTensor tables) {
  Matrix matrix = matrix_of(qweight, scales_zeros, per_row, tables, out.size(1));
  Launch how = {.grid = ceil_div(out.size(0) * matrix.blocks * 4, THREADS), .block = THREADS};
  with_half_type(out, [&]<class T>(T) {
    with_dequantizer<T>(format, matrix, [&]<class Dequantizer>(Dequantizer*) {
      launch(dequantize_blocks<T, Dequantizer>, out, how, data<T>(out), matrix, out.size(0), out.size(1));
    });
  });
}

}  // namespace

EXPORT(dequantize);
