// RMSNorm and LayerNorm, fused with the sum over ranks, the residual and FP8 quantization.
// A block keeps one row in registers.
#include "distributed/all_reduce.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int PIECES = 2;  // of eight numbers, for each thread

struct Shape {
  int size;
  int64_t x_stride, out_stride;
  float fp8_scale;  // negative if the result is not quantized; 0 for a scale of each row's own
};

template <class T, bool SUMMED>
__global__ void __launch_bounds__(1024)
    normalize_rows(void* out, const T* x, T* residual, const T* weight, const T* bias, Shape shape, float eps,
                   bool centered, float weight_offset, const __grid_constant__ AllReduce sum) {
  pdl_launch_dependents();
  int size = shape.size, token = blockIdx.x;
  auto each_piece = [&](auto body) {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
      if (int at = (piece * blockDim.x + threadIdx.x) * 8; at < size) body(piece, at);
  };
  Vec8<T> row[PIECES], weights[PIECES], earlier[PIECES];
  each_piece([&](int p, int at) { weights[p] = Vec8<T>::load(weight + at); });
  pdl_wait();

  each_piece([&](int p, int at) {
    row[p] = Vec8<T>::load(x + token * shape.x_stride + at);
    if (residual) earlier[p] = Vec8<T>::load(residual + int64_t(token) * size + at);
  });
  if constexpr (SUMMED) sum(row, each_piece);
  if (residual)
    each_piece([&](int p, int at) {
      for (int i = 0; i < 8; i++) row[p].set(i, row[p][i] + earlier[p][i]);
      row[p].store(residual + int64_t(token) * size + at);
    });

  float mean = 0, squares = 0;
  if (centered) {
    each_piece([&](int p, int) {
      for (int i = 0; i < 8; i++) mean += row[p][i];
    });
    mean = block_sum(mean) / size;
  }
  each_piece([&](int p, int) {
    for (int i = 0; i < 8; i++) squares += (row[p][i] - mean) * (row[p][i] - mean);
  });
  float scale = rsqrtf(block_sum(squares) / size + eps);

  each_piece([&](int p, int at) {
    Vec8<T> shift = bias ? Vec8<T>::load(bias + at) : Vec8<T>{};
    for (int i = 0; i < 8; i++)
      row[p].set(i, (row[p][i] - mean) * scale * (weights[p][i] + weight_offset) + shift[i]);
    if (shape.fp8_scale < 0) row[p].store(static_cast<T*>(out) + token * shape.out_stride + at);
  });
  if (shape.fp8_scale < 0) return;

  uint8_t* bytes = static_cast<uint8_t*>(out) + token * shape.out_stride;
  float amax = 0;
  each_piece([&](int p, int) { amax = abs_max(row[p], amax); });
  float fp8_scale = choose_scale(bytes, size, shape.fp8_scale, amax);
  each_piece([&](int p, int at) { store_fp8(bytes + at, row[p], fp8_scale); });
}

// x and out are [tokens, size], and may be the same.
void normalize(Tensor out, Tensor x, OptionalTensor residual, Tensor weight, OptionalTensor bias, double eps,
               bool centered, double weight_offset, double fp8_scale, OptionalTensor peers) {
  int size = x.size(1);
  REQUIRE(size % 8 == 0 && size <= 1024 * 8 * PIECES) << "A norm has size " << size << ".";
  Shape shape = {size, x.stride(0), out.stride(0), float(fp8_scale)};
  Launch how = {.grid = x.size(0), .block = round_up(ceil_div(size, 8 * PIECES), 32), .pdl = true};
  with_half_type(x, [&]<class T>(T) {
    launch(peers ? normalize_rows<T, true> : normalize_rows<T, false>, x, how, data(out), data<T>(x),
           data<T>(residual), data<T>(weight), data<T>(bias), shape, eps, centered, weight_offset,
           {peers, x});
  });
}

}  // namespace

EXPORT(normalize);
