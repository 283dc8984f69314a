// Passes over one row of logits by one block.
#pragma once

#include "common/reduce.cuh"

constexpr int LOGIT_THREADS = 1024;

struct Candidate {
  float value;
  int id;

  DEVICE static Candidate none() { return {-INFINITY, INT32_MAX}; }
  // Among equals the lower id wins. What is not a number never does.
  DEVICE bool beats(Candidate other) const {
    return value > other.value || (value == other.value && id < other.id);
  }
  DEVICE void keep_better(Candidate other) {
    if (other.beats(*this)) *this = other;
  }
};

DEVICE Candidate block_best(Candidate mine) {
  return block_reduce(mine, Candidate::none(), [](Candidate a, Candidate b) { return a.beats(b) ? a : b; });
}

template <class T, int THREADS = LOGIT_THREADS>
struct Logits {
  const T* row;
  int size, first = 0;

  // Calls visit(value, id) on this thread's share, with many loads in flight.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    constexpr int AHEAD = 16;
    int id = first + threadIdx.x;
    for (; id + (AHEAD - 1) * THREADS < size; id += AHEAD * THREADS) {
      T values[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) values[i] = row[id + i * THREADS];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) visit(float(values[i]), id + i * THREADS);
    }
#pragma unroll 4
    for (; id < size; id += THREADS) visit(float(row[id]), id);
  }

  DEVICE Candidate thread_best() const {
    Candidate best = Candidate::none();
    each([&](float value, int id) { best.keep_better({value, id}); });
    return best;
  }
};
