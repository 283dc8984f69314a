// The way into the KV cache: normalizes heads, applies rope, leaves the queries in place, and stores the
// rest.
//
// A block takes 16 heads of one token, counted through queries, keys and values. A thread takes two words
// (four numbers) of four heads: two pairs that rotate, or four numbers that do not.
#include "cache/pages.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int HEADS_EACH = 4, THREAD_ROWS = 4, MAX_HEAD_WARPS = 5;

// [tokens, heads, size]
struct Heads {
  uint32_t* words = nullptr;
  int64_t token_stride = 0;
  int head_stride = 0, count = 0, size = 0;  // all in words but `count`

  Heads(OptionalTensor given) {
    if (!given.has_value()) return;
    Tensor x = given.value();
    words = data<uint32_t>(x), token_stride = x.stride(0) / 2, head_stride = x.stride(1) / 2;
    count = x.size(1), size = x.size(2) / 2;
  }
};

struct Problem {
  Heads q, k, v;
  Paged keys, values;
  BlockTable block_table;
  const int *slots, *positions, *rope_positions, *tails;
  const float2* rope_table;
  const float* query_scales;     // by position
  const uint32_t* norm_weights;  // [normed heads, size]
  int pairs, normed_heads;
  float eps, weight_offset;
  float to_fp8[2];  // the inverse scales of keys and of values; 0 unless the cache is FP8
  bool interleaved, centered;
};

DEVICE void rotate(float& a, float& b, float cos, float sin) {
  float rotated = a * cos - b * sin;
  b = b * cos + a * sin;
  a = rotated;
}

// Sums each head's number over the threads of its row.
DEVICE void sum_heads(float (&sums)[HEADS_EACH]) {
  __shared__ float of_warps[THREAD_ROWS][HEADS_EACH][MAX_HEAD_WARPS];
  for (float& sum : sums) sum = warp_sum(sum);
  if (blockDim.x == 32) return;
  __syncthreads();
  if (threadIdx.x % 32 == 0)
    for (int i = 0; i < HEADS_EACH; i++) of_warps[threadIdx.y][i][threadIdx.x / 32] = sums[i];
  __syncthreads();
  for (int i = 0; i < HEADS_EACH; i++) {
    sums[i] = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) sums[i] += of_warps[threadIdx.y][i][warp];
  }
}

// One thread's part of one head.
struct Part {
  uint32_t* head;           // null if the thread has nothing of it
  int first, second, kind;  // its two words; 0, 1 or 2 for a query, a key or a value
  int index;                // among its kind
  uint2 words, weights;
};

template <class T>
DEVICE void normalize_heads(const Problem& p, Part (&parts)[HEADS_EACH], int first_head) {
  float means[HEADS_EACH] = {}, squares[HEADS_EACH], size = 2 * p.q.size;
  float4 x[HEADS_EACH];
#pragma unroll
  for (int i = 0; i < HEADS_EACH; i++) {
    float2 u = unpack<T>(parts[i].words.x), v = unpack<T>(parts[i].words.y);
    x[i] = {u.x, u.y, v.x, v.y};
    if (p.centered) means[i] = (u.x + u.y + v.x + v.y) / size;
  }
  if (p.centered) sum_heads(means);
#pragma unroll
  for (int i = 0; i < HEADS_EACH; i++) {
    x[i] = {x[i].x - means[i], x[i].y - means[i], x[i].z - means[i], x[i].w - means[i]};
    squares[i] = parts[i].head ? x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w : 0;
  }
  sum_heads(squares);
#pragma unroll
  for (int i = 0; i < HEADS_EACH; i++) {
    float scale = rsqrtf(squares[i] / size + p.eps);
    auto scaled = [&](float a, float b, uint32_t weights) {
      float2 w = unpack<T>(weights);
      return pack<T>(a * scale * (w.x + p.weight_offset), b * scale * (w.y + p.weight_offset));
    };
    if (first_head + i < p.normed_heads)
      parts[i].words = {scaled(x[i].x, x[i].y, parts[i].weights.x),
                        scaled(x[i].z, x[i].w, parts[i].weights.y)};
  }
}

template <class T, bool NORM>
__global__ void __launch_bounds__(32 * MAX_HEAD_WARPS * THREAD_ROWS)
    rope_and_cache_kernel(const __grid_constant__ Problem p) {
  pdl_launch_dependents();
  int token = blockIdx.x, unit = threadIdx.x, units = p.pairs / 2;
  int slot = p.slots[token], position = p.positions[token], tail = p.tails[token];
  if (slot < 0) return pdl_wait();
  int page = p.block_table.page(slot, position),
      first_head = (blockIdx.y * THREAD_ROWS + threadIdx.y) * HEADS_EACH;
  float query_scale = p.query_scales ? p.query_scales[position] : 1;
  float2 cos = {}, sin = {};
  if (unit < units) {
    const float2* table = p.rope_table + int64_t(p.rope_positions[token]) * p.pairs;
    cos = table[unit], sin = table[units + unit];
  }
  Part parts[HEADS_EACH] = {};
#pragma unroll
  for (int i = 0; i < HEADS_EACH; i++) {
    Part& part = parts[i];
    int head = first_head + i;
    part.kind = (head >= p.q.count) + (head >= p.q.count + p.k.count);
    part.index = head - (part.kind > 0) * p.q.count - (part.kind > 1) * p.k.count;
    const Heads& from = part.kind == 0 ? p.q : part.kind == 1 ? p.k : p.v;
    bool halves = unit < units && part.kind < 2 && !p.interleaved;
    part.first = halves ? unit : 2 * unit, part.second = halves ? unit + units : 2 * unit + 1;
    if (part.index >= from.count || 2 * unit >= from.size) continue;
    part.head = from.words + token * from.token_stride + part.index * from.head_stride;
    if (NORM && head < p.normed_heads)
      part.weights = {p.norm_weights[head * from.size + part.first],
                      p.norm_weights[head * from.size + part.second]};
  }
  pdl_wait();
#pragma unroll
  for (Part& part : parts)
    if (part.head) part.words = {part.head[part.first], part.head[part.second]};
  if constexpr (NORM) normalize_heads<T>(p, parts, first_head);

#pragma unroll
  for (Part& part : parts) {
    if (!part.head) continue;
    float2 u = unpack<T>(part.words.x), v = unpack<T>(part.words.y);
    if (unit < units && part.kind < 2) {
      if (p.interleaved) rotate(u.x, u.y, cos.x, sin.x), rotate(v.x, v.y, cos.y, sin.y);
      else rotate(u.x, v.x, cos.x, sin.x), rotate(u.y, v.y, cos.y, sin.y);
    }
    if (part.kind == 0) {
      part.head[part.first] = pack<T>(u.x * query_scale, u.y * query_scale);
      part.head[part.second] = pack<T>(v.x * query_scale, v.y * query_scale);
      continue;
    }
    const Paged& to = part.kind == 1 ? p.keys : p.values;
    float inverse = p.to_fp8[part.kind - 1];
    auto store = [&](int64_t word, uint32_t bits) {
      float2 two = unpack<T>(bits);
      if (!inverse) static_cast<uint32_t*>(to.base)[word] = bits;
      else static_cast<uint16_t*>(to.base)[word] = to_fp8(two.x * inverse, two.y * inverse);
    };
    int64_t at = to.at(page, part.index, p.block_table.offset(position)) / 2;
    // Attention weighs the values that a query cannot see by zero, so they must be finite.
    store(at + part.first, finite<T>(pack<T>(u.x, u.y))),
        store(at + part.second, finite<T>(pack<T>(v.x, v.y)));
    // A fresh page may hold anything, and attention reads whole blocks.
#pragma unroll 1
    for (int row = 0; row < tail; row++)
      at += to.row_stride / 2, store(at + part.first, 0), store(at + part.second, 0);
  }
}

void rope_and_cache(Tensor q, OptionalTensor k, OptionalTensor v, Tensor keys, Tensor values,
                    Tensor block_table, Tensor slots, Tensor positions, Tensor rope_positions, Tensor tails,
                    OptionalTensor rope_table, bool interleaved, OptionalTensor query_scales,
                    OptionalTensor norm_weights, double eps, bool centered, double weight_offset,
                    double key_scale, double value_scale) {
  int size = q.size(2), pairs = rope_table.has_value() ? rope_table.value().size(2) : 0;
  REQUIRE(size % 4 == 0 && pairs % 2 == 0 && size <= 128 * MAX_HEAD_WARPS)
      << "Of a head of " << size << ", " << 2 * pairs << " rotate.";
  bool fp8 = keys.dtype().bits == 8, norm = norm_weights.has_value();
  Problem p = {.q = OptionalTensor(q),
               .k = k,
               .v = v,
               .keys = keys,
               .values = values,
               .block_table = {block_table, int(keys.size(2))},
               .slots = data<int>(slots),
               .positions = data<int>(positions),
               .rope_positions = data<int>(rope_positions),
               .tails = data<int>(tails),
               .rope_table = data<float2>(rope_table),
               .query_scales = data<float>(query_scales),
               .norm_weights = data<uint32_t>(norm_weights),
               .pairs = pairs,
               .normed_heads = norm ? int(norm_weights.value().size(0)) : 0,
               .eps = float(eps),
               .weight_offset = float(weight_offset),
               .to_fp8 = {fp8 ? float(1 / key_scale) : 0, fp8 ? float(1 / value_scale) : 0},
               .interleaved = interleaved,
               .centered = centered};
  REQUIRE(p.v.size <= p.q.size);
  Launch how = {
      .grid = dim3(q.size(0), ceil_div(p.q.count + p.k.count + p.v.count, THREAD_ROWS * HEADS_EACH)),
      .block = dim3(round_up(size / 4, norm ? 32 : 1), THREAD_ROWS),
      .pdl = true};
  with_half_type(q, [&]<class T>(T) {
    launch(norm ? rope_and_cache_kernel<T, true> : rope_and_cache_kernel<T, false>, q, how, p);
  });
}

}  // namespace

EXPORT(rope_and_cache);
