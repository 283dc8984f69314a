// Decodes a whole packed matrix, for a product with many tokens. A quad takes one block of one row.
#include "gemm/dequantizers.cuh"
#include "common/mma.cuh"

namespace {

constexpr int THREADS = 256;

template <class T, class Decoder>
__global__ void unpack_blocks(T* out, const __grid_constant__ Matrix matrix, int rows, int inputs) {
  int quad = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / 4, index = quad % matrix.blocks;
  int64_t row = min(quad / matrix.blocks, rows - 1);
  Decoder decoder({matrix, matrix.codes + row * matrix.row_bytes + index * Decoder::BYTES,
                   matrix.side + row * matrix.side_words + index * Decoder::SIDE_WORDS, row, index});
#pragma unroll
  for (int p = 0; p < 16; p += 2)
    store_blocks(out + row * inputs, index * BLOCK_INPUTS + 8 * p, quad / matrix.blocks < rows ? inputs : 0,
                 decoder.pair(p), decoder.pair(p + 1));
}

void unpack_matrix(Tensor out, int coding, Tensor codes, OptionalTensor side, OptionalTensor of_rows,
                   OptionalTensor tables) {
  Matrix matrix = matrix_of(codes, side, of_rows, tables, out.size(1));
  Launch how = {.grid = ceil_div(out.size(0) * matrix.blocks * 4, THREADS), .block = THREADS};
  with_half_type(out, [&]<class T>(T) {
    with_decoder<T>(coding, matrix, [&]<class Decoder>(Decoder*) {
      launch(unpack_blocks<T, Decoder>, out, how, data<T>(out), matrix, out.size(0), out.size(1));
    });
  });
}

}  // namespace

EXPORT(unpack_matrix);
