// The product with packed weights, which are decoded in registers, and with the weights of experts.
//
// It walks the inputs in order, so it gives the bits of a plain product with the decoded matrix.
// A block's last four warps copy, and each of the others multiplies 16 rows as in `thin.cuh`.
// A stage is [codes, side words, x] for `depth` blocks of inputs, with rows padded to spread the banks.
#include "decoders.cuh"
#include "experts.cuh"
#include "thin.cuh"

namespace {

constexpr int STAGES = 4, COPIERS = 128, MOST_WARPS = 16;

struct Problem {
  Matrix matrix;
  void* out;
  const void *x, *bias;
  int64_t x_stride;
  int tokens, inputs, outputs, parts;  // two parts if gated; `outputs` is one expert's
  int rows, x_rows, depth;             // in a stage
  SigmoidGate gate;
  const ExpertTile*
      tiles;  // with experts, `tokens` counts choices, and x has a row for each `spread` of them
  const int* order;
  int spread;
};

template <class Decoder>
struct Stage {
  int code_stride, side_stride, x_stride, side, x, bytes;

  __host__ __device__ Stage(const Problem& p) {
    code_stride = (p.depth * Decoder::BYTES | (Decoder::BYTES == 64 ? 64 : 16)),
    side_stride = (p.depth * Decoder::SIDE_WORDS | 1) * 4;
    x_stride = p.depth * BLOCK_INPUTS * 2 + 16;
    side = p.rows * code_stride, x = side + p.rows * side_stride, bytes = x + p.x_rows * x_stride;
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

// Copies `rows` stretches of `length` bytes, a power of two, from `offset` on. Past `end` come zeros.
template <int UNIT, class Source>
DEVICE void copy_rows(char* to, int stride, int rows, int length, int offset, int end, Source source) {
  int copier = threadIdx.x + COPIERS - blockDim.x, units = length / UNIT, shift = 31 - __clz(min(units, 8));
  for (int row = copier >> shift; row < rows; row += COPIERS >> shift) {
    const char* from = reinterpret_cast<const char*>(source(row));
    for (int at = (copier & ((1 << shift) - 1)) * UNIT; at < length; at += UNIT << shift)
      copy_async<UNIT>(to + row * stride + at, from + min(offset + at, end - UNIT), offset + at < end);
  }
}

template <class T, class Decoder>
DEVICE void copy(const Share& share, char* memory, int steps) {
  const Problem& p = share.p;
  const Matrix& m = p.matrix;
  Stage<Decoder> stage(p);
  auto copy_weights = [&](int step) {
    char* to = memory + step % STAGES * stage.bytes;
    int codes = p.depth * Decoder::BYTES, side = p.depth * Decoder::SIDE_WORDS * 4;
    copy_rows<16>(to, stage.code_stride, p.rows, codes, step * codes, m.row_bytes,
                  [&](int row) { return m.codes + share.weight_row(row) * m.row_bytes; });
    if (side)
      copy_rows<4>(to + stage.side, stage.side_stride, p.rows, side, step * side, m.side_words * 4,
                   [&](int row) { return m.side + share.weight_row(row) * m.side_words; });
  };
  auto copy_x = [&](int step) {
    int length = p.depth * BLOCK_INPUTS * 2;
    copy_rows<16>(memory + step % STAGES * stage.bytes + stage.x, stage.x_stride, share.tile.count, length,
                  step * length, p.inputs * 2,
                  [&](int i) { return static_cast<const T*>(p.x) + share.token(i) / p.spread * p.x_stride; });
  };
#pragma unroll 1
  for (int step = 0; step < min(STAGES - 1, steps); step++) copy_weights(step);
  await_previous();
#pragma unroll 1
  for (int step = 0; step < steps + STAGES - 1; step++) {
    if (step >= STAGES - 1) await_copies<STAGES - 2>(), sync_roles();
    if (step >= STAGES - 1 && step < steps) copy_weights(step);
    if (step < steps) copy_x(step);
    if (step == steps) allow_next();
    commit_copies();
  }
}

template <class T, class Decoder, int TOKENS>
DEVICE void multiply(const Share& share, const char* memory, int steps) {
  const Problem& p = share.p;
  Stage<Decoder> stage(p);
  int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
  int64_t weight_rows[2] = {share.weight_row(row), share.weight_row(row + 8)};
  ThinSums<T, TOKENS> sums;
  for (int step = 0; step < steps; step++) {
    const char* at = memory + step % STAGES * stage.bytes;
    int first = step * p.depth, count = min(p.depth, p.matrix.blocks - first);
    auto block = [&](int i, int h) -> Block {
      auto* side = reinterpret_cast<const uint32_t*>(at + stage.side + (row + 8 * h) * stage.side_stride);
      return {p.matrix, at + (row + 8 * h) * stage.code_stride + i * Decoder::BYTES,
              side + i * Decoder::SIDE_WORDS, weight_rows[h], first + i};
    };
    sync_roles();
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      Decoder upper(block(i, 0)), lower(block(i, 1));
      uint32_t x = shared_address(at + stage.x) + i * BLOCK_INPUTS * 2 + lane / 8 * 16;
#pragma unroll
      for (int q = 0; q < 16; q += 4)
        sums.add({upper.pair(q), lower.pair(q), upper.pair(q + 1), lower.pair(q + 1)},
                 {upper.pair(q + 2), lower.pair(q + 2), upper.pair(q + 3), lower.pair(q + 3)},
                 [&](int token) { return x + min(token, share.tile.count - 1) * stage.x_stride + q * 16; });
    }
  }
  auto out_row = [&](int i) { return static_cast<T*>(p.out) + int64_t(share.token(i)) * p.outputs; };
  sums.store(out_row, share.tile.count, share.first_output(threadIdx.x / 32), p.outputs,
             static_cast<const T*>(p.bias), p.parts == 2, p.gate);
}

template <class T, class Decoder, int TOKENS>
__global__ void __launch_bounds__(MOST_WARPS * 32 + COPIERS)
    packed_product(const __grid_constant__ Problem p) {
  extern __shared__ __align__(128) char stages[];
  int first = blockIdx.y * TOKENS, steps = ceil_div(p.matrix.blocks, p.depth);
  if (p.tiles) await_previous();
  Share share = {p, p.tiles ? p.tiles[blockIdx.y] : ExpertTile{0, first, min(TOKENS, p.tokens - first)}};
  if (!share.tile.count) return;
  if (threadIdx.x < 2 * p.rows) multiply<T, Decoder, TOKENS>(share, stages, steps);
  else copy<T, Decoder>(share, stages, steps);
}

// The deepest stages that fit, with as many rows as keep every multiprocessor at work.
template <class Decoder>
int choose_stage(Problem& p, int tiles_down) {
  int row_tiles = ceil_div(p.outputs * p.parts, 16), budget = (runs_hopper_code() ? 112 : 99) * 1024;
  p.rows =
      16 * std::min(ceil_div(row_tiles * tiles_down, multiprocessors()), std::min(row_tiles, MOST_WARPS));
  for (p.depth = 16;
       STAGES * Stage<Decoder>(p).bytes > budget || (p.depth > 1 && p.depth * 2 > p.matrix.blocks);)
    p.depth > 1 ? p.depth /= 2 : p.rows = round_up(p.rows / 2, 16);
  return STAGES * Stage<Decoder>(p).bytes;
}

void packed_linear(Tensor out, Tensor x, int coding, Tensor codes, OptionalTensor side,
                   OptionalTensor of_rows, OptionalTensor tables, OptionalTensor bias, bool gated,
                   int activation, int tile_tokens, OptionalTensor tiles, OptionalTensor order) {
  REQUIRE(x.stride(1) == 1 && x.stride(0) % 8 == 0);
  int tokens = out.size(0),
      tiles_down = tiles.has_value() ? tiles.value().size(0) : ceil_div(tokens, tile_tokens);
  Problem p = {.matrix = matrix_of(codes, side, of_rows, tables, x.size(1)),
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
    with_decoder<T>(coding, p.matrix, [&]<class Decoder>(Decoder*) {
      int bytes = choose_stage<Decoder>(p, tiles_down);
      Launch how = {.grid = dim3(ceil_div(p.outputs * p.parts, p.rows), tiles_down),
                    .block = 2 * p.rows + COPIERS,
                    .shared_bytes = bytes,
                    .early = true};
      with_constant<8, 32>(tile_tokens, [&](auto n) { launch(packed_product<T, Decoder, n>, x, how, p); });
    });
  });
}

}  // namespace

EXPORT(packed_linear);
