// Lists a step's items of attention. One block, once a step.
//
// A wide row becomes several items of a few tokens. A narrow row that is long beside the step's
// whole work becomes an item for each segment, so that even one sequence fills the card.
// Long items should not be left to the end. So the rows over the mean come first, and later tokens.
#include "attention/paged_attention.cuh"
#include "common/reduce.cuh"

namespace {

constexpr int ITEMS_PER_BLOCK = 4;  // a row is split if it is over this part of a block's share

struct Row {
  int slot, token, width, position;

  DEVICE int length() const { return position + width; }
};

__global__ void __launch_bounds__(1024)
    plan(Counts* counts, WorkItem* items, Merge* merges, int most_partials, const int* slots,
         const int* starts, const int* positions, int rows, int item_tokens, float share) {
  auto row_at = [&](int i) -> Row {
    int width = i >= 0 ? starts[i + 1] - starts[i] : 0;
    return width ? Row{slots[i], starts[i], width, positions[starts[i]]} : Row{};
  };
  float keys = 0, lengths = 0, count = 0;
  for (int i = threadIdx.x; i < rows; i += blockDim.x) {
    Row row = row_at(i);
    keys += float(ceil_div(row.width, item_tokens)) * row.length();
    lengths += row.length(), count += row.width > 0;
  }
  count = block_sum(count);
  float mean_length = block_sum(lengths) / fmaxf(count, 1);
  bool fills_card = count * share * ITEMS_PER_BLOCK >= 1;  // then two segments are not worth their merge
  float longest_unsplit = fmaxf(block_sum(keys) * share, fills_card ? 2 * SPLIT_KEYS : SPLIT_KEYS);

  int item_count = 0, merge_count = 0, partial_count = 0;
  // Reserves `count` places in a list, for every thread at once.
  auto reserve = [](int& used, int count) {
    Prefix prefix = block_prefix(count);
    used += prefix.total;
    return used - prefix.total + prefix.before;
  };
  int rounds = ceil_div(rows, blockDim.x);
  for (int round = 0; round < 2 * rounds; round++) {
    Row row = row_at(rows - 1 - round % rounds * blockDim.x - threadIdx.x);
    if ((row.length() > mean_length) != (round < rounds)) row = {};
    int splits = ceil_div(row.length(), SPLIT_KEYS), tiles = ceil_div(row.width, item_tokens);
    bool split = tiles == 1 && row.length() > longest_unsplit;
    int partial = reserve(partial_count, split ? splits * row.width : 0);
    split &= partial + splits * row.width <= most_partials;
    WorkItem* item = items + reserve(item_count, split ? splits : tiles);
    Merge* merge = merges + reserve(merge_count, split ? row.width : 0);
    if (split) {
      for (int s = 0; s < splits; s++)
        item[s] = {row.slot,
                   row.token,
                   row.width,
                   row.position,
                   s * SPLIT_KEYS,
                   min((s + 1) * SPLIT_KEYS, row.length()),
                   partial + s * row.width};
      for (int t = 0; t < row.width; t++)
        merge[t] = {row.token + t, row.position + t, partial + t, row.width};
    } else {
      for (int t = (tiles - 1) * item_tokens; t >= 0; t -= item_tokens) {
        int tokens = min(item_tokens, row.width - t);
        *item++ = {row.slot, row.token + t, tokens, row.position + t, 0, row.position + t + tokens, -1};
      }
    }
  }
  if (threadIdx.x == 0) *counts = {item_count, merge_count, 0};
}

void plan_attention(Tensor counts, Tensor items, Tensor merges, Tensor slots, Tensor starts, Tensor positions,
                    int item_tokens, int kv_heads) {
  int rows = slots.size(0), most_partials = merges.size(0);
  REQUIRE(positions.size(0) + most_partials <= items.size(0));
  launch(plan, counts, {.grid = 1, .block = std::clamp(round_up(rows, 32), 32, 1024)}, data<Counts>(counts),
         data<WorkItem>(items), data<Merge>(merges), most_partials, data<int>(slots), data<int>(starts),
         data<int>(positions), rows, item_tokens, float(kv_heads) / (num_sms() * ITEMS_PER_BLOCK));
}

}  // namespace

EXPORT(plan_attention);
