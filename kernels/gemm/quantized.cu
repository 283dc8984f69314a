// The product with packed weights, which are decoded in registers, and with the weights of experts.
//
// It walks the inputs in order, so it gives the bits of a plain product with the decoded matrix.
// A warp copies and multiplies its own 16 rows, as in `gemm/small_m.cuh`, and the block's last four copy x.
// A stage is [codes, side words, x] for `k_chunks` blocks of inputs. The first two are [block, row].
#include "gemm/dequantizers.cuh"
#include "gemm/small_m.cuh"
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
  const ExpertTile*
      tiles;  // with experts, `tokens` counts choices, and x has a row for each `spread` of them
  const int* order;
  int spread;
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
struct Share {
  const Problem& p;
  ExpertTile tile;

  DEVICE int token(int i) const { return p.order ? p.order[tile.first + i] : tile.first + i; }
  DEVICE int first_output(int warp) const { return (blockIdx.x * p.rows + warp * 16) >> (p.parts - 1); }
  DEVICE int64_t weight_row(int row) const {
    int output = min(first_output(row / 16) + (p.parts == 2 ? row % 8 : row % 16), p.outputs - 1);
    return int64_t(tile.expert * p.parts + (p.parts == 2 && row % 16 >= 8)) * p.outputs + output;
  }
};

template <class T, class Dequantizer, int TOKENS>
DEVICE void copy_x(const Share& share, char* memory, int steps) {
  constexpr int EACH = COPIERS / TOKENS;  // threads for a token
  const Problem& p = share.p;
  Stage<Dequantizer> stage(p);
  int copier = threadIdx.x - 2 * p.rows, i = copier / EACH, length = p.k_chunks * QUANT_BLOCK_K;
  bool copies = i < share.tile.count;
  const T* from = static_cast<const T*>(p.x) + (copies ? share.token(i) / p.spread * p.x_stride : 0);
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

// The two rows that a lane's quad copies and decodes.
template <class Dequantizer>
struct Rows {
  const Problem& p;
  Stage<Dequantizer> stage;
  char* memory;
  int first = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  int64_t in_matrix[2];

  DEVICE Rows(const Share& share, char* memory)
      : p(share.p),
        stage(p),
        memory(memory),
        in_matrix{share.weight_row(first), share.weight_row(first + 8)} {}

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
DEVICE void consume(const Share& share, char* memory, int steps) {
  const Problem& p = share.p;
  Rows<Dequantizer> rows(share, memory);
  SmallMAccumulator<T, TOKENS> acc;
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
      // Read ahead, so that the chain of products does not wait for shared memory.
      Dequantizer next_upper(rows.block(step, min(i, count - 1), 0)),
          next_lower(rows.block(step, min(i, count - 1), 1));
#pragma unroll
      for (int q = 0; q < 16; q += 4)
        acc.add({upper.pair(q), lower.pair(q), upper.pair(q + 1), lower.pair(q + 1)},
                {upper.pair(q + 2), lower.pair(q + 2), upper.pair(q + 3), lower.pair(q + 3)}, [&](int token) {
                  return x + min(token, share.tile.count - 1) * rows.stage.x_stride + q * 16;
                });
      upper = next_upper, lower = next_lower;
    }
  }
  auto out_row = [&](int i) { return static_cast<T*>(p.out) + int64_t(share.token(i)) * p.outputs; };
  acc.store(out_row, share.tile.count, share.first_output(threadIdx.x / 32), p.outputs,
            static_cast<const T*>(p.bias), p.parts == 2, p.gate);
}

template <class T, class Dequantizer, int TOKENS>
__global__ void __launch_bounds__(MAX_WARPS * 32 + COPIERS, 1)
    quantized_gemm(const __grid_constant__ Problem p) {
  extern __shared__ __align__(128) char stages[];
  int first = blockIdx.y * TOKENS, steps = ceil_div(p.matrix.blocks, p.k_chunks);
  if (p.tiles) pdl_wait();
  Share share = {p, p.tiles ? p.tiles[blockIdx.y] : ExpertTile{0, first, min(TOKENS, p.tokens - first)}};
  if (!share.tile.count) return;
  if (threadIdx.x < 2 * p.rows) consume<T, Dequantizer, TOKENS>(share, stages, steps);
  else copy_x<T, Dequantizer, TOKENS>(share, stages, steps);
}

// The deepest stages that fit, with as many rows as keep every multiprocessor at work.
template <class Dequantizer>
int choose_stage(Problem& p, int m_tiles) {
  int row_tiles = ceil_div(p.outputs * p.parts, 16), processors = num_sms();
  // In one round if that can be, and then with all of shared memory; else two blocks share it.
  int warps = ceil_div(row_tiles, std::max(processors / m_tiles, 1));
  bool one_round = warps <= MAX_WARPS && m_tiles <= processors;
  int budget = (!runs_hopper_code() ? 99 : one_round ? 200 : 112) * 1024;
  p.rows = 16 * (one_round ? warps : std::min(row_tiles, p.x_rows > 8 ? MAX_WARPS : 4));
  for (p.k_chunks = 16;
       STAGES * Stage<Dequantizer>(p).bytes > budget || (p.k_chunks > 1 && p.k_chunks * 4 > p.matrix.blocks);)
    p.k_chunks > 1 ? p.k_chunks /= 2 : p.rows = round_up(p.rows / 2, 16);
  return STAGES * Stage<Dequantizer>(p).bytes;
}

void quantized_linear(Tensor out, Tensor x, int format, Tensor qweight, OptionalTensor scales_zeros,
                      OptionalTensor per_row, OptionalTensor tables, OptionalTensor bias, bool gated,
                      int activation, int tile_tokens, OptionalTensor tiles, OptionalTensor order) {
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
               .tiles = data<ExpertTile>(tiles),
               .order = data<int>(order),
               .spread = tokens / int(x.size(0))};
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
