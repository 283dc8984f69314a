// Small-M GEMM with quantized weights, dense or grouped, which are dequantized in registers.
//
// Tiles:  8 or 32 tokens by up to 256 weight rows, one for each block. A narrow matrix has too few to fill
//         the GPU, so the blocks of a cluster may take a split of K each, and add up at the end.
// Stages: x, as in `gemm/pipeline.cuh`, and then qweight as [block of K, row]. After them in shared
//         memory come the accumulators that others send, and the scales of the whole split.
// Warps:  a consumer for each 16 weight rows, and a TMA producer.
#include "common/tma.cuh"
#include "gemm/dequantizers.cuh"
#include "gemm/swapped_mma.cuh"
#include "moe/experts.cuh"

namespace {

constexpr int MAX_WARPS = 16;

template <class Dequantizer, int TOKENS>
struct Problem {
  static constexpr int K_CHUNKS = Dequantizer::BYTES <= 64 ? 2 : 1;  // blocks of inputs in a stage
  static constexpr int X_BYTES = K_CHUNKS * TOKENS * QUANT_BLOCK_K * 2;

  CUtensorMap x, qweight;
  Matrix matrix;
  void* out;
  const void* bias;
  const ExpertTile* list;      // null unless the GEMM is grouped
  bool fresh_list;             // the kernel before writes it
  int tokens, outputs, parts;  // two parts if gated; `outputs` is one expert's
  int splits, blocks;          // of inputs, in a split
  int rows, stages;
  SigmoidGate gate;

  __host__ __device__ int stage_bytes() const { return X_BYTES + K_CHUNKS * rows * Dequantizer::BYTES; }
  // Odd, for the banks.
  __host__ __device__ int scale_stride() const { return blocks * Dequantizer::SCALE_WORDS | 1; }
  __host__ __device__ int scale_bytes() const { return rows * scale_stride() * 4; }
  __host__ __device__ int acc_bytes() const {
    return splits > 1 ? round_up(rows, 16 * splits) * TOKENS * 4 : 0;
  }
  DEVICE uint32_t stage_at(int stage) const { return aligned_shared_memory() + stage * stage_bytes(); }
  DEVICE uint32_t acc_at() const { return stage_at(stages); }

  DEVICE int split() const { return blockIdx.x & (splits - 1); }
  DEVICE int first_output() const { return blockIdx.x / splits * (rows / parts); }
  DEVICE ExpertTile tile() const {
    int first = blockIdx.y * TOKENS;
    return list ? ExpertTile::load(list + blockIdx.y) : ExpertTile{0, first, tokens - first};
  }

  // A gated block's rows are its gates and then its ups.
  DEVICE int row(int quad, int h) const {
    return threadIdx.x / 32 * (16 / parts) + quad + h * (parts == 2 ? rows / 2 : 8);
  }
  DEVICE int64_t row_in_matrix(int expert, int quad, int h) const {
    bool gated = parts == 2;
    return int64_t(expert * parts + (gated && h)) * outputs +
           min(first_output() + row(quad, gated ? 0 : h), outputs - 1);
  }
};

// The first weights are read while the kernel before still runs, unless that one chooses the experts.
template <class Dequantizer, int TOKENS>
DEVICE void produce(const Problem<Dequantizer, TOKENS>& p, ExpertTile tile, Pipeline pipe) {
  int first = p.split() * p.blocks, end = first + p.blocks,
      lead_end = p.fresh_list ? first : min(first + p.stages * p.K_CHUNKS, end);
  auto load_qweight = [&](int block, const Pipeline& at) {
    at.wait_empty();
    at.expect_tx(p.stage_bytes());
    tma_load(p.stage_at(at.stage) + p.X_BYTES, p.qweight, {p.first_output(), tile.expert * p.parts, block},
             at.full(), gridDim.y == 1 || p.list ? EVICT_FIRST : EVICT_NORMAL);
  };
  prefetch_tensor_map(p.x);
  Pipeline ahead = pipe;
#pragma unroll 1
  for (int block = first; block < lead_end; block += p.K_CHUNKS, ahead.next()) load_qweight(block, ahead);
  pdl_wait();
  pdl_launch_dependents();
#pragma unroll 1
  for (int block = first; block < end; block += p.K_CHUNKS, pipe.next()) {
    if (block >= lead_end) load_qweight(block, pipe);
    tma_load(p.stage_at(pipe.stage), p.x, {tile.first, 0, 2 * block}, pipe.full(), EVICT_NORMAL);
  }
}

template <class Dequantizer, int TOKENS>
DEVICE void load_scales(const Problem<Dequantizer, TOKENS>& p, int expert) {
  uint32_t* scales_zeros = generic_address<uint32_t>(p.acc_at() + p.acc_bytes());
  int words = p.blocks * Dequantizer::SCALE_WORDS;
#pragma unroll 1
  for (int word = threadIdx.x % 32; word < words; word += 32)
#pragma unroll 4
    for (int i = 0; i < 16; i++)
      cp_async<4>(scales_zeros + p.row(i / 2, i % 2) * p.scale_stride() + word,
                  p.matrix.scales_zeros + p.row_in_matrix(expert, i / 2, i % 2) * p.matrix.scale_words +
                      p.split() * words + word,
                  true);
  cp_async_commit();
}

template <class T, class Dequantizer, int TOKENS>
DEVICE void consume(const Problem<Dequantizer, TOKENS>& p, int expert, Pipeline pipe,
                    SwappedMma<T, TOKENS>& acc) {
  int lane = threadIdx.x % 32, rows[2] = {p.row(lane / 4, 0), p.row(lane / 4, 1)};
  int64_t in_matrix[2] = {p.row_in_matrix(expert, lane / 4, 0), p.row_in_matrix(expert, lane / 4, 1)};
  uint32_t* scales_zeros = generic_address<uint32_t>(p.acc_at() + p.acc_bytes());
  cp_async_wait<0>(), __syncwarp();
#pragma unroll 1
  for (int done = 0; done < p.blocks; done += p.K_CHUNKS, pipe.next()) {
    uint32_t x = p.stage_at(pipe.stage);
    auto dequantizer = [&](int i, int h) -> Dequantizer {
      return Block{p.matrix,
                   generic_address<char>(x + p.X_BYTES + (i * p.rows + rows[h]) * Dequantizer::BYTES),
                   scales_zeros + rows[h] * p.scale_stride() + (done + i) * Dequantizer::SCALE_WORDS,
                   in_matrix[h], p.split() * p.blocks + done + i};
    };
    auto add = [&](int i, const Dequantizer& upper, const Dequantizer& lower) {
#pragma unroll
      for (int q = 0; q < 16; q += 4)
        acc.add({upper.pair(q), lower.pair(q), upper.pair(q + 1), lower.pair(q + 1)},
                {upper.pair(q + 2), lower.pair(q + 2), upper.pair(q + 3), lower.pair(q + 3)}, [&](int token) {
                  return x + ((2 * i + q / 8) * TOKENS + token) * 128 + ((q % 8 + lane / 8) ^ lane % 8) * 16;
                });
    };
    pipe.wait_full();
    if (p.K_CHUNKS == 2 && done + 1 < p.blocks) {
      Dequantizer both[2][2] = {{dequantizer(0, 0), dequantizer(0, 1)},
                                {dequantizer(1, 0), dequantizer(1, 1)}};
      add(0, both[0][0], both[0][1]), add(1, both[1][0], both[1][1]);
    } else {
      add(0, dequantizer(0, 0), dequantizer(0, 1));
    }
    pipe.release();
  }
}

// Adds up the like warps of a cluster's blocks, from first to last.
// Each block takes some of the warps, and this says whether ours has a total. `split_k_barrier` counts what
// it is sent.
template <class T, int TOKENS>
DEVICE bool reduce_splits(SwappedMma<T, TOKENS>& own, uint32_t room, Pipeline split_k_barrier, int split,
                          int splits) {
  int warp = threadIdx.x / 32, taker = warp & (splits - 1);
  auto place = [&](int from, int i) {
    return room + (((warp - taker + from) * (TOKENS / 8) + i) * 32 + threadIdx.x % 32) * 16;
  };
#pragma unroll
  for (int i = 0; i < TOKENS / 8; i++) st_async(taker, place(split, i), own.acc[i], split_k_barrier.full());
  if (taker != split) return false;
  split_k_barrier.wait_full();
  own = {};
#pragma unroll 1
  for (int from = 0; from < splits; from++)
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) {
      float4 part = *generic_address<float4>(place(from, i));
      own.acc[i][0] += part.x, own.acc[i][1] += part.y, own.acc[i][2] += part.z, own.acc[i][3] += part.w;
    }
  return true;
}

template <class T, class Dequantizer, int TOKENS>
__global__ void __launch_bounds__(MAX_WARPS * 32 + 32, 1)
    tma_quantized_gemm(const __grid_constant__ Problem<Dequantizer, TOKENS> p) {
  __shared__ Pipeline::Barriers barriers[2];
  Pipeline pipe = {shared_address(barriers[0]), p.stages}, split_k_barrier = {shared_address(barriers[1]), 1};
  int warps = p.rows / 16, producer_thread = 32 * warps;
  if (threadIdx.x == producer_thread) prefetch_tensor_map(p.qweight);
  pipe.init(warps), split_k_barrier.init(1);
  if (threadIdx.x == 0) split_k_barrier.expect_tx(round_up(warps - p.split(), p.splits) * 16 * TOKENS * 4);
  if (p.splits > 1) cluster_arrive_relaxed();
  if (p.fresh_list) pdl_wait();
  ExpertTile tile = p.tile();
  if (!tile.count) return;
  if (threadIdx.x < producer_thread)
    load_scales(p, tile.expert);  // first, or they would queue behind all the weights
  __syncthreads();
  if (threadIdx.x == producer_thread) produce(p, tile, pipe);
  if (p.splits > 1) cluster_wait();  // nobody may write to a block that has not begun
  if (threadIdx.x >= producer_thread) return;

  SwappedMma<T, TOKENS> acc;
  T* out = static_cast<T*>(p.out) + int64_t(tile.first) * p.outputs;
  uint32_t room = p.acc_at();
  int first = p.first_output() + p.row(0, 0);
  consume(p, tile.expert, pipe, acc);
  apply_output_scale<Dequantizer>(acc.acc);
  if (p.splits == 1 || reduce_splits(acc, room, split_k_barrier, p.split(), p.splits))
    acc.store([&](int token) { return out + token * p.outputs; }, tile.count, first, p.outputs,
              expert_bias<T>(p.bias, tile.expert, p.parts * p.outputs), p.parts == 2, p.gate);
}

// A block takes as few rows as let all run in one round. It takes most of shared memory even if it needs
// less, since small blocks that start early would crowd onto the few SMs that are free.
template <class T, class Dequantizer, int TOKENS>
void launch_tma(Problem<Dequantizer, TOKENS> p, Tensor x, int experts, int m_tiles) {
  constexpr int SHARED_BYTES = 160 * 1024;
  // With the fewest tokens a longer pipeline measures slower.
  int max_stages = p.list ? 3 : TOKENS == 8 ? 4 : Pipeline::MAX_STAGES;
  int row_tiles = ceil_div(p.outputs * p.parts, 16);
  // A cluster lies within one GPC, whose SMs are no multiple of four.
  int sms = p.splits > 2 ? num_sms() * 7 / 8 : num_sms();
  int across = std::max(sms / (p.splits * m_tiles), 1);
  int rounds = ceil_div(row_tiles, across * MAX_WARPS);
  p.rows = 16 * ceil_div(row_tiles, across * rounds);
  auto stages = [&] { return (SHARED_BYTES - 1024 - p.scale_bytes() - p.acc_bytes()) / p.stage_bytes(); };
  while (stages() < 2 && p.rows > 16) p.rows = round_up(p.rows / 2, 16);
  p.stages = std::min(stages(), max_stages);
  REQUIRE(p.stages >= 2) << "A quantized matrix has " << x.size(1) << " inputs.";

  int inputs = x.size(1), width = Dequantizer::BYTES / 2, row = p.matrix.row_bytes / 2;
  p.x = tensor_map(data(x), {{p.tokens, p.tokens > 1 ? x.stride(0) : inputs, TOKENS},
                             {1, inputs, 1},
                             {inputs / 64, 64, 2 * p.K_CHUNKS}});
  p.qweight = tensor_map(p.matrix.qweight,
                         {{p.outputs, row, p.rows / p.parts},
                          {experts * p.parts, int64_t(p.outputs) * row, p.parts},
                          {p.matrix.blocks, width, p.K_CHUNKS}},
                         width);
  Launch how = {.grid = dim3(ceil_div(row_tiles * 16, p.rows) * p.splits, m_tiles),
                .block = 2 * p.rows + 32,
                .shared_bytes = SHARED_BYTES,
                .pdl = true,
                .cluster = p.splits};
  launch(tma_quantized_gemm<T, Dequantizer, TOKENS>, x, how, p);
}

// Gated if an expert has twice out's columns.
void tma_quantized_linear(Tensor out, Tensor x, int format, Tensor qweight, OptionalTensor scales_zeros,
                          OptionalTensor per_row, OptionalTensor tables, OptionalTensor bias, int activation,
                          int experts, OptionalTensor tiles, bool fresh_tiles, int block_m, int splits) {
  REQUIRE(x.stride(1) == 1 && x.size(1) % (splits > 1 ? splits * QUANT_BLOCK_K : 64) == 0);
  Matrix matrix = matrix_of(qweight, scales_zeros, per_row, tables, x.size(1));
  with_half_type(x, [&]<class T>(T) {
    with_dequantizer<T>(format, matrix, [&]<class Dequantizer>(Dequantizer*) {
      with_constant<8, 32>(block_m, [&](auto tokens) {
        Problem<Dequantizer, tokens> p = {.matrix = matrix,
                                          .out = data(out),
                                          .bias = data(bias),
                                          .list = data<ExpertTile>(tiles),
                                          .fresh_list = fresh_tiles,
                                          .tokens = int(out.size(0)),
                                          .outputs = int(out.size(1)),
                                          .parts = int(qweight.size(0) / experts / out.size(1)),
                                          .splits = splits,
                                          .blocks = matrix.blocks / splits,
                                          .gate = SigmoidGate::of(activation)};
        launch_tma<T>(p, x, experts, tiles ? tiles->size(0) : ceil_div(p.tokens, tokens));
      });
    });
  });
}

}  // namespace

EXPORT(tma_quantized_linear);
