// What the attention kernels share, which is all the arithmetic that decides a result's bits.
//
// Keys are split at fixed positions. Each split gets its own online softmax, tile by tile, and the
// splits are merged from first to last: by one block in a loop, or by a second kernel after many blocks
// took one each. Keys that a query cannot see change nothing, exactly. So a position's result does not
// depend on its neighbours in the step, or on whether its splits ran in parallel.
// Every rounding is spelt out, lest the compiler contract two uses of one line differently.
#pragma once

#include "cache/pages.cuh"
#include "common/mma.cuh"

constexpr int SPLIT_KEYS = 512;
constexpr float NO_SCORE = -1e30f;  // finite, so that the difference of two is 0

constexpr int ALL_KEYS = -1;  // the item reads them all, so nothing is left to merge
constexpr int CASCADE = -2;   // its tokens are of several rows, and `token` is where their list begins

// Some tokens of one row, and the keys that they read. It is done once for each group of heads.
struct alignas(16) WorkItem {
  int slot, token, tokens, position;  // `token` and `position` are the first token's
  int key_begin, key_end;
  int partial;     // where the first token's unmerged result goes; or ALL_KEYS, or CASCADE
  int head_group;  // set by whoever takes the item
};

// One token of an item.
struct Query {
  int token, position, partial;
};

// A token that reads all of a split, whose pages other rows may have too.
struct Reader {
  Query query;
  int slot, key_begin, page;  // the split's last page
};

// A token whose splits ran in parallel. Split s left its result in partial + s * stride.
struct alignas(16) Merge {
  int token, position, partial, stride;
};

struct Counts {
  int items, merges;
  int first_position;          // the least in the step, so it writes no key before this one
  unsigned taken;              // of the items past each block's first; wraps to 0 at the end of every launch
  int readers, cascade_items;  // which follow the others in their list
};

struct Window {
  int size;      // 0 for none
  bool chunked;  // it begins at a multiple of its size, and does not slide

  DEVICE int first_key(int position) const {
    return !size ? 0 : chunked ? position - position % size : max(0, position - size + 1);
  }
};

// Sparse attention reads only some blocks of positions, which stand for keys 0, 1, ... in their order.
struct Selection {
  const int* blocks;  // [tokens, KV heads, count]; null for dense attention
  int kv_heads, count, block_shift;

  DEVICE int position(int token, int kv_head, int key) const {
    int block = __ldcg(blocks + (int64_t(token) * kv_heads + kv_head) * count + (key >> block_shift));
    return block << block_shift | key & ((1 << block_shift) - 1);
  }
};

struct Attention {
  void* out;            // [tokens, heads, value size]
  const void* queries;  // [tokens, heads, key size], with `query_stride` between tokens
  Paged keys, values;
  BlockTable block_table;
  Counts* counts;
  const WorkItem* items;
  const Query* cascade_queries;
  float* partials;  // [partials, heads, value size + 4]: accumulators, row_max, row_sum
  const float *alibi_slopes, *sinks;
  Selection selection;
  int64_t query_stride;
  int heads, group, head_groups, groups_per_kv_head;  // `group` heads share an item, and a KV head
  int group_inverse;                                  // just over 2^16 / group
  int pages;
  Window window;
  float scale, soft_cap, value_scale;
  bool fp8;  // of the cache

  DEVICE int work() const { return (counts->items + counts->cascade_items) * head_groups; }
  DEVICE int kv_head(const WorkItem& item) const {
    return groups_per_kv_head == 1 ? item.head_group : item.head_group / groups_per_kv_head;
  }
  DEVICE float* partial(int index, int head) const {
    return partials + (int64_t(index) * heads + head) * (values.size + 4);
  }

  DEVICE Query query(const WorkItem& item, int token) const {
    if (item.partial == CASCADE) return cascade_queries[item.token + min(token, item.tokens - 1)];
    return {item.token + token, item.position + token, item.partial + token};
  }

  // A cascade's items take longest, so they go first. One head's items come together, for the L2 cache.
  // Tiles before the window are left out.
  DEVICE WorkItem take(int index, int tile) const {
    int count = counts->items, cascading = counts->cascade_items, first = 0;
    if (index < cascading * head_groups) first = count, count = cascading;
    else index -= cascading * head_groups;
    WorkItem item = items[first + index % count];
    item.head_group = index / count;
    item.key_begin = max(item.key_begin, window.first_key(item.position) / tile * tile);
    return item;
  }

  // What a head's accumulators are multiplied by at the end. A sink is one more key, with no value.
  DEVICE float normalizer(int head, float row_max, float row_sum) const {
    if (sinks) row_sum = __fadd_rn(row_sum, fast_exp2(__fmaf_rn(sinks[head], LOG2_E, -row_max)));
    return __fdividef(value_scale, row_sum);
  }
};

void paged_attention_ampere(Tensor queries, const Attention& attention);
void paged_attention_hopper(Tensor queries, const Attention& attention);
bool suits_cluster_attention(Tensor queries, const Attention& attention);
void cluster_attention_hopper(Tensor queries, const Attention& attention);

// Merges the result of earlier splits with that of the next.
struct MergeAttnStates {
  float row_max, earlier, later;

  DEVICE MergeAttnStates(float earlier_max, float later_max) {
    row_max = fmaxf(earlier_max, later_max);
    earlier = fast_exp2(__fsub_rn(earlier_max, row_max));
    later = fast_exp2(__fsub_rn(later_max, row_max));
  }

  DEVICE float operator()(float a, float b) const { return __fmaf_rn(a, earlier, __fmul_rn(b, later)); }
};

DEVICE float quad_sum(float value) {
  for (int lanes = 1; lanes < 4; lanes *= 2)
    value = __fadd_rn(value, __shfl_xor_sync(FULL_MASK, value, lanes));
  return value;
}

// A warp's 16 query rows, in the layout of `common/mma.cuh`: each thread has part of two, h = 0 and 1.
// An item's row r is head r % group of token r / group, so that a group reads its keys once.
// The warp makes V_DIM columns of their results.
template <class T, int V_DIM, int BLOCK_N>
struct QueryTile {
  const Attention& a;
  const WorkItem& item;
  int first_row, first_column;
  float acc[V_DIM / 2], row_max[2], row_sum[2];  // of this split; scores are in powers of two
  float earlier_max[2], earlier_sum[2];          // of those before, whose accumulators the kernel keeps
  bool has_earlier = false;
  // Found once for an item, to keep branches out of the softmax, which the other warpgroup waits for.
  int unmasked_begin, unmasked_end;  // the keys whose scores stay as they are, in every row
  bool has_second_half;

  DEVICE int row(int h) const { return first_row + threadIdx.x % 32 / 4 + 8 * h; }
  DEVICE int token(int h) const { return row(h) * a.group_inverse >> 16; }
  DEVICE int head(int h) const { return (item.head_group - token(h)) * a.group + row(h); }
  DEVICE int columns(int h) const { return token(h) < item.tokens ? a.values.size - first_column : 0; }
  DEVICE static int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  DEVICE QueryTile(const Attention& a, const WorkItem& item, int first_row, int first_column)
      : a(a), item(item), first_row(first_row), first_column(first_column) {
    unmasked_begin = warp_uniform(a.window.first_key(item.position + item.tokens - 1));
    unmasked_end = warp_uniform(a.soft_cap || a.alibi_slopes ? 0 : item.position + 1);
    has_second_half = warp_uniform(item.tokens * a.group > 8);
    begin_split();
    if (a.sinks) prefetch(a.sinks + head(0));
  }

  // As mma's A operand.
  template <int STEPS>
  DEVICE void load_queries(uint32_t (&q)[STEPS][4]) const {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const T* from = static_cast<const T*>(a.queries) + a.query(item, token(h)).token * a.query_stride +
                      head(h) * a.keys.size + column(0);
      int end = token(h) < item.tokens ? a.keys.size : 0;
#pragma unroll
      for (int block = 0; block < 2 * STEPS; block++)
        q[block / 2][block % 2 * 2 + h] =
            block * 8 < end ? *reinterpret_cast<const uint32_t*>(from + block * 8) : 0;
    }
  }

  DEVICE void begin_split() {
    row_max[0] = row_max[1] = NO_SCORE, row_sum[0] = row_sum[1] = 0;
#pragma unroll
    for (float& sum : acc) sum = 0;
  }

  // Turns a tile's scores into probabilities, laid out as the A operand of the GEMM with the values.
  DEVICE void online_softmax(float (&scores)[BLOCK_N / 2], uint32_t (&probs)[BLOCK_N / 16][4], int key) {
    if (has_second_half) return online_softmax<2>(scores, probs, key);
    // A decoding item seldom has rows for the second half, and its one warp is all that a lone stream waits
    // for.
    memset(probs, 0, sizeof(probs));
    online_softmax<1>(scores, probs, key);
  }

  template <int HALVES>
  DEVICE void online_softmax(float (&scores)[BLOCK_N / 2], uint32_t (&probs)[BLOCK_N / 16][4], int key) {
    // Both rows go through each phase together, so that one's latencies hide the other's.
    float top[HALVES], rescale[HALVES];
    mask_and_find_max(scores, top, key);
#pragma unroll
    for (int h = 0; h < HALVES; h++) rescale[h] = raise_max(h, fmaxf(row_max[h], top[h]));
#pragma unroll
    for (int h = 0; h < HALVES; h++) add_to_sum(h, rescale[h], exponentiate(h, scores, probs, row_max[h]));
  }

  template <int HALVES>
  DEVICE void mask_and_find_max(float (&scores)[BLOCK_N / 2], float (&top)[HALVES], int key) const {
    if (key < unmasked_begin || key + BLOCK_N > unmasked_end) [[unlikely]]
      apply_mask<HALVES>(scores, key);
    __syncwarp();  // or each shuffle gets a branch, in case the warp has diverged
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      top[h] = fmaxf(scores[2 * h], scores[2 * h + 1]);
#pragma unroll
      for (int i = 2 * h + 4; i < BLOCK_N / 2; i += 4)
        top[h] = fmaxf(top[h], fmaxf(scores[i], scores[i + 1]));
    }
    for (int lanes = 1; lanes < 4; lanes *= 2)
      for (float& own : top) own = fmaxf(own, __shfl_xor_sync(FULL_MASK, own, lanes));
    for (float& own : top) own = __fmul_rn(own, a.scale * LOG2_E);
  }

  // Gives the sum of this thread's probabilities in a row.
  DEVICE float exponentiate(int h, const float (&scores)[BLOCK_N / 2], uint32_t (&probs)[BLOCK_N / 16][4],
                            float top) const {
    float scale = a.scale * LOG2_E, sum = 0;
#pragma unroll
    for (int i = 2 * h; i < BLOCK_N / 2; i += 4) {
      float first = fast_exp2(__fmaf_rn(scores[i], scale, -top));
      float second = fast_exp2(__fmaf_rn(scores[i + 1], scale, -top));
      sum = __fadd_rn(sum, __fadd_rn(first, second));
      probs[i / 8][i / 2 % 4] = pack<T>(first, second);
    }
    return sum;
  }

  DEVICE void add_to_sum(int h, float rescale, float sum) {
    row_sum[h] = __fmaf_rn(row_sum[h], rescale, sum);
  }

  // Rescales a row's accumulators, and gives the factor.
  DEVICE float raise_max(int h, float top) {
    float rescale = fast_exp2(__fsub_rn(row_max[h], top));
    row_max[h] = top;
#pragma unroll
    for (int i = 0; i < V_DIM / 2; i++)
      if (i / 2 % 2 == h) acc[i] = __fmul_rn(acc[i], rescale);
    return rescale;
  }

  // The soft cap, ALiBi and the mask, on scores that are not scaled yet.
  template <int HALVES>
  DEVICE void apply_mask(float (&scores)[BLOCK_N / 2], int key) const {
    if (a.soft_cap) {
      float inward = __fdividef(2 * LOG2_E * a.scale, a.soft_cap), cap = __fdividef(a.soft_cap, a.scale);
#pragma unroll
      for (float& score : scores)  // tanh x = 1 - 2 / (1 + e^2x)
        score = __fmaf_rn(__fdividef(-2, __fadd_rn(1, fast_exp2(__fmul_rn(score, inward)))), cap, cap);
    }
    bool all_seen = key >= unmasked_begin && key + BLOCK_N <= item.position + 1;
    if (all_seen && !a.alibi_slopes) return;
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      int position = a.query(item, token(h)).position, behind = position - key - column(0);
      unsigned reach = position - a.window.first_key(position) + 1;
      if (a.alibi_slopes) {
        float slope = -__fdividef(a.alibi_slopes[head(h)], a.scale);
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; i++)
          if (i / 2 % 2 == h) scores[i] = __fmaf_rn(slope, behind - (i / 4 * 8 + i % 2), scores[i]);
      }
#pragma unroll
      for (int i = 0; i < BLOCK_N / 2; i++)
        if (i / 2 % 2 == h && unsigned(behind - (i / 4 * 8 + i % 2)) >= reach) scores[i] = -INFINITY;
    }
  }

  // earlier(i) is where this thread keeps accumulator i of the splits before.
  template <class Earlier>
  DEVICE void end_split(Earlier earlier) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      row_sum[h] = quad_sum(row_sum[h]);
      if (!has_earlier) continue;
      MergeAttnStates merge(earlier_max[h], row_max[h]);
      row_max[h] = merge.row_max, row_sum[h] = merge(earlier_sum[h], row_sum[h]);
#pragma unroll
      for (int i = 0; i < V_DIM / 2; i++)
        if (i / 2 % 2 == h) acc[i] = merge(earlier(i), acc[i]);
    }
  }

  template <class Earlier>
  DEVICE void begin_tile(int key, Earlier earlier) {
    if (key % SPLIT_KEYS || key == item.key_begin) return;
    end_split(earlier);
#pragma unroll
    for (int i = 0; i < V_DIM / 2; i++) earlier(i) = acc[i];
    for (int h = 0; h < 2; h++) earlier_max[h] = row_max[h], earlier_sum[h] = row_sum[h];
    has_earlier = true;
    begin_split();
  }

  template <class Earlier>
  DEVICE void finish(Earlier earlier) {
    end_split(earlier);
#pragma unroll
    for (int h = 0; h < 2; h++) {
      if (first_row + 8 * h >= item.tokens * a.group) break;
      item.partial == ALL_KEYS ? store_result(h) : store_partial(h);
    }
  }

  DEVICE void store_result(int h) const {
    T* out = static_cast<T*>(a.out) + (int64_t(item.token + token(h)) * a.heads + head(h)) * a.values.size +
             first_column + joined_column();
    float inverse = a.normalizer(head(h), row_max[h], row_sum[h]);
    auto word = [&](int i) { return pack<T>(__fmul_rn(acc[i], inverse), __fmul_rn(acc[i + 1], inverse)); };
    // All the shuffles come first, since each would wait for the store before it.
    uint2 pieces[V_DIM / 16];
#pragma unroll
    for (int n = 0; n < V_DIM / 16; n++)
      pieces[n] = join_fragments(word(8 * n + 2 * h), word(8 * n + 2 * h + 4));
    int end = columns(h) - joined_column();
#pragma unroll
    for (int n = 0; n < V_DIM / 16; n++)
      if (16 * n < end) reinterpret_cast<uint2*>(out)[4 * n] = pieces[n];
  }

  DEVICE void store_partial(int h) const {
    float* out = a.partial(a.query(item, token(h)).partial, head(h)) + first_column;
    int end = columns(h);
#pragma unroll
    for (int i = 2 * h; i < V_DIM / 2; i += 4)
      if (column(i) < end) *reinterpret_cast<float2*>(out + column(i)) = {acc[i], acc[i + 1]};
    if (end && first_column + column(0) == 0)
      *reinterpret_cast<float2*>(out + end) = {row_max[h], row_sum[h]};
  }
};
