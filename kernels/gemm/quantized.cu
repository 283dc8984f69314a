// GEMM with quantized or grouped weights for every GPU and shape. It walks K in order, so it gives
// the bits of a plain GEMM with the dequantized matrix.
//
// Tiles:  8 or 32 tokens by up to 256 weight rows, one for each block.
// Stages: four, by cp.async, of `k_chunks` blocks of K: qweight and scales as [block, row], then x.
// Warps:  one for each 16 weight rows, which it copies and multiplies; the last four copy x.
#include "gemm/dequantizers.cuh"
#include "gemm/swapped_mma.cuh"
#include "moe/experts.cuh"

namespace {

constexpr int STAGES = 4, COPIERS = 128, MAX_WARPS = 16;

struct Problem {
  Matrix matrix;
  void* out;
  const void *x, *bias;
  int64_t x_stride;
  int tokens, inputs, outputs, parts;  // two parts if gated; `outputs` is one expert's
  int rows, x_rows, k_chunks;          // in a stage
  SigmoidGate gate;
  const ExpertTile* tiles;  // null unless the GEMM is grouped
};

template <class Dequantizer>
struct Stage {
  static constexpr int CELL =
      Dequantizer::BYTES + (Dequantizer::BYTES > 64 ? 16 : 0);  // padding spreads the banks
  int x_stride, scales_zeros, x, bytes;

  __host__ __device__ Stage(const Problem& p) {
    x_stride = p.k_chunks * QUANT_BLOCK_K * 2 + 16;
    scales_zeros = p.k_chunks * p.rows * CELL,
    x = scales_zeros + p.k_chunks * p.rows * Dequantizer::SCALE_WORDS * 4;
    bytes = x + p.x_rows * x_stride;
  }
};

// The tokens and the weight rows of one block.
struct BlockTile {
  const Problem& p;
  ExpertTile tile;

  DEVICE int token(int i) const { return tile.first + i; }
  DEVICE int first_output(int warp) const { return (blockIdx.x * p.rows + warp * 16) >> (p.parts - 1); }
  DEVICE int64_t weight_row(int row) const {
    int output = min(first_output(row / 16) + (p.parts == 2 ? row % 8 : row % 16), p.outputs - 1);
    return int64_t(tile.expert * p.parts + (p.parts == 2 && row % 16 >= 8)) * p.outputs + output;
  }
};

template <class T, class Dequantizer, int TOKENS>
DEVICE void copy_x(const BlockTile& own, char* memory, int steps) {
  constexpr int EACH = COPIERS / TOKENS;  // threads for a token
  const Problem& p = own.p;
  Stage<Dequantizer> stage(p);
  int copier = threadIdx.x - 2 * p.rows, i = copier / EACH, length = p.k_chunks * QUANT_BLOCK_K;
  bool copies = i < own.tile.count;
  const T* from = static_cast<const T*>(p.x) + (copies ? own.token(i) * p.x_stride : 0);
  pdl_wait();
#pragma unroll 1
  for (int step = 0; step < steps + STAGES - 1; step++, from += length) {
    if (step >= STAGES - 1) cp_async_wait<STAGES - 2>(), block_barrier();
    if (step == steps) pdl_launch_dependents();
    T* to = reinterpret_cast<T*>(memory + step % STAGES * stage.bytes + stage.x + i * stage.x_stride);
    int left = p.inputs - step * length;
    if (copies && step < steps)
#pragma unroll 8
      for (int at = copier % EACH * 8; at < length; at += EACH * 8) cp_async(to + at, from + at, at < left);
    cp_async_commit();
  }
}

// The two rows that a lane's quad copies and dequantizes.
template <class Dequantizer>
struct Rows {
  const Problem& p;
  Stage<Dequantizer> stage;
  char* memory;
  int first = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  int64_t in_matrix[2];

  DEVICE Rows(const BlockTile& own, char* memory)
      : p(own.p), stage(p), memory(memory), in_matrix{own.weight_row(first), own.weight_row(first + 8)} {}

  DEVICE Block block(int step, int i, int h) const {
    char* at = memory + step % STAGES * stage.bytes;
    int cell = i * p.rows + first + 8 * h;
    return {p.matrix, at + cell * stage.CELL,
            reinterpret_cast<uint32_t*>(at + stage.scales_zeros) + cell * Dequantizer::SCALE_WORDS,
            in_matrix[h], step * p.k_chunks + i};
  }

  DEVICE void copy(int step) const {
    const Matrix& m = p.matrix;
    int lane = threadIdx.x % 4, count = min(p.k_chunks, m.blocks - step * p.k_chunks);
#pragma unroll
    for (int h = 0; h < 2; h++) {
      Block to = block(step, 0, h);
      int offset = to.index * Dequantizer::BYTES + lane * 16;
      const char* qweight = m.qweight + in_matrix[h] * m.row_bytes + offset;
#pragma unroll 2
      for (int i = 0; i < count; i++)
#pragma unroll
        for (int at = 0; at < Dequantizer::BYTES; at += 64)
          if (lane * 16 < Dequantizer::BYTES)
            cp_async(const_cast<char*>(to.qweight) + i * p.rows * stage.CELL + at + lane * 16,
                     qweight + i * Dequantizer::BYTES + at,
                     offset + i * Dequantizer::BYTES + at < m.row_bytes);
      if constexpr (constexpr int WORDS = Dequantizer::SCALE_WORDS; WORDS > 0) {
        const uint32_t* scales_zeros = m.scales_zeros + in_matrix[h] * m.scale_words + to.index * WORDS;
#pragma unroll 1
        for (int word = lane; word < count * WORDS; word += 4)
          cp_async<4>(const_cast<uint32_t*>(to.scales_zeros) + word / WORDS * p.rows * WORDS + word % WORDS,
                      scales_zeros + word, true);
      }
    }
    cp_async_commit();
  }
};

template <class T, class Dequantizer, int TOKENS>
DEVICE void consume(const BlockTile& own, char* memory, int steps) {
  const Problem& p = own.p;
  Rows<Dequantizer> rows(own, memory);
  SwappedMma<T, TOKENS> acc;
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; step++) {
    __syncwarp();
    rows.copy(step + STAGES - 1);
    if (step < 0) continue;
    cp_async_wait<STAGES - 1>(), block_barrier();
    uint32_t x =
        shared_address(memory) + step % STAGES * rows.stage.bytes + rows.stage.x + threadIdx.x % 32 / 8 * 16;
    int count = min(p.k_chunks, p.matrix.blocks - step * p.k_chunks);
    Dequantizer upper(rows.block(step, 0, 0)), lower(rows.block(step, 0, 1));
#pragma unroll 1
    for (int i = 1; i <= count; i++, x += QUANT_BLOCK_K * 2) {
      // Read ahead, so that the chain of MMAs does not wait for shared memory.
      Dequantizer next_upper(rows.block(step, min(i, count - 1), 0)),
          next_lower(rows.block(step, min(i, count - 1), 1));
#pragma unroll
      for (int q = 0; q < 16; q += 4)
        acc.add({upper.pair(q), lower.pair(q), upper.pair(q + 1), lower.pair(q + 1)},
                {upper.pair(q + 2), lower.pair(q + 2), upper.pair(q + 3), lower.pair(q + 3)},
                [&](int token) { return x + min(token, own.tile.count - 1) * rows.stage.x_stride + q * 16; });
      upper = next_upper, lower = next_lower;
    }
  }
  auto out_row = [&](int i) { return static_cast<T*>(p.out) + int64_t(own.token(i)) * p.outputs; };
  apply_output_scale<Dequantizer>(acc.acc);
  acc.store(out_row, own.tile.count, own.first_output(threadIdx.x / 32), p.outputs,
            expert_bias<T>(p.bias, own.tile.expert, p.parts * p.outputs), p.parts == 2, p.gate);
}

template <class T, class Dequantizer, int TOKENS>
__global__ void __launch_bounds__(MAX_WARPS * 32 + COPIERS, 1)
    quantized_gemm(const __grid_constant__ Problem p) {
  extern __shared__ __align__(128) char stages[];
  int first = blockIdx.y * TOKENS, steps = ceil_div(p.matrix.blocks, p.k_chunks);
  if (p.tiles) pdl_wait();
  BlockTile own = {p, {0, first, min(TOKENS, p.tokens - first), 0}};
  if (p.tiles) own.tile = ExpertTile::load(p.tiles + blockIdx.y);
  if (!own.tile.count) return;
  if (threadIdx.x < 2 * p.rows) consume<T, Dequantizer, TOKENS>(own, stages, steps);
  else copy_x<T, Dequantizer, TOKENS>(own, stages, steps);
}

// The deepest stages that fit, with as many rows as keep every SM at work.
template <class Dequantizer>
int choose_stage(Problem& p, int m_tiles) {
  int row_tiles = ceil_div(p.outputs * p.parts, 16), sms = num_sms();
  // In one round if that can be, and then with all of shared memory; else two blocks share it.
  int warps = ceil_div(row_tiles, std::max(sms / m_tiles, 1));
  bool one_round = warps <= MAX_WARPS && m_tiles <= sms;
  int budget = (!runs_hopper_code() ? 99 : one_round ? 200 : 112) * 1024;
  p.rows = 16 * (one_round ? warps : std::min(row_tiles, p.x_rows > 8 ? MAX_WARPS : 4));
  for (p.k_chunks = 16;
       STAGES * Stage<Dequantizer>(p).bytes > budget || (p.k_chunks > 1 && p.k_chunks * 4 > p.matrix.blocks);)
    p.k_chunks > 1 ? p.k_chunks /= 2 : p.rows = round_up(p.rows / 2, 16);
  return STAGES * Stage<Dequantizer>(p).bytes;
}

void quantized_linear(Tensor out, Tensor x, int format, Tensor qweight, OptionalTensor scales_zeros,
                      OptionalTensor per_row, OptionalTensor tables, OptionalTensor bias, bool gated,
                      int activation, int tile_tokens, OptionalTensor tiles) {
  REQUIRE(x.stride(1) == 1 && x.stride(0) % 8 == 0);
  int tokens = out.size(0),
      m_tiles = tiles.has_value() ? tiles.value().size(0) : ceil_div(tokens, tile_tokens);
  Problem p = {.matrix = matrix_of(qweight, scales_zeros, per_row, tables, x.size(1)),
               .out = data(out),
               .x = data(x),
               .bias = data(bias),
               .x_stride = x.stride(0),
               .tokens = tokens,
               .inputs = int(x.size(1)),
               .outputs = int(out.size(1)),
               .parts = gated ? 2 : 1,
               .x_rows = std::min<int>(x.size(0), tile_tokens),
               .gate = SigmoidGate::of(activation),
               .tiles = data<ExpertTile>(tiles)};
  with_half_type(x, [&]<class T>(T) {
    with_dequantizer<T>(format, p.matrix, [&]<class Dequantizer>(Dequantizer*) {
      int bytes = choose_stage<Dequantizer>(p, m_tiles);
      Launch how = {.grid = dim3(ceil_div(p.outputs * p.parts, p.rows), m_tiles),
                    .block = 2 * p.rows + COPIERS,
                    .shared_bytes = bytes,
                    .pdl = true};
      with_constant<8, 32>(tile_tokens,
                           [&](auto n) { launch(quantized_gemm<T, Dequantizer, n>, x, how, p); });
    });
  });
}

}  // namespace

EXPORT(quantized_linear);
