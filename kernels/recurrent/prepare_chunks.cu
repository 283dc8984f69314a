// All of a recurrence that does not need its state, for every chunk in parallel.
//
// Tiles: a block takes one chunk of one key head, with the value heads that share it.
// Warps: first every thread convolves two channels through the chunk. Then a warp takes a value head: it
//        multiplies keys and queries with one another, and solves the delta rule's triangular system.
#include "elementwise/activation.cuh"
#include "recurrent/recurrent.cuh"

namespace {

constexpr int MAX_THREADS = 384, SOLVER_WARPS = 4, MAX_KEY_SIZE = 128;

template <class T>
struct Shared {
  T qk[2][CHUNK][MAX_KEY_SIZE + 8];
  float grams[3][CHUNK][CHUNK + 1];  // q.q, q.k and k.k
  float lower[SOLVER_WARPS][CHUNK][CHUNK];
};

// Reads one channel, or two, of a row's inputs: from this step, or else from the ring.
template <class T, class Word>
struct Inputs {
  const Recurrence& r;
  const Row& row;
  const T *step, *ring;

  DEVICE Inputs(const Recurrence& r, const Row& row, int channel, bool needs_ring)
      : r(r),
        row(row),
        step(static_cast<const T*>(r.x) + channel),
        ring(needs_ring ? r.ring_of<T>(row.slot, channel) : nullptr) {}

  DEVICE Word at(int position, int ring_row) const {
    const T* from = position >= row.start ? step + (row.token + position - row.start) * r.x_stride
                                          : ring + ring_row * r.ring_width;
    return load_if<Word>(0 <= position && position < row.end, from);
  }
};

template <class T>
DEVICE void convolve(const Recurrence& r, const RecurrenceWeights& w, const Row& row, int position,
                     Shared<T>& shared) {
  int key_head = blockIdx.x, ratio = r.heads / r.key_heads, channels = r.conv_channels(),
      first = position - (CONV_WIDTH - 1);
  for (int own = 2 * threadIdx.x; own < 2 * r.key_size + ratio * r.value_size; own += 2 * blockDim.x) {
    int kind = min(own / r.key_size, 2), column = own - kind * r.key_size;
    int channel =
        kind * r.key_heads * r.key_size + key_head * (kind < 2 ? r.key_size : ratio * r.value_size) + column;
    float2 taps[CONV_WIDTH],
        bias = unpack<T>(load_if<uint32_t>(w.conv_bias, static_cast<const T*>(w.conv_bias) + channel));
    for (int i = 0; i < CONV_WIDTH; i++)
      taps[i] = unpack<T>(load_if<uint32_t>(true, static_cast<const T*>(w.conv) + i * channels + channel));
    Inputs<T, uint32_t> inputs(r, row, channel, first < row.start);
    pdl_wait();
    uint32_t words[CHUNK + CONV_WIDTH - 1];
    int ring_row = (first + r.ring) % r.ring;
#pragma unroll
    for (int i = 0; i < CHUNK + CONV_WIDTH - 1; i++, ring_row = ring_row + 1 < r.ring ? ring_row + 1 : 0)
      words[i] = inputs.at(first + i, ring_row);
    T* out = static_cast<T*>(r.convolved) + int64_t(blockIdx.y) * CHUNK * channels + channel;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
      uint32_t word = 0;
      if (position + t < row.end) {
        float2 sum = bias;
#pragma unroll
        for (int i = 0; i < CONV_WIDTH; i++) {
          float2 x = unpack<T>(words[t + i]);
          sum = {__fmaf_rn(x.x, taps[i].x, sum.x), __fmaf_rn(x.y, taps[i].y, sum.y)};
        }
        // Results weigh later tokens by zero, so those must be finite.
        word = finite<T>(pack<T>(apply(SILU, sum.x), apply(SILU, sum.y)));
        *reinterpret_cast<uint32_t*>(out + t * channels) = word;
      }
      if (kind < 2) *reinterpret_cast<uint32_t*>(&shared.qk[kind][t][column]) = word;
    }
  }
}

// Gram matrix 0, 1 or 2, by one warp.
template <class T>
DEVICE void multiply_heads(Shared<T>& shared, int which, int key_size) {
  int lane = threadIdx.x % 32;
  float acc[8] = {};
  for (int c = 0; c < key_size; c += 16) {
    uint32_t a[4], b[4];
    ldmatrix(a, shared_address(&shared.qk[which / 2][lane % 16][c + lane / 16 * 8]));
    ldmatrix(b, shared_address(&shared.qk[which > 0][lane / 16 * 8 + lane % 8][c + lane / 8 % 2 * 8]));
    mma<T>(acc, a, b[0], b[1]), mma<T>(acc + 4, a, b[2], b[3]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++)
    shared.grams[which][lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = acc[i];
}

// Of lane j % 16's token.
struct Gates {
  float log_decay, beta;  // Mamba-2's beta is dt
};

template <class T>
DEVICE Gates read_gates(const Recurrence& r, const RecurrenceWeights& w, const Row& row, int position,
                        int head) {
  position += threadIdx.x % CHUNK;
  auto read = [&](int channel) {
    uint16_t bits = Inputs<T, uint16_t>(r, row, r.conv_channels() + channel, position < row.start)
                        .at(position, position % r.ring);
    return unpack<T>(finite<T>(bits)).x;
  };
  float dt = read(head) + w.dt_bias[head], beta = r.delta ? read(r.heads + head) : 0;
  dt = fminf(fmaxf(dt > 20 ? dt : log1pf(__expf(dt)), w.dt_min), w.dt_max);
  if (position >= row.end) return {};
  return {fmaxf(-w.decay_rate[head] * dt, -1e4f), r.delta ? apply(SIGMOID, beta) : dt};
}

// Lanes j and j + 16 take column j of the head's matrices, and half of the rows each.
template <class T>
DEVICE void make_factors(const Recurrence& r, float skip, Gates gates, int head, Shared<T>& shared) {
  int j = threadIdx.x % CHUNK, half = threadIdx.x % 32 / CHUNK;
  auto& out = static_cast<Factors<T>*>(r.factors)[int64_t(blockIdx.y) * r.heads + head];
  auto& lower = shared.lower[threadIdx.x / 32];
  float total = gates.log_decay;
  for (int lanes = 1; lanes < CHUNK; lanes *= 2)
    if (float before = __shfl_up_sync(FULL_MASK, total, lanes); j >= lanes) total += before;
  float query_norm = r.delta ? rsqrtf((shared.grams[0][j][j] + 1e-6f) * r.key_size) : 1;
  float key_norm = r.delta ? rsqrtf(shared.grams[2][j][j] + 1e-6f) : gates.beta;
  float decay = __expf(total), carry = key_norm * __expf(__shfl_sync(FULL_MASK, total, CHUNK - 1) - total);
  if (!half)
    out.key_scale[j] = decay * key_norm, out.query_scale[j] = decay * query_norm, out.carry[j] = carry,
    out.decay[j] = decay;
  __syncwarp();
#pragma unroll
  for (int i = half; i < CHUNK; i += 2) {
    float between = key_norm * __expf(__shfl_sync(FULL_MASK, total, i) - total);
    float attend = __shfl_sync(FULL_MASK, query_norm, i) * shared.grams[1][i][j] * between;
    float overlap = __shfl_sync(FULL_MASK, gates.beta * key_norm, i) * shared.grams[2][i][j] * between;
    out.attend[i][j] = T(j < i ? attend : j == i ? attend + skip : 0);
    lower[i][j] = j < i ? overlap : 0;
  }
  if (!r.delta) return;
  __syncwarp();
  float column[CHUNK];  // of (1 + lower)^-1 beta, by forward substitution
#pragma unroll
  for (int i = 0; i < CHUNK; i++) {
    column[i] = i == j ? gates.beta : 0;
#pragma unroll
    for (int m = 0; m < i; m++) column[i] = __fmaf_rn(-lower[i][m], column[m], column[i]);
    if (i % 2 == half) out.solve[i][j] = T(column[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(MAX_THREADS, 2)
    prepare_chunks_kernel(const __grid_constant__ Recurrence r, const __grid_constant__ RecurrenceWeights w) {
  __shared__ __align__(16) Shared<T> shared;
  pdl_launch_dependents();
  if (blockIdx.y >= r.chunk_rows[0]) return pdl_wait();
  Row row = r.rows[r.chunk_rows[1 + blockIdx.y]];
  int position = row.committed + (blockIdx.y - row.first_chunk) * CHUNK, ratio = r.heads / r.key_heads;
  int warp = threadIdx.x / 32, first_head = blockIdx.x * ratio;
  convolve(r, w, row, position, shared);
  pdl_wait();
  Gates gates =
      warp < min(ratio, SOLVER_WARPS) ? read_gates<T>(r, w, row, position, first_head + warp) : Gates{};
  __syncthreads();
  if (warp < 3) multiply_heads(shared, warp, r.key_size);
  __syncthreads();
  for (int own = warp; warp < SOLVER_WARPS && own < ratio; own += SOLVER_WARPS) {
    if (own != warp) gates = read_gates<T>(r, w, row, position, first_head + own);
    make_factors(r, w.skip ? w.skip[first_head + own] : 0, gates, first_head + own, shared);
  }
}

}  // namespace

void prepare_chunks(Tensor x, const Recurrence& r, const RecurrenceWeights& weights, int max_chunks) {
  REQUIRE(r.key_size <= MAX_KEY_SIZE && max_chunks <= 65535);
  // A few chunks are done soonest by many threads each. Of many, more are in flight with fewer.
  int threads = max_chunks * r.key_heads > 4 * num_sms() ? 128 : MAX_THREADS;
  with_half_type(x, [&]<class T>(T) {
    launch(prepare_chunks_kernel<T>, x,
           {.grid = dim3(r.key_heads, max_chunks), .block = threads, .pdl = true}, r, weights);
  });
}
