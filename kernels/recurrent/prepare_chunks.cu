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

// COUNT positions of one channel, or of two. Those that earlier steps left in the ring are read at once, and
// this step's after the PDL wait.
template <class T, class Word, int COUNT>
struct Inputs {
  Word words[COUNT];
  const T* step;
  int from_ring, end;

  DEVICE Inputs(const Recurrence& r, const Row& row, int channel, int first)
      : from_ring(row.start - first), end(row.end - first) {
    step = static_cast<const T*>(r.x) + (row.token - from_ring) * r.x_stride + channel;
    memset(words, 0, sizeof(words));
    if (from_ring <= 0) return;
    const T* ring = r.ring_of<T>(row.slot, channel);
    int at = (first + r.ring) % r.ring;
#pragma unroll
    for (int i = 0; i < COUNT; i++, at = at + 1 < r.ring ? at + 1 : 0)
      if (i < from_ring && first + i >= 0) words[i] = load_if<Word>(true, ring + at * r.ring_width);
  }

  DEVICE void read_step(int stride) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (from_ring <= i && i < end) words[i] = load_if<Word>(true, step + i * stride);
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
    Inputs<T, uint32_t, CHUNK + CONV_WIDTH - 1> inputs(r, row, channel, first);
    pdl_wait();
    inputs.read_step(r.x_stride);
    T* out = static_cast<T*>(r.convolved) + int64_t(blockIdx.y) * CHUNK * channels + channel;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
      uint32_t word = 0;
      if (position + t < row.end) {
        float2 sum = bias;
#pragma unroll
        for (int i = 0; i < CONV_WIDTH; i++) {
          float2 x = unpack<T>(inputs.words[t + i]);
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
struct GateInputs {
  Inputs<T, uint16_t, 1> input;  // dt in the first half of the warp, and beta in the second
  float dt_bias, decay_rate;

  DEVICE GateInputs(const Recurrence& r, const RecurrenceWeights& w, const Row& row, int position, int head)
      : input(r, row, r.conv_channels() + head + (r.delta && threadIdx.x & CHUNK) * r.heads,
              position + threadIdx.x % CHUNK),
        dt_bias(w.dt_bias[head]),
        decay_rate(w.decay_rate[head]) {}

  DEVICE Gates gates(const Recurrence& r, const RecurrenceWeights& w) const {
    float own = unpack<T>(finite<T>(input.words[0])).x;
    float dt = __shfl_sync(FULL_MASK, own, threadIdx.x % CHUNK) + dt_bias;
    float beta = __shfl_sync(FULL_MASK, own, threadIdx.x % CHUNK + CHUNK);
    dt = fminf(fmaxf(dt > 20 ? dt : log1pf(__expf(dt)), w.dt_min), w.dt_max);
    if (input.end <= 0) return {};
    return {fmaxf(-decay_rate * dt, -1e4f), r.delta ? apply(SIGMOID, beta) : dt};
  }
};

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
  GateInputs<T> gates(r, w, row, position, first_head + min(warp, ratio - 1));
  convolve(r, w, row, position, shared);
  pdl_wait();
  gates.input.read_step(0);
  __syncthreads();
  if (warp < 3) multiply_heads(shared, warp, r.key_size);
  __syncthreads();
#pragma unroll 1
  for (int own = warp; warp < SOLVER_WARPS && own < ratio; own += SOLVER_WARPS) {
    if (own != warp) gates = {r, w, row, position, first_head + own}, gates.input.read_step(0);
    make_factors(r, w.skip ? w.skip[first_head + own] : 0, gates.gates(r, w), first_head + own, shared);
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
