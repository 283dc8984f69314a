// Turns queries in place, and keys on their way into the cache, where the values go too.
//
// A thread moves two words (four numbers) of a few heads: two pairs that turn, or four that do not.
// The cache is [keys or values, blocks, kv_heads, block_size, head_size].
#include "elementwise/fp8.cuh"

namespace {

constexpr int HEADS_EACH = 4, THREAD_ROWS = 4;

struct Shape {
  int heads, kv_heads, words, pairs, blocks, block_size;
  float to_fp8[2];  // the inverse scales of keys and of values; 0 unless the cache is FP8
};

DEVICE void turn(float& a, float& b, float cos, float sin) {
  float turned = a * cos - b * sin;
  b = b * cos + a * sin;
  a = turned;
}

// Attention weighs whatever lies past a sequence's end by zero, so even stale values must be finite.
template <class T>
DEVICE uint32_t finite(uint32_t word) {
  constexpr float MOST = std::is_same_v<T, bf16> ? 0x1.fep127f : 65504.f;
  float2 v = unpack<T>(word);
  return pack<T>(fminf(fmaxf(v.x, -MOST), MOST), fminf(fmaxf(v.y, -MOST), MOST));
}

template <class T>
__global__ void rope_and_cache_kernel(uint32_t* qkv, const float2* table, bool interleaved,
                                      const int* positions, const int* slot_mapping, uint32_t* cache,
                                      Shape shape) {
  pdl_launch_dependents();
  int token = blockIdx.x, unit = threadIdx.x, units = shape.pairs / 2, place = slot_mapping[token];
  bool turns = unit < units, halves = turns && !interleaved;
  int first = halves ? unit : 2 * unit, second = halves ? unit + units : 2 * unit + 1;
  float2 cos = {}, sin = {};
  if (turns) {
    table += int64_t(positions[token]) * shape.pairs;
    cos = table[unit], sin = table[units + unit];
  }
  pdl_wait();
  if (place < 0) return;

  int all_heads = shape.heads + 2 * shape.kv_heads;
  int first_head = (blockIdx.y * THREAD_ROWS + threadIdx.y) * HEADS_EACH;
  qkv += (int64_t(token) * all_heads + first_head) * shape.words;
  uint2 words[HEADS_EACH];
#pragma unroll
  for (int i = 0; i < HEADS_EACH; i++)
    if (first_head + i < all_heads) words[i] = {qkv[i * shape.words + first], qkv[i * shape.words + second]};

  int block = place / shape.block_size, offset = place % shape.block_size;
#pragma unroll
  for (int i = 0; i < HEADS_EACH; i++) {
    if (first_head + i >= all_heads) break;
    int kv_head = first_head + i - shape.heads;  // negative for a query
    bool is_value = kv_head >= shape.kv_heads;
    if (is_value) {
      kv_head -= shape.kv_heads;
      words[i] = {finite<T>(words[i].x), finite<T>(words[i].y)};
    } else if (turns) {
      float2 u = unpack<T>(words[i].x), v = unpack<T>(words[i].y);
      if (interleaved) turn(u.x, u.y, cos.x, sin.x), turn(v.x, v.y, cos.y, sin.y);
      else turn(u.x, v.x, cos.x, sin.x), turn(u.y, v.y, cos.y, sin.y);
      words[i] = {pack<T>(u.x, u.y), pack<T>(v.x, v.y)};
    }
    int64_t page = int64_t(is_value * shape.blocks + block) * shape.kv_heads + kv_head;
    int64_t at = (page * shape.block_size + offset) * shape.words;
    auto store = [&](int word, uint32_t bits) {
      float2 two = unpack<T>(bits);
      float inverse = is_value ? shape.to_fp8[1] : shape.to_fp8[0];
      if (kv_head < 0) qkv[i * shape.words + word] = bits;
      else if (!inverse) cache[at + word] = bits;
      else reinterpret_cast<uint16_t*>(cache)[at + word] = to_fp8(two.x * inverse, two.y * inverse);
    };
    store(first, words[i].x), store(second, words[i].y);
  }
}

void rope_and_cache(Tensor qkv, OptionalTensor table, bool interleaved, Tensor positions, Tensor slot_mapping,
                    Tensor cache, double key_scale, double value_scale) {
  int all_heads = qkv.size(1), size = qkv.size(2), kv_heads = cache.size(2);
  int pairs = table.has_value() ? table.value().size(2) : 0;
  REQUIRE(size % 4 == 0 && pairs % 2 == 0) << "Of a head of " << size << ", " << 2 * pairs << " turn.";
  REQUIRE(qkv.is_contiguous());
  Shape shape = {all_heads - 2 * kv_heads, kv_heads, size / 2, pairs, int(cache.size(1)), int(cache.size(3))};
  if (cache.dtype().bits == 8) shape.to_fp8[0] = 1 / key_scale, shape.to_fp8[1] = 1 / value_scale;
  Launch how = {.grid = dim3(qkv.size(0), ceil_div(all_heads, THREAD_ROWS * HEADS_EACH)),
                .block = dim3(size / 4, THREAD_ROWS),
                .pdl = true};
  with_half_type(qkv, [&]<class T>(T) {
    launch(rope_and_cache_kernel<T>, qkv, how, data<uint32_t>(qkv), data<float2>(table), interleaved,
           data<int>(positions), data<int>(slot_mapping), data<uint32_t>(cache), shape);
  });
}

}  // namespace

EXPORT(rope_and_cache);
