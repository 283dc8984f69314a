// Lists a step's work items of attention. One block, once a step for each shape of layer.
//
// A row of many tokens becomes several items. A row of few that is long beside the step's whole work
// becomes an item for each split of its keys, so that even one sequence fills the GPU.
// So does a row that shares much with another; `attention/cascade.cu` makes the items of its whole splits.
// Long items should not be left to the end. So the rows over the mean come first, and later tokens.
#include "attention/paged_attention.cuh"
#include "common/reduce.cuh"

namespace {

constexpr int ITEMS_PER_BLOCK = 4;  // a row runs in parallel if it is over this part of a block's share

struct Row {
  int slot, token, tokens, position, first_key;

  DEVICE int end() const { return position + tokens; }
  DEVICE int keys() const { return end() - first_key; }
};

struct Rows {
  const int *slots, *starts, *positions;
  int count, top_k, sparse_block;
  Window window;
  BlockTable block_table;

  // Rows get a page in common only from the prefix cache, so then all their keys before it are equal too.
  DEVICE int last_page(int slot, int split) const {
    return block_table.page(slot, (split + 1) * SPLIT_KEYS - 1);
  }

  // Whether another row has the first third of its keys. Less is not worth the partial results.
  DEVICE bool shares_prefix(const Row& row) const {
    int split = row.position / 3 / SPLIT_KEYS, page = last_page(row.slot, split), holders = 0;
#pragma unroll 8
    for (int i = 0; i < count; i++) {
      int position = starts[i + 1] > starts[i] ? positions[starts[i]] : 0;
      holders += (last_page(slots[i], split) == page) & (position / SPLIT_KEYS > split);
    }
    return holders > 1;
  }

  // With sparse attention each token is a row, and `slots` has one for each. Its own block is its last.
  DEVICE Row operator[](int i) const {
    if (i < 0) return {};
    if (top_k) {
      int position = min(positions[i], top_k - sparse_block + positions[i] % sparse_block);
      return slots[i] < 0 ? Row{} : Row{slots[i], i, 1, position};
    }
    int tokens = starts[i + 1] - starts[i], position = tokens ? positions[starts[i]] : 0;
    return tokens ? Row{slots[i], starts[i], tokens, position, window.first_key(position)} : Row{};
  }
};

// Without `readers` there is no cascade.
__global__ void __launch_bounds__(1024) plan(Counts* counts, WorkItem* items, Merge* merges, Reader* readers,
                                             int max_partials, Rows rows, int item_tokens, float share) {
  float keys = 0, lengths = 0, count = 0;
  int first_position = INT_MAX;
  for (int i = threadIdx.x; i < rows.count; i += blockDim.x) {
    Row row = rows[i];
    keys += float(ceil_div(row.tokens, item_tokens)) * row.keys();
    lengths += row.keys(), count += row.tokens > 0;
    if (row.tokens) first_position = min(first_position, row.position);
  }
  first_position = block_reduce(first_position, INT_MAX, [](int a, int b) { return min(a, b); });
  count = block_sum(count);
  float mean_length = block_sum(lengths) / fmaxf(count, 1);
  bool fills_gpu = count * share * ITEMS_PER_BLOCK >= 1;  // then two splits are not worth their merge
  float longest_serial = fmaxf(block_sum(keys) * share, fills_gpu ? 2 * SPLIT_KEYS : SPLIT_KEYS);

  int item_count = 0, merge_count = 0, partial_count = 0, reader_count = 0;
  // Reserves `count` places in a list, for every thread at once.
  auto reserve = [](int& used, int count) {
    Prefix prefix = block_prefix(count);
    used += prefix.total;
    return used - prefix.total + prefix.before;
  };
  int rounds = ceil_div(rows.count, blockDim.x);
  for (int round = 0; round < 2 * rounds; round++) {
    Row row = rows[rows.count - 1 - round % rounds * blockDim.x - threadIdx.x];
    if ((row.keys() > mean_length) != (round < rounds)) row = {};
    int first = row.first_key / SPLIT_KEYS, splits = ceil_div(row.end(), SPLIT_KEYS) - first;
    int tiles = ceil_div(row.tokens, item_tokens);
    bool shares =
        readers && row.position >= SPLIT_KEYS && 2 * row.tokens <= item_tokens && rows.shares_prefix(row);
    bool parallel = shares || (tiles == 1 && row.keys() > longest_serial);
    int partial = reserve(partial_count, parallel ? splits * row.tokens : 0);
    parallel &= partial + splits * row.tokens <= max_partials;
    int shared = shares && parallel ? row.position / SPLIT_KEYS : 0;  // splits
    WorkItem* item = items + reserve(item_count, parallel ? splits - shared : tiles);
    Reader* reader = readers ? readers + reserve(reader_count, shared * row.tokens) : nullptr;
    Merge* merge = merges + reserve(merge_count, parallel ? row.tokens : 0);
    if (parallel) {
      partial -= first * row.tokens;
      for (int s = 0; s < shared; s++)
        for (int t = 0, page = rows.last_page(row.slot, s); t < row.tokens; t++)
          *reader++ = {{row.token + t, row.position + t, partial + s * row.tokens + t},
                       row.slot,
                       s * SPLIT_KEYS,
                       page};
      for (int s = first + shared; s < first + splits; s++)
        *item++ = {row.slot,
                   row.token,
                   row.tokens,
                   row.position,
                   s * SPLIT_KEYS,
                   min((s + 1) * SPLIT_KEYS, row.end()),
                   partial + s * row.tokens};
      for (int t = 0; t < row.tokens; t++)
        merge[t] = {row.token + t, row.position + t, partial + t, row.tokens};
    } else {
      for (int t = (tiles - 1) * item_tokens; t >= 0; t -= item_tokens) {
        int tokens = min(item_tokens, row.tokens - t);
        *item++ = {row.slot, row.token + t, tokens, row.position + t, 0, row.position + t + tokens, ALL_KEYS};
      }
    }
  }
  if (threadIdx.x == 0) *counts = {item_count, merge_count, first_position, 0, reader_count, 0};
}

void plan_attention(Tensor counts, Tensor items, Tensor merges, OptionalTensor readers, Tensor slots,
                    Tensor starts, Tensor positions, Tensor block_table, int block_size, int item_tokens,
                    int head_groups, int window, bool chunked, int top_k, int sparse_block) {
  Rows rows = {data<int>(slots), data<int>(starts), data<int>(positions),     int(slots.size(0)), top_k,
               sparse_block,     {window, chunked}, {block_table, block_size}};
  int max_partials = merges.size(0);
  REQUIRE(positions.size(0) + max_partials <= items.size(0));
  launch(plan, counts, {.grid = 1, .block = std::clamp(round_up(rows.count, 32), 32, 1024)},
         data<Counts>(counts), data<WorkItem>(items), data<Merge>(merges), data<Reader>(readers),
         max_partials, rows, item_tokens, float(head_groups) / (num_sms() * ITEMS_PER_BLOCK));
}

}  // namespace

EXPORT(plan_attention);
