// GEMM with quantized weights, dense or grouped, that dequantizes in its main loop. The operands are swapped:
// the weights are wgmma's A, from registers, and the tokens are its N.
//
// Tiles:  64 to 256 tokens by 64 to 256 weight rows, on a persistent grid. Experts get unequal numbers of
//         tokens, so their tiles are cut to as many quarters as they fill. A dense matrix may be cut into
//         splits of K, which leave float32 parts for `sum_splits`.
// Stages: x as [2 chunks, tokens, 128 bytes], and then one block of K of qweight as [row].
// Warps:  a consumer warpgroup for each 64 weight rows, and a TMA producer. A warpgroup dequantizes
//         a chunk while the tensor cores multiply its last one, or another warpgroup's.
#include "common/mma.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "elementwise/activation.cuh"
#include "gemm/dequantizers.cuh"
#include "moe/experts.cuh"

namespace {

constexpr int SHARED_BYTES = 216 * 1024;

// More would leave too few registers for the accumulators. Those of over 128 tokens take a producer
// warpgroup's too.
constexpr int max_warpgroups(int tokens) { return tokens > 128 ? 2 : tokens > 64 ? 3 : 4; }
constexpr int producer_threads(int tokens) { return tokens > 128 ? 128 : 32; }

struct Tile {
  ExpertTile rows;
  int output, split;
};

struct Problem {
  Matrix matrix;
  void* out;
  const void* bias;
  const ExpertTile* list;      // null unless the GEMM is grouped
  bool fresh_list;             // the kernel before writes it
  int tokens, outputs, parts;  // two parts if gated; `outputs` is one expert's
  int splits, blocks;          // of K, in a split
  int block_m, block_n, m_tiles, n_tiles, stages, stage_bytes;
  SigmoidGate gate;
  CUtensorMap qweight, x[4];  // x in boxes of one to four quarters of block_m

  DEVICE int tiles() const { return (list ? __ldcg(&list->total) : m_tiles * splits) * n_tiles; }
  DEVICE bool has_short_tiles() const { return list && block_m == 64; }
  DEVICE uint32_t stage_at(int stage) const { return aligned_shared_memory() + stage * stage_bytes; }

  DEVICE int quarters(Tile tile) const { return list ? ceil_div(4 * tile.rows.count, block_m) : 4; }
  __host__ __device__ int tile_outputs() const { return block_n >> (parts - 1); }

  // Neighbours share x in a grouped GEMM, and the weights in a dense one.
  DEVICE Tile tile(int index) const {
    int width = tile_outputs();
    if (list) return {ExpertTile::load(list + index / n_tiles), index % n_tiles * width, 0};
    int token = index % m_tiles * block_m, rest = index / m_tiles;
    return {{0, token, min(block_m, tokens - token)}, rest % n_tiles * width, rest / n_tiles};
  }

  // A gated tile's rows are its gates and then its ups, and a warp has eight of each.
  DEVICE int row(int h) const {
    return threadIdx.x / 32 * (parts == 2 ? 8 : 16) + threadIdx.x % 32 / 4 +
           h * (parts == 2 ? block_n / 2 : 8);
  }
  DEVICE int64_t row_in_matrix(Tile tile, int h) const {
    bool gated = parts == 2;
    return int64_t(tile.rows.expert * parts + (gated && h)) * outputs +
           min(tile.output + row(gated ? 0 : h), outputs - 1);
  }
};

DEVICE void produce(const Problem& p, Pipeline pipe, int tiles) {
  uint64_t hint = p.has_short_tiles() || p.m_tiles == 1 ? EVICT_FIRST : EVICT_NORMAL;
  int lead = blockIdx.x < tiles ? min(p.stages, p.blocks) : 0;
  Tile tile = p.tile(lead ? blockIdx.x : 0);
  int quarters = p.quarters(tile);
  auto load_qweight = [&](int block, const Pipeline& at) {
    at.wait_empty();
    at.expect_tx(p.stage_bytes - (4 - quarters) * p.block_m * 64);
    int3 box = {tile.output, tile.rows.expert * p.parts, tile.split * p.blocks + block};
    tma_load(p.stage_at(at.stage) + p.block_m * 256, p.qweight, box, at.full(), hint);
  };
  if (lead) prefetch_tensor_map(p.x[quarters - 1]);
  Pipeline ahead = pipe;
#pragma unroll 1
  for (int block = 0; block < lead; block++, ahead.next()) load_qweight(block, ahead);
  pdl_wait();
  if (p.has_short_tiles()) pdl_launch_dependents();
  for (int index = blockIdx.x; index < tiles; index += gridDim.x, lead = 0) {
    if (!lead) tile = p.tile(index), quarters = p.quarters(tile);
#pragma unroll 1
    for (int block = 0; block < p.blocks; block++, pipe.next()) {
      if (block >= lead) load_qweight(block, pipe);
      int3 box = {tile.rows.first, 0, 2 * (tile.split * p.blocks + block)};
      tma_load(p.stage_at(pipe.stage), p.x[quarters - 1], box, pipe.full(), EVICT_NORMAL);
    }
  }
  pdl_launch_dependents();
}

template <class T, class Dequantizer, int TOKENS, bool GROUPED>
DEVICE void mainloop(float (&acc)[TOKENS / 2], const Problem& p, Tile tile, Pipeline& pipe) {
  constexpr int WORDS = Dequantizer::SCALE_WORDS;
  // A grouped kernel has four main loops. ptxas then serializes all wgmmas if any outlasts its round.
  constexpr bool OVERLAPS = !GROUPED;
  int64_t rows[2] = {p.row_in_matrix(tile, 0), p.row_in_matrix(tile, 1)};
  const uint32_t* from[2];
  uint32_t scales[2][WORDS];
  auto load_scales = [&](int block) {
#pragma unroll
    for (int i = 0; i < 2 * WORDS; i++)
      scales[i / WORDS][i % WORDS] = __ldg(from[i / WORDS] + block * WORDS + i % WORDS);
  };
  for (int h = 0; h < 2; h++) {
    from[h] = p.matrix.scales_zeros + rows[h] * p.matrix.scale_words + tile.split * p.blocks * WORDS;
    for (int word = threadIdx.x % 4 * 8; word < p.blocks * WORDS; word += 32) prefetch(from[h] + word);
  }
  load_scales(0);
  uint32_t first_x = pinned(p.stage_at(0)), after_x[2];
  for (int h = 0; h < 2; h++) after_x[h] = pinned(p.block_m * 256 + p.row(h) * Dequantizer::BYTES);
  Pipeline behind = pipe;
#pragma unroll 1
  for (int block = 0; block < p.blocks; block++, behind = pipe, pipe.next()) {
    uint32_t x = warp_uniform(first_x + pipe.stage * p.stage_bytes);
    uint64_t b = smem_descriptor(x);
    auto dequantizer = [&](int h) -> Dequantizer {
      return Block{p.matrix, generic_address<char>(x + after_x[h]), scales[h], rows[h]};
    };
    pipe.wait_full();
    Dequantizer upper = dequantizer(0), lower = dequantizer(1);
    load_scales(min(block + 1, p.blocks - 1));
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      uint32_t a[4][4];
#pragma unroll
      for (int i = 0; i < 16; i++) a[i / 4][i % 4] = (i % 2 ? lower : upper).pair(8 * chunk + i / 2);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) wgmma<T, false>(acc, a[k], b + chunk * TOKENS * 8 + 2 * k, 1);
      wgmma_commit();
      wgmma_wait<OVERLAPS>();
      if (OVERLAPS && chunk == 0 && block > 0) behind.release();
    }
    if (!OVERLAPS) pipe.release();
  }
  wgmma_wait<0>();
  fence_registers(acc);
  if (OVERLAPS) behind.release();
  apply_output_scale<Dequantizer>(acc);
}

template <class T, int TOKENS>
DEVICE void store(const float (&acc)[TOKENS / 2], const Problem& p, Tile tile) {
  int lane = threadIdx.x % 32, first = tile.output + threadIdx.x / 32 * (p.parts == 2 ? 8 : 16);
  float bias[2] = {};
  if (p.bias)
    for (int h = 0; h < 2; h++) bias[h] = static_cast<const T*>(p.bias)[p.row_in_matrix(tile, h)];
#pragma unroll
  for (int n = 0; n < TOKENS / 8; n++) {
    if (8 * n >= tile.rows.count) break;
    uint32_t upper = pack<T>(acc[4 * n] + bias[0], acc[4 * n + 1] + bias[0]);
    uint32_t lower = pack<T>(acc[4 * n + 2] + bias[1], acc[4 * n + 3] + bias[1]);
    int token = 8 * n + lane / 4, end = token < tile.rows.count ? p.outputs : 0;
    T* out = static_cast<T*>(p.out) + int64_t(tile.rows.first + token) * p.outputs;
    if (p.parts == 1) {
      store_fragments(out, first, end, movmatrix(upper), movmatrix(lower));
    } else {
      uint32_t word = movmatrix(p.gate.times<T>(upper, lower));
      if (first < end) *reinterpret_cast<uint32_t*>(out + first + lane % 4 * 2) = word;
    }
  }
}

// To [splits, tokens, outputs].
template <int TOKENS>
DEVICE void store_split(const float (&acc)[TOKENS / 2], const Problem& p, Tile tile) {
  float* out = static_cast<float*>(p.out) + (int64_t(tile.split) * p.tokens + tile.rows.first) * p.outputs;
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    int token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, output = tile.output + p.row(i / 2 % 2);
    if (token < tile.rows.count && output < p.outputs) out[token * p.outputs + output] = acc[i];
  }
}

template <class T, class Dequantizer, int TOKENS, bool GROUPED>
DEVICE void multiply(const Problem& p, Tile tile, Pipeline& pipe) {
  float acc[TOKENS / 2] = {};
  mainloop<T, Dequantizer, TOKENS, GROUPED>(acc, p, tile, pipe);
  !GROUPED && p.splits > 1 ? store_split<TOKENS>(acc, p, tile) : store<T, TOKENS>(acc, p, tile);
}

template <class T, class Dequantizer, int BLOCK_M, bool GROUPED>
__global__ void __launch_bounds__(max_warpgroups(BLOCK_M) * 128 + producer_threads(BLOCK_M), 1)
    quantized_wgmma_gemm(const __grid_constant__ Problem p) {
  __shared__ Pipeline::Barriers barriers;
  Pipeline pipe = {shared_address(barriers), p.stages};
  int producer_thread = 2 * p.block_n;
  if (threadIdx.x == producer_thread) prefetch_tensor_map(p.qweight);
  pipe.init(producer_thread / 32);
  __syncthreads();
  if (p.fresh_list) pdl_wait();
  int tiles = p.tiles();
  if (warp_uniform(threadIdx.x) >= producer_thread) {
    if (BLOCK_M > 128) warpgroup_reg_dealloc();
    if (threadIdx.x == producer_thread) produce(p, pipe, tiles);
    return;
  }
  if (BLOCK_M > 128) warpgroup_reg_alloc();
  for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
    Tile tile = p.tile(index);
    if constexpr (!GROUPED) multiply<T, Dequantizer, BLOCK_M, false>(p, tile, pipe);
    else if (int quarters = warp_uniform(p.quarters(tile)); quarters == 1)
      multiply<T, Dequantizer, BLOCK_M / 4, true>(p, tile, pipe);
    else if (quarters == 2) multiply<T, Dequantizer, BLOCK_M / 2, true>(p, tile, pipe);
    else if (quarters == 3) multiply<T, Dequantizer, BLOCK_M / 4 * 3, true>(p, tile, pipe);
    else multiply<T, Dequantizer, BLOCK_M, true>(p, tile, pipe);
  }
}

// Adds the splits from first to last, and then the bias, as the other split-K kernels do.
template <class T>
__global__ void sum_splits(uint2* out, const float4* parts, const uint2* bias, int splits, int count,
                           int width) {
  pdl_launch_dependents();
  pdl_wait();
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  float4 sum = {};
#pragma unroll 4
  for (int split = 0; split < splits; split++) {
    float4 part = parts[int64_t(split) * count + at];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  uint2 words = load_if<uint2>(bias, bias + at % width);
  float2 low = unpack<T>(words.x), high = unpack<T>(words.y);
  out[at] = {pack<T>(sum.x + low.x, sum.y + low.y), pack<T>(sum.z + high.x, sum.w + high.y)};
}

// Gated if an expert has twice out's columns. With `parts`, K is cut into as many splits as that holds.
void quantized_wgmma_linear(Tensor out, Tensor x, int format, Tensor qweight, OptionalTensor scales_zeros,
                            OptionalTensor per_row, OptionalTensor tables, OptionalTensor bias,
                            int activation, int experts, OptionalTensor tiles, bool fresh_tiles,
                            OptionalTensor parts, int block_m, int block_n) {
  int tokens = out.size(0), outputs = out.size(1), inputs = x.size(1);
  Problem p = {.matrix = matrix_of(qweight, scales_zeros, per_row, tables, inputs),
               .out = parts.has_value() ? data(parts) : data(out),
               .bias = data(bias),
               .list = data<ExpertTile>(tiles),
               .fresh_list = fresh_tiles,
               .tokens = tokens,
               .outputs = outputs,
               .parts = int(qweight.size(0) / experts / outputs),
               .splits = parts.has_value() ? int(parts.value().size(0)) : 1,
               .block_m = block_m,
               .block_n = block_n,
               .m_tiles = tiles.has_value() ? int(tiles.value().size(0)) : ceil_div(tokens, block_m),
               .gate = SigmoidGate::of(activation)};
  REQUIRE(x.stride(1) == 1 && inputs % 64 == 0 && outputs % 8 == 0);
  REQUIRE(block_n % 64 == 0 && block_n <= 64 * max_warpgroups(block_m));
  REQUIRE(block_m <= 128 || block_n == 128);
  REQUIRE(p.splits == 1 || (p.parts == 1 && !p.list && p.matrix.blocks % p.splits == 0));
  int bytes = p.matrix.row_bytes / p.matrix.blocks, row = p.matrix.row_bytes / 2;
  p.blocks = p.matrix.blocks / p.splits, p.n_tiles = ceil_div(outputs * p.parts, block_n);
  p.stage_bytes = block_m * 256 + block_n * bytes;
  p.stages = std::min(SHARED_BYTES / p.stage_bytes, Pipeline::MAX_STAGES);
  int64_t x_stride = tokens > 1 ? x.stride(0) : inputs;
  for (int i = p.list ? 0 : 3; i < 4; i++)  // dense tiles are never cut
    p.x[i] = tensor_map(data(x),
                        {{tokens, x_stride, (i + 1) * block_m / 4}, {1, inputs, 1}, {inputs / 64, 64, 2}});
  Axis matrices = {experts * p.parts, int64_t(outputs) * row, p.parts};
  p.qweight =
      tensor_map(p.matrix.qweight,
                 {{outputs, row, p.tile_outputs()}, matrices, {p.matrix.blocks, bytes / 2, 1}}, bytes / 2);
  Launch how = {.grid = std::min(p.m_tiles * p.n_tiles * p.splits, num_sms()),
                .block = 2 * block_n + producer_threads(block_m),
                .shared_bytes = SHARED_BYTES + 1024,
                .pdl = true};
  with_half_type(x, [&]<class T>(T) {
    with_dequantizer<T>(format, p.matrix, [&]<class Dequantizer>(Dequantizer*) {
      constexpr bool BUILT = Dequantizer::SCALE_WORDS > 0 && Dequantizer::BYTES >= 64;
      REQUIRE(BUILT) << "This kernel takes integers of 4 or 8 bits, FP8 and FP4.";
      if constexpr (BUILT) {
        auto grouped = [&](auto m) { launch(quantized_wgmma_gemm<T, Dequantizer, m, true>, x, how, p); };
        auto dense = [&](auto m) { launch(quantized_wgmma_gemm<T, Dequantizer, m, false>, x, how, p); };
        p.list ? with_constant<64, 128>(block_m, grouped) : with_constant<64, 128, 192, 256>(block_m, dense);
      }
    });
    int count = tokens * outputs / 4;
    if (p.splits > 1)
      launch(sum_splits<T>, x, {.grid = ceil_div(count, 256), .block = 256, .pdl = true}, data<uint2>(out),
             data<float4>(parts), data<uint2>(bias), p.splits, count, outputs / 4);
  });
}

}  // namespace

EXPORT(quantized_wgmma_linear);
