// Lists a step's rows and chunks for the recurrent layers, and moves each state's position on. One block.
#include "common/reduce.cuh"
#include "recurrent/recurrent.cuh"

namespace {

__global__ void __launch_bounds__(1024)
    plan(Row* rows, int* chunk_rows, int* committed, const int* commits, const int* slots, const int* starts,
         const int* positions, int count) {
  int chunks = 0;
  for (int first = 0; first < count; first += blockDim.x) {
    int i = first + threadIdx.x, tokens = i < count ? starts[i + 1] - starts[i] : 0;
    Row row = {};
    if (tokens) {
      int slot = slots[i], start = positions[starts[i]], end = start + tokens;
      int commit = max(committed[slot], min(commits[slot], end / CHUNK * CHUNK));
      row = {slot, 0, starts[i], committed[slot], start, end, commit};
      committed[slot] = commit;
    }
    Prefix prefix = block_prefix(row.chunks());
    row.first_chunk = chunks + prefix.before, chunks += prefix.total;
    for (int c = 0; c < row.chunks(); c++) chunk_rows[1 + row.first_chunk + c] = i;
    if (i < count) rows[i] = row;
  }
  if (threadIdx.x == 0) chunk_rows[0] = chunks;
}

void plan_recurrence(Tensor rows, Tensor chunk_rows, Tensor committed, Tensor commits, Tensor slots,
                     Tensor starts, Tensor positions) {
  int count = rows.size(0);
  launch(plan, rows, {.grid = 1, .block = std::clamp(round_up(count, 32), 32, 1024)}, data<Row>(rows),
         data<int>(chunk_rows), data<int>(committed), data<int>(commits), data<int>(slots), data<int>(starts),
         data<int>(positions), count);
}

}  // namespace

EXPORT(plan_recurrence);
