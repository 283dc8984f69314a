// The logprob and rank of one token, and the likeliest few, for each row of logits. A block a row.
#include "sampling/logits.cuh"

namespace {

template <class T>
__global__ void __launch_bounds__(LOGIT_THREADS)
    logprobs_kernel(float* logprobs, int* ranks, int* top_ids, float* top_logprobs, int top, const T* rows,
                    int64_t stride, int size, const int* token_ids) {
  int row = blockIdx.x;
  Logits<T> logits = {rows + row * stride, size};
  Candidate chosen = {float(logits.row[token_ids[row]]), token_ids[row]};
  Candidate mine = logits.thread_best(), best = block_best(mine);

  float greatest = best.value, mass = 0;
  int ahead = 0;
  logits.each([&](float value, int id) {
    mass += __expf(value - greatest);
    ahead += Candidate{value, id}.beats(chosen);
  });
  float log_mass = logf(block_sum(mass));
  ahead = block_sum(ahead);
  if (threadIdx.x == 0) logprobs[row] = chosen.value - greatest - log_mass, ranks[row] = 1 + ahead;

  for (int place = 0; place < top; place++) {
    if (threadIdx.x == 0) {
      top_ids[row * top + place] = min(best.id, size - 1);
      top_logprobs[row * top + place] = best.value - greatest - log_mass;
    }
    // Only the thread that held the winner looks for its next best.
    if (mine.id == best.id) {
      mine = Candidate::none();
      logits.each([&](float value, int id) {
        if (best.beats({value, id})) mine.keep_better({value, id});
      });
    }
    best = block_best(mine);
  }
}

void gather_logprobs(Tensor logprobs, Tensor ranks, Tensor top_ids, Tensor top_logprobs, Tensor logits,
                     Tensor token_ids) {
  REQUIRE(token_ids.dtype().bits == 32 && token_ids.is_contiguous() && logits.stride(1) == 1);
  with_float_type(logits, [&]<class T>(T) {
    launch(logprobs_kernel<T>, logits, {.grid = logits.size(0), .block = LOGIT_THREADS},
           data<float>(logprobs), data<int>(ranks), data<int>(top_ids), data<float>(top_logprobs),
           top_ids.size(1), data<T>(logits), logits.stride(0), logits.size(1), data<int>(token_ids));
  });
}

}  // namespace

EXPORT(gather_logprobs);
