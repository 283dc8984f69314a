// One-shot all-reduce of a few rows, over memory that the ranks of a node share. A block takes one row.
//
// It writes its row to every other rank's inbox and raises a flag there, waits for the others' flags, and
// adds all rows in rank order. So every rank gets the bits of `distributed/ordered_sum.cu`.
// A row's rounds alternate between two places. A rank cannot be two rounds ahead of another, since it needs
// that one's flag for the round between.
#pragma once

#include "common/common.cuh"

// As in `ops/distributed/custom_all_reduce.py`.
constexpr int MAX_RANKS = 8, MAX_ROWS = 128, MAX_ROW_SIZE = 8192;

struct Inbox {
  unsigned rounds[MAX_ROWS];            // that its own rank has done
  unsigned flags[MAX_ROWS][MAX_RANKS];  // the last round whose row has arrived
  uint4 rows[MAX_RANKS][2][MAX_ROWS][MAX_ROW_SIZE / 8];
};

struct AllReduce {
  Inbox* inboxes[MAX_RANKS];
  int rank, size = 1;
  int64_t patience;  // nanoseconds after which a wait gives up, and the sum is wrong; 0 for never

  // `peers` is int64 on the host: the rank, the patience, and each inbox's address.
  AllReduce(OptionalTensor peers, Tensor x) {
    if (!peers) return;
    const int64_t* fields = data<int64_t>(peers);
    rank = fields[0], patience = fields[1], size = peers->size(0) - 2;
    REQUIRE(size <= MAX_RANKS && x.size(0) <= MAX_ROWS && x.size(1) <= MAX_ROW_SIZE);
    for (int i = 0; i < size; i++) inboxes[i] = reinterpret_cast<Inbox*>(fields[2 + i]);
  }

  // Replaces the block's row by the sum. each_piece(body) calls body(piece, at) for a thread's pieces of it.
  template <class T, class EachPiece>
  DEVICE void operator()(Vec8<T>* row, EachPiece each_piece) const {
    Inbox& own = *inboxes[rank];
    unsigned round = __ldcg(&own.rounds[blockIdx.x]) + 1;
    each_piece([&](int piece, int at) {
      for (int to = 0; to < size; to++)
        inboxes[to]->rows[rank][round % 2][blockIdx.x][at / 8] = reinterpret_cast<uint4&>(row[piece]);
    });
    __syncthreads();
    if (int other = threadIdx.x; other < size) {
      asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&inboxes[other]->flags[blockIdx.x][rank]), "r"(round)
                   : "memory");
      wait(own.flags[blockIdx.x][other], round);
    }
    __syncthreads();
    if (threadIdx.x == 0) own.rounds[blockIdx.x] = round;
    each_piece([&](int piece, int at) {
      uint4 terms[MAX_RANKS];
      float acc[8] = {};
#pragma unroll
      for (int from = 0; from < MAX_RANKS; from++)
        terms[from] = load_if<uint4>(from < size, &own.rows[from][round % 2][blockIdx.x][at / 8]);
#pragma unroll
      for (uint4& term : terms)
        for (int i = 0; i < 8; i++) acc[i] += reinterpret_cast<Vec8<T>&>(term)[i];
      for (int i = 0; i < 8; i++) row[piece].set(i, acc[i]);
    });
  }

  DEVICE void wait(const unsigned& flag, unsigned round) const {
    auto now = [] {
      int64_t time;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
      return time;
    };
    unsigned seen;
    int64_t began = patience ? now() : 0;
    do asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(&flag) : "memory");
    while (int(seen - round) < 0 && (!patience || now() - began < patience));
  }
};
