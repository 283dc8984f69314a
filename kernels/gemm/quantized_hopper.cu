// The product of a few tokens with packed weights, fed by Hopper's bulk copies.
//
// A warp decodes and multiplies 16 rows, as in `gemm/small_m.cuh`. A narrow matrix has too few of those to keep
// the card busy, so the blocks of a cluster may take a split of the inputs each, and add up at the end.
// Shared memory holds a ring of stages, the sums that others send, and the side words of the whole split.
// A stage is x, as in `gemm/pipeline.cuh`, and then codes, [block of inputs, row].
#include "gemm/dequantizers.cuh"
#include "common/tma.cuh"
#include "gemm/small_m.cuh"

namespace {

constexpr int MOST_WARPS = 16;

template <class Decoder, int TOKENS>
struct Problem {
  static constexpr int DEPTH = Decoder::BYTES <= 64 ? 2 : 1;  // blocks of inputs in a stage
  static constexpr int X_BYTES = DEPTH * TOKENS * BLOCK_INPUTS * 2;

  CUtensorMap x, codes;
  Matrix matrix;
  void* out;
  const void* bias;
  int tokens, outputs, parts;  // two parts if gated
  int splits, blocks;          // of inputs, in a split
  int rows, stages;
  SigmoidGate gate;

  __host__ __device__ int stage_bytes() const { return X_BYTES + DEPTH * rows * Decoder::BYTES; }
  __host__ __device__ int side_stride() const {
    return blocks * Decoder::SIDE_WORDS | 1;
  }  // odd, for the banks
  __host__ __device__ int side_bytes() const { return rows * side_stride() * 4; }
  __host__ __device__ int sums_bytes() const {
    return splits > 1 ? round_up(rows, 16 * splits) * TOKENS * 4 : 0;
  }
  DEVICE uint32_t stage_at(int stage) const { return aligned_shared_memory() + stage * stage_bytes(); }
  DEVICE uint32_t sums_at() const { return stage_at(stages); }

  DEVICE int split() const { return blockIdx.x & (splits - 1); }
  DEVICE int first_output() const { return blockIdx.x / splits * (rows / parts); }
  DEVICE int first_token() const { return blockIdx.y * TOKENS; }

  // A gated block's rows are its gates and then its ups.
  DEVICE int row(int quad, int h) const {
    return threadIdx.x / 32 * (16 / parts) + quad + h * (parts == 2 ? rows / 2 : 8);
  }
  DEVICE int64_t row_in_matrix(int quad, int h) const {
    bool gated = parts == 2;
    return (gated ? h * outputs : 0) + min(first_output() + row(quad, gated ? 0 : h), outputs - 1);
  }
};

template <class T>
DEVICE T* generic(uint32_t shared) {
  return static_cast<T*>(__cvta_shared_to_generic(shared));
}

// The first codes are read while the kernel before still runs.
template <class Decoder, int TOKENS>
DEVICE void feed(const Problem<Decoder, TOKENS>& p, Ring ring) {
  int first = p.split() * p.blocks, end = first + p.blocks, lead_end = min(first + p.stages * p.DEPTH, end);
  auto copy_codes = [&](int block, const Ring& at) {
    at.await_empty();
    at.expect(p.stage_bytes());
    copy_box(p.stage_at(at.stage) + p.X_BYTES, p.codes, {p.first_output(), 0, block}, at.full(),
             gridDim.y == 1 ? READ_ONCE : READ_AGAIN);
  };
  prefetch_map(p.x);
  Ring ahead = ring;
#pragma unroll 1
  for (int block = first; block < lead_end; block += p.DEPTH, ahead.next()) copy_codes(block, ahead);
  await_previous();
  allow_next();
#pragma unroll 1
  for (int block = first; block < end; block += p.DEPTH, ring.next()) {
    if (block >= lead_end) copy_codes(block, ring);
    copy_box(p.stage_at(ring.stage), p.x, {p.first_token(), 0, 2 * block}, ring.full(), READ_AGAIN);
  }
}

template <class Decoder, int TOKENS>
DEVICE void fetch_side_words(const Problem<Decoder, TOKENS>& p) {
  uint32_t* side = generic<uint32_t>(p.sums_at() + p.sums_bytes());
  int words = p.blocks * Decoder::SIDE_WORDS;
#pragma unroll 1
  for (int word = threadIdx.x % 32; word < words; word += 32)
#pragma unroll 4
    for (int i = 0; i < 16; i++)
      copy_async<4>(
          side + p.row(i / 2, i % 2) * p.side_stride() + word,
          p.matrix.side + p.row_in_matrix(i / 2, i % 2) * p.matrix.side_words + p.split() * words + word,
          true);
  commit_copies();
}

template <class T, class Decoder, int TOKENS>
DEVICE void multiply(const Problem<Decoder, TOKENS>& p, Ring ring, ThinSums<T, TOKENS>& sums) {
  int lane = threadIdx.x % 32, rows[2] = {p.row(lane / 4, 0), p.row(lane / 4, 1)};
  int64_t in_matrix[2] = {p.row_in_matrix(lane / 4, 0), p.row_in_matrix(lane / 4, 1)};
  uint32_t* side = generic<uint32_t>(p.sums_at() + p.sums_bytes());
  await_copies<0>(), __syncwarp();
#pragma unroll 1
  for (int done = 0; done < p.blocks; done += p.DEPTH, ring.next()) {
    uint32_t x = p.stage_at(ring.stage);
    auto decoder = [&](int i, int h) -> Decoder {
      return Block{p.matrix, generic<char>(x + p.X_BYTES + (i * p.rows + rows[h]) * Decoder::BYTES),
                   side + rows[h] * p.side_stride() + (done + i) * Decoder::SIDE_WORDS, in_matrix[h],
                   p.split() * p.blocks + done + i};
    };
    auto add = [&](int i, const Decoder& upper, const Decoder& lower) {
#pragma unroll
      for (int q = 0; q < 16; q += 4)
        sums.add({upper.pair(q), lower.pair(q), upper.pair(q + 1), lower.pair(q + 1)},
                 {upper.pair(q + 2), lower.pair(q + 2), upper.pair(q + 3), lower.pair(q + 3)},
                 [&](int token) {
                   return x + ((2 * i + q / 8) * TOKENS + token) * 128 + ((q % 8 + lane / 8) ^ lane % 8) * 16;
                 });
    };
    ring.await_full();
    if (p.DEPTH == 2 && done + 1 < p.blocks) {
      Decoder both[2][2] = {{decoder(0, 0), decoder(0, 1)}, {decoder(1, 0), decoder(1, 1)}};
      add(0, both[0][0], both[0][1]), add(1, both[1][0], both[1][1]);
    } else {
      add(0, decoder(0, 0), decoder(0, 1));
    }
    ring.release();
  }
}

// Adds up the like warps of a cluster's blocks, from first to last.
// Each block takes some of the warps, and this says whether ours has a total. `mail` counts what it is sent.
template <class T, int TOKENS>
DEVICE bool join(ThinSums<T, TOKENS>& own, uint32_t room, Ring mail, int split, int splits) {
  int warp = threadIdx.x / 32, taker = warp & (splits - 1);
  auto place = [&](int from, int i) {
    return room + (((warp - taker + from) * (TOKENS / 8) + i) * 32 + threadIdx.x % 32) * 16;
  };
#pragma unroll
  for (int i = 0; i < TOKENS / 8; i++) send_to_block(taker, place(split, i), own.sums[i], mail.full());
  if (taker != split) return false;
  mail.await_full();
  own = {};
#pragma unroll 1
  for (int from = 0; from < splits; from++)
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) {
      float4 part = *generic<float4>(place(from, i));
      own.sums[i][0] += part.x, own.sums[i][1] += part.y, own.sums[i][2] += part.z, own.sums[i][3] += part.w;
    }
  return true;
}

template <class T, class Decoder, int TOKENS>
__global__ void __launch_bounds__(MOST_WARPS * 32 + 32, 1)
    fed_product(const __grid_constant__ Problem<Decoder, TOKENS> p) {
  __shared__ Ring::Barriers barriers[2];
  Ring ring = {shared_address(barriers[0]), p.stages}, mail = {shared_address(barriers[1]), 1};
  int warps = p.rows / 16, feeder = 32 * warps;
  if (threadIdx.x == feeder) prefetch_map(p.codes);
  ring.set_up(warps), mail.set_up(1);
  if (threadIdx.x == 0) mail.expect(round_up(warps - p.split(), p.splits) * 16 * TOKENS * 4);
  if (p.splits > 1) reach_cluster();
  if (threadIdx.x < feeder) fetch_side_words(p);  // first, or they would queue behind all the codes
  __syncthreads();
  if (threadIdx.x == feeder) feed(p, ring);
  if (p.splits > 1) await_cluster();  // nobody may write to a block that has not begun
  if (threadIdx.x >= feeder) return;

  ThinSums<T, TOKENS> sums;
  T* out = static_cast<T*>(p.out) + int64_t(p.first_token()) * p.outputs;
  uint32_t room = p.sums_at();
  int first = p.first_output() + p.row(0, 0);
  multiply(p, ring, sums);
  if (p.splits == 1 || join(sums, room, mail, p.split(), p.splits))
    sums.store([&](int token) { return out + token * p.outputs; }, p.tokens - p.first_token(), first,
               p.outputs, static_cast<const T*>(p.bias), p.parts == 2, p.gate);
}

// A block takes as few rows as let all run in one round. It takes most of shared memory even if it needs
// less, since small blocks that start early would crowd onto the few multiprocessors that are free.
template <class T, class Decoder, int TOKENS>
void launch_fed(Problem<Decoder, TOKENS> p, Tensor x) {
  constexpr int SHARED_BYTES = 160 * 1024;
  // With the fewest tokens a longer ring measures slower.
  constexpr int MOST_STAGES = TOKENS == 8 ? 4 : Ring::MOST_STAGES;
  int tiles_down = ceil_div(p.tokens, TOKENS), row_tiles = ceil_div(p.outputs * p.parts, 16);
  // A cluster lies within one group of multiprocessors, and groups are not multiples of four.
  int processors = p.splits > 2 ? multiprocessors() * 7 / 8 : multiprocessors();
  int across = std::max(processors / (p.splits * tiles_down), 1);
  int rounds = ceil_div(row_tiles, across * MOST_WARPS);
  p.rows = 16 * ceil_div(row_tiles, across * rounds);
  auto stages = [&] { return (SHARED_BYTES - 1024 - p.side_bytes() - p.sums_bytes()) / p.stage_bytes(); };
  while (stages() < 2 && p.rows > 16) p.rows = round_up(p.rows / 2, 16);
  p.stages = std::min(stages(), MOST_STAGES);
  REQUIRE(p.stages >= 2) << "A packed matrix has " << x.size(1) << " inputs.";

  int inputs = x.size(1), width = Decoder::BYTES / 2, row = p.matrix.row_bytes / 2;
  p.x = tensor_map(data(x), {p.tokens, p.tokens > 1 ? x.stride(0) : inputs, TOKENS}, {1, inputs, 1},
                   {inputs / 64, 64, 2 * p.DEPTH});
  p.codes =
      tensor_map(const_cast<char*>(p.matrix.codes), {p.outputs, row, p.rows / p.parts},
                 {p.parts, int64_t(p.outputs) * row, p.parts}, {p.matrix.blocks, width, p.DEPTH}, width);
  Launch how = {.grid = dim3(ceil_div(row_tiles * 16, p.rows) * p.splits, tiles_down),
                .block = 2 * p.rows + 32,
                .shared_bytes = SHARED_BYTES,
                .early = true,
                .cluster = p.splits};
  launch(fed_product<T, Decoder, TOKENS>, x, how, p);
}

// Gated if the matrix has twice out's columns.
void fed_linear(Tensor out, Tensor x, int coding, Tensor codes, OptionalTensor side, OptionalTensor of_rows,
                OptionalTensor tables, OptionalTensor bias, int activation, int splits) {
  REQUIRE(x.stride(1) == 1 && x.size(1) % (splits * BLOCK_INPUTS) == 0);
  Matrix matrix = matrix_of(codes, side, of_rows, tables, x.size(1));
  with_half_type(x, [&]<class T>(T) {
    with_decoder<T>(coding, matrix, [&]<class Decoder>(Decoder*) {
      with_constant<8, 32>(out.size(0) <= 8 ? 8 : 32, [&](auto tokens) {
        Problem<Decoder, tokens> p = {.matrix = matrix,
                                      .out = data(out),
                                      .bias = data(bias),
                                      .tokens = int(out.size(0)),
                                      .outputs = int(out.size(1)),
                                      .parts = int(codes.size(0) / out.size(1)),
                                      .splits = splits,
                                      .blocks = matrix.blocks / splits,
                                      .gate = SigmoidGate::of(activation)};
        launch_fed<T>(p, x);
      });
    });
  });
}

}  // namespace

EXPORT(fed_linear);
