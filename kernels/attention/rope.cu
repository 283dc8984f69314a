// The way into the KV cache: normalizes heads, applies rope, leaves the queries in place, and stores the
// rest.
//
// A block takes some heads of one token, counted through queries, keys and values. A thread takes two pieces
// of one head, which rotate with each other or not at all. A piece is 8 numbers where the sizes allow,
// else 2.
#include "cache/pages.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int THREADS = 128;

// [tokens, heads, size]
struct Heads {
  void* base = nullptr;
  int64_t token_stride = 0;
  int head_stride = 0, count = 0, size = 0;

  Heads(OptionalTensor x) {
    if (!x) return;
    base = data(x), token_stride = x->stride(0), head_stride = x->stride(1);
    count = x->size(1), size = x->size(2);
  }
};

struct Problem {
  Heads heads[3];  // queries, keys and values
  Paged cache[2];
  BlockTable block_table;
  const int *slots, *positions, *rope_positions, *tails;
  const float *rope_table, *query_scales;  // by position
  const void* norm_weights;                // [normed heads, size]
  int pairs, normed_heads;
  float eps, weight_offset;
  float to_fp8[2];  // the inverse scales of keys and of values; 0 unless the cache is FP8
  bool interleaved, centered;
};

template <class T, int COUNT>
struct alignas(std::min<size_t>(sizeof(T) * COUNT, 16)) Piece {
  T at[COUNT];

  DEVICE static Piece& of(const T* base, int index) { return ((Piece*)base)[index]; }
};

DEVICE void rotate(float& a, float& b, float cos, float sin) {
  float rotated = a * cos - b * sin;
  b = b * cos + a * sin;
  a = rotated;
}

// A head's threads are a power of two, within one warp. The result is rounded, as the models' own code has
// it.
template <class T, int N>
DEVICE void normalize_head(const Problem& p, float (&x)[2 * N], const Piece<uint32_t, N / 2> (&weights)[2],
                           bool active, bool normed) {
  auto mean_of = [&](auto term) {
    float sum = 0;
#pragma unroll
    for (float value : x) sum += active ? term(value) : 0;
    for (int lanes = blockDim.x / 2; lanes; lanes /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, lanes);
    return __fdividef(sum, p.heads[0].size);
  };
  float mean = p.centered ? mean_of([](float value) { return value; }) : 0;
  float scale = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + p.eps);
  if (!normed) return;
#pragma unroll
  for (int i = 0; i < 2 * N; i += 2) {
    float2 w = unpack<T>(weights[i / N].at[i % N / 2]);
    w = unpack<T>(pack<T>((x[i] - mean) * scale * (w.x + p.weight_offset),
                          (x[i + 1] - mean) * scale * (w.y + p.weight_offset)));
    x[i] = w.x, x[i + 1] = w.y;
  }
}

// A fresh page may hold anything, and attention reads whole blocks, so the `tail` rows after ours are zeroed.
template <class Words>
DEVICE void store_row(void* row, int row_bytes, int index, Words words, int tail) {
  char* to = static_cast<char*>(row) + index * sizeof(Words);
  *reinterpret_cast<Words*>(to) = words;
#pragma unroll 1
  while (tail--) *reinterpret_cast<Words*>(to += row_bytes) = {};
}

template <class T, int N>
__global__ void __launch_bounds__(THREADS, 7) rope_and_cache_kernel(const __grid_constant__ Problem p) {
  using Words = Piece<uint32_t, N / 2>;
  pdl_launch_dependents();
  int token = blockIdx.x, unit = threadIdx.x, units = p.pairs / N,
      head = blockIdx.y * blockDim.y + threadIdx.y;
  int slot = p.slots[token], position = p.positions[token], tail = p.tails[token];
  int64_t rope_position = p.rope_positions[token];
  if (slot < 0) return pdl_wait();
  int queries = p.heads[0].count, keys = p.heads[1].count,
      kind = (head >= queries) + (head >= queries + keys);
  int index = head - (kind > 0) * queries - (kind > 1) * keys;
  const Heads& from = p.heads[kind];
  bool rotates = unit < units && kind < 2, normed = head < p.normed_heads;
  bool active =
      index < from.count && 2 * N * unit < from.size && (kind || rotates || normed || p.query_scales);
  bool halves = rotates && !p.interleaved;
  int pieces[2] = {halves ? unit : 2 * unit, halves ? unit + units : 2 * unit + 1};
  auto* own = (uint32_t*)(static_cast<T*>(from.base) + token * from.token_stride + index * from.head_stride);

  int page = kind ? p.block_table.page(slot, position) : 0;
  float query_scale = p.query_scales && !kind ? p.query_scales[position] : 1;
  Piece<float, N> cos, sin;
  if (rotates) {
    const float* table = p.rope_table + rope_position * 2 * p.pairs;
    cos = cos.of(table, unit), sin = sin.of(table, units + unit);
  }
  Words words[2] = {}, weights[2] = {};
  for (int h = 0; h < 2 && active && normed; h++)
    weights[h] = Words::of(static_cast<const uint32_t*>(p.norm_weights) + head * from.size / 2, pieces[h]);
  pdl_wait();
  if (active) words[0] = Words::of(own, pieces[0]), words[1] = Words::of(own, pieces[1]);

  float x[2 * N];
#pragma unroll
  for (int i = 0; i < N; i++) {
    float2 two = unpack<T>(words[2 * i / N].at[i % (N / 2)]);
    x[2 * i] = two.x, x[2 * i + 1] = two.y;
  }
  if (p.normed_heads) normalize_head<T, N>(p, x, weights, active, normed);
  if (!active) return;
  if (halves)
#pragma unroll
    for (int i = 0; i < N; i++) rotate(x[i], x[N + i], cos.at[i], sin.at[i]);
  else if (rotates)
#pragma unroll
    for (int i = 0; i < N; i++) rotate(x[2 * i], x[2 * i + 1], cos.at[i], sin.at[i]);
#pragma unroll
  for (int i = 0; i < N; i++)
    words[2 * i / N].at[i % (N / 2)] = pack<T>(x[2 * i] * query_scale, x[2 * i + 1] * query_scale);
  if (!kind) {
    Words::of(own, pieces[0]) = words[0], Words::of(own, pieces[1]) = words[1];
    return;
  }

  const Paged& to = p.cache[kind - 1];
  int64_t row = to.at(page, index, p.block_table.offset(position));
  float inverse = p.to_fp8[kind - 1];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    // Attention weighs the values that a query cannot see by zero, so they must be finite.
    for (uint32_t& word : words[h].at) word = finite<T>(word);
    if (!inverse) {
      store_row(static_cast<T*>(to.base) + row, 2 * to.row_stride, pieces[h], words[h], tail);
      continue;
    }
    Piece<uint16_t, N / 2> bytes;
    for (int i = 0; i < N / 2; i++)
      bytes.at[i] = to_fp8(unpack<T>(words[h].at[i]).x * inverse, unpack<T>(words[h].at[i]).y * inverse);
    store_row(static_cast<char*>(to.base) + row, to.row_stride, pieces[h], bytes, tail);
  }
}

void rope_and_cache(Tensor q, OptionalTensor k, OptionalTensor v, Tensor keys, Tensor values,
                    Tensor block_table, Tensor slots, Tensor positions, Tensor rope_positions, Tensor tails,
                    OptionalTensor rope_table, bool interleaved, OptionalTensor query_scales,
                    OptionalTensor norm_weights, double eps, bool centered, double weight_offset,
                    double key_scale, double value_scale) {
  int size = q.size(2), pairs = rope_table.has_value() ? rope_table.value().size(2) : 0;
  bool fp8 = keys.dtype().bits == 8, norm = norm_weights.has_value();
  Problem p = {.heads = {OptionalTensor(q), k, v},
               .cache = {keys, values},
               .block_table = {block_table, int(keys.size(2))},
               .slots = data<int>(slots),
               .positions = data<int>(positions),
               .rope_positions = data<int>(rope_positions),
               .tails = data<int>(tails),
               .rope_table = data<float>(rope_table),
               .query_scales = data<float>(query_scales),
               .norm_weights = data(norm_weights),
               .pairs = pairs,
               .normed_heads = norm ? int(norm_weights.value().size(0)) : 0,
               .eps = float(eps),
               .weight_offset = float(weight_offset),
               .to_fp8 = {fp8 ? float(1 / key_scale) : 0, fp8 ? float(1 / value_scale) : 0},
               .interleaved = interleaved,
               .centered = centered};
  int piece = (size | p.heads[2].size) % 16 || pairs % 8 ? 2 : 8;
  int threads = norm ? std::bit_ceil<unsigned>(size / piece / 2) : size / piece / 2;
  REQUIRE(size % 4 == 0 && pairs % 2 == 0 && p.heads[2].size <= size && threads <= (norm ? 32 : THREADS))
      << "Of a head of " << size << ", " << 2 * pairs << " rotate.";
  int heads = p.heads[0].count + p.heads[1].count + p.heads[2].count, each = THREADS / threads;
  Launch how = {.grid = dim3(q.size(0), ceil_div(heads, each)), .block = dim3(threads, each), .pdl = true};
  with_half_type(q, [&]<class T>(T) {
    launch(piece == 8 ? rope_and_cache_kernel<T, 8> : rope_and_cache_kernel<T, 2>, q, how, p);
  });
}

}  // namespace

EXPORT(rope_and_cache);
