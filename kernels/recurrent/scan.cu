// Takes a row's state through its chunks. With S as [value size, key size], and the factors of each chunk:
//
//   U = solve (V - key_scale S K)    or, for Mamba-2, U = V
//   O = query_scale S Q + attend U
//   S = decay S + (carry U) K
//
// Tiles:  a block takes 16 or 64 rows of one head's S, which stay in registers as float32 accumulators.
// Stages: three, by cp.async, of one chunk's queries, keys, values and factors.
// Warps:  one for each 16 rows. Everything is transposed, so that S is mma's A and tokens are columns.
#include "recurrent/recurrent.cuh"

namespace {

constexpr int STAGES = 3;

template <class T, int KEY_SIZE, int WARPS>
struct Stage {
  T qk[2][CHUNK][KEY_SIZE + 8], values[CHUNK][16 * WARPS + 8];
  Factors<T> factors;
};

// A thread's share of the copies. A long row waits for every instruction of the loop, so none divides.
template <class T, int KEY_SIZE, int WARPS>
struct ChunkLoader {
  static constexpr int ACROSS = KEY_SIZE / 8, DOWN = std::min(32 * WARPS / ACROSS, CHUNK);
  const T *queries, *values;
  const uint4* factors;
  int channels, all_keys, heads, tokens;

  DEVICE ChunkLoader(const Recurrence& r, const Row& row, int head, int first_value)
      : channels(r.conv_channels()), all_keys(r.key_heads * KEY_SIZE), heads(r.heads) {
    const T* chunk = static_cast<const T*>(r.convolved) + int64_t(row.first_chunk) * CHUNK * channels;
    queries = chunk + key_token() * channels + head / (heads / r.key_heads) * KEY_SIZE + key_column();
    values = chunk + value_token() * channels + 2 * all_keys + first_value + value_column();
    factors = reinterpret_cast<const uint4*>(static_cast<const Factors<T>*>(r.factors) +
                                             int64_t(row.first_chunk) * heads + head);
    tokens = row.end - row.committed;
  }

  DEVICE static int key_token() { return threadIdx.x / ACROSS; }
  DEVICE static int key_column() { return threadIdx.x % ACROSS * 8; }
  DEVICE static int value_token() { return threadIdx.x % 32 / 2; }
  DEVICE static int value_column() { return threadIdx.x / 32 * 16 + threadIdx.x % 2 * 8; }

  DEVICE void load_next(Stage<T, KEY_SIZE, WARPS>& stage) {
    constexpr int FACTORS = sizeof(Factors<T>) / 16;
    if (tokens > 0) {
#pragma unroll
      for (int i = 0; i < 2 * CHUNK; i += DOWN)
        if (int t = key_token() + i % CHUNK; DOWN < CHUNK || t < CHUNK)
          cp_async(&stage.qk[i / CHUNK][t][key_column()],
                   queries + (i % CHUNK * channels + i / CHUNK * all_keys), t < tokens);
      cp_async(&stage.values[value_token()][value_column()], values, value_token() < tokens);
#pragma unroll
      for (int first = 0; first < FACTORS; first += 32 * WARPS)
        if (int i = first + threadIdx.x; i < FACTORS)
          cp_async(reinterpret_cast<uint4*>(&stage.factors) + i, factors + i, true);
    }
    cp_async_commit();
    queries += CHUNK * channels, values += CHUNK * channels, factors += heads * FACTORS, tokens -= CHUNK;
  }
};

// A warp's 16 x 16 matrix, as accumulators. Pair i has tokens i / 2 * 8 + 2 (lane % 4) and the next.
template <class T>
struct Tile {
  float acc[8] = {};

  DEVICE Tile& scale_tokens(const float* scales) {
#pragma unroll
    for (int i = 0; i < 8; i++) acc[i] = __fmul_rn(acc[i], scales[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2]);
    return *this;
  }
  DEVICE void round_to(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = pack<T>(acc[2 * i], acc[2 * i + 1]);
  }
  // Adds a times the transpose of the 16 x 16 matrix at which the lanes point.
  DEVICE void add(const uint32_t (&a)[4], const T* own) {
    uint32_t b[4];
    ldmatrix(b, shared_address(own));
    mma<T>(acc, a, b[0], b[1]), mma<T>(acc + 4, a, b[2], b[3]);
  }
};

// The row's blocks share the work. `prepare_chunks` has read the ring by now.
template <class T>
DEVICE void save_inputs(const Recurrence& r, const Row& row) {
  int first = max(row.start, row.end - r.ring), pieces = r.channels() / 8;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (row.end - first) * pieces;
       i += gridDim.x * blockDim.x) {
    int position = first + i / pieces, channel = i % pieces * 8;
    const T* from = static_cast<const T*>(r.x) + (row.token + position - row.start) * r.x_stride + channel;
    *reinterpret_cast<uint4*>(r.ring_of<T>(row.slot, channel) + position % r.ring * r.ring_width) =
        load_if<uint4>(true, from);
  }
}

template <class T, int KEY_SIZE, int WARPS>
__global__ void __launch_bounds__(WARPS * 32, 4) scan_kernel(T* out, const __grid_constant__ Recurrence r) {
  __shared__ __align__(16) Stage<T, KEY_SIZE, WARPS> stages[STAGES];
  pdl_launch_dependents();
  Row row = r.rows[blockIdx.y];
  if (!row.chunks()) return pdl_wait();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_value = blockIdx.x * WARPS * 16,
      head = first_value / r.value_size;
  int tile_row = lane / 16 * 8 + lane % 8, tile_column = lane / 8 % 2 * 8;

  // Only an earlier step writes the state, so it can be read before the PDL wait.
  float4* stored = reinterpret_cast<float4*>(r.slab(row.slot, first_value / 16 + warp)) + lane;
  Tile<T> state[KEY_SIZE / 16];
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 8; i++) {
    float4 four = load_if<float4>(row.committed, stored + 32 * i);
    memcpy(state[i / 2].acc + i % 2 * 4, &four, sizeof(four));
  }
  ChunkLoader<T, KEY_SIZE, WARPS> loader(r, row, head, first_value);
  pdl_wait();
  for (int index = 0; index < STAGES - 1; index++) loader.load_next(stages[index]);
  save_inputs<T>(r, row);

#pragma unroll 1
  for (int index = 0, position = row.committed; position < row.end; position += CHUNK) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    loader.load_next(stages[index ? index - 1 : STAGES - 1]);
    const auto& stage = stages[index];
    index = index + 1 < STAGES ? index + 1 : 0;
    const Factors<T>& factors = stage.factors;

    Tile<T> results, recalled, updates;
    uint32_t a[4];
#pragma unroll
    for (int c = 0; c < KEY_SIZE / 16; c++) {
      state[c].round_to(a);
      results.add(a, &stage.qk[0][tile_row][16 * c + tile_column]);
      if (r.delta) recalled.add(a, &stage.qk[1][tile_row][16 * c + tile_column]);
    }
    ldmatrix<true>(a, shared_address(&stage.values[tile_row][16 * warp + tile_column]));
    recalled.scale_tokens(factors.key_scale);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 values = unpack<T>(a[i]);
      updates.acc[2 * i] = __fsub_rn(values.x, recalled.acc[2 * i]),
                      updates.acc[2 * i + 1] = __fsub_rn(values.y, recalled.acc[2 * i + 1]);
    }
    if (r.delta) {
      updates.round_to(a), updates = {};
      updates.add(a, &factors.solve[tile_row][tile_column]);
    }
    updates.round_to(a);
    results.scale_tokens(factors.query_scale).add(a, &factors.attend[tile_row][tile_column]);

    if (position + CHUNK < row.end || position + CHUNK == row.commit) {
      updates.scale_tokens(factors.carry).round_to(a);
      float decay = factors.decay[CHUNK - 1];
#pragma unroll
      for (int c = 0; c < KEY_SIZE / 16; c++) {
        uint32_t b[4];
        ldmatrix<true>(b, shared_address(&stage.qk[1][lane % 16][16 * c + lane / 16 * 8]));
#pragma unroll
        for (float& sum : state[c].acc) sum = __fmul_rn(sum, decay);
        mma<T>(state[c].acc, a, b[0], b[1]), mma<T>(state[c].acc + 4, a, b[2], b[3]);
      }
    }
    if (position + CHUNK == row.commit)
#pragma unroll
      for (int i = 0; i < KEY_SIZE / 8; i++) {
        const float* four = state[i / 2].acc + i % 2 * 4;
        stored[32 * i] = {four[0], four[1], four[2], four[3]};
      }

    results.round_to(a);
    int size = r.heads * r.value_size;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      int own = position + 8 * h + lane / 4;
      store_fragments(out + int64_t(row.token + own - row.start) * size, first_value + 16 * warp,
                      row.start <= own && own < row.end ? size : 0, movmatrix(a[2 * h]),
                      movmatrix(a[2 * h + 1]));
    }
  }
}

// out is [tokens, heads, value size]. Mamba-2 has a `skip`, and the delta rule has none.
void recur(Tensor out, Tensor x, Tensor rows, Tensor chunk_rows, Tensor pool, Tensor page_table,
           int first_slab, int ring, int ring_width, Tensor convolved, Tensor factors, int key_heads,
           int key_size, Tensor conv, OptionalTensor conv_bias, Tensor decay_rate, Tensor dt_bias,
           OptionalTensor skip, double dt_min, double dt_max) {
  Recurrence r = {.x = data(x),
                  .x_stride = x.stride(0),
                  .rows = data<Row>(rows),
                  .chunk_rows = data<int>(chunk_rows),
                  .pool = data<char>(pool),
                  .page_table = data<int>(page_table),
                  .plane_stride = pool.stride(0),
                  .table_stride = page_table.stride(0),
                  .planes = int(pool.size(0)),
                  .slabs_per_piece = int(pool.size(2) / SLAB_BYTES),
                  .first_slab = first_slab,
                  .ring = ring,
                  .ring_width = ring_width,
                  .convolved = data(convolved),
                  .factors = data(factors),
                  .key_heads = key_heads,
                  .heads = int(out.size(1)),
                  .key_size = key_size,
                  .value_size = int(out.size(2)),
                  .delta = !skip.has_value()};
  REQUIRE(r.value_size % 16 == 0 && conv.size(0) == CONV_WIDTH && x.stride(0) % 8 == 0 &&
          factors.size(2) == sizeof(Factors<half>));
  RecurrenceWeights weights = {data(conv),           data(conv_bias),   data<float>(decay_rate),
                               data<float>(dt_bias), data<float>(skip), float(dt_min),
                               float(dt_max)};
  prepare_chunks(x, r, weights, convolved.size(0));
  int warps = r.value_size % 64 ? 1 : 4;
  Launch how = {
      .grid = dim3(r.heads * r.value_size / 16 / warps, rows.size(0)), .block = 32 * warps, .pdl = true};
  with_half_type(x, [&]<class T>(T) {
    with_constant<32, 64, 128>(key_size, [&](auto size) {
      launch(warps == 1 ? scan_kernel<T, size, 1> : scan_kernel<T, size, 4>, x, how, data<T>(out), r);
    });
  });
}

}  // namespace

EXPORT(recur);
