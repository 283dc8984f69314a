// What the kernels of the gated delta net and of Mamba-2 share.
//
// Both are computed in chunks of 16 tokens at fixed positions, for prefill and decode alike. A sequence keeps
// its state at a chunk's boundary and its inputs since, and each step recomputes the open chunk. A token's
// result depends only on those before it, so it has the same bits however the steps are cut. A decode step
// reads the state but seldom writes it, and a rejected draft has nothing to undo.
#pragma once

#include "common/mma.cuh"

constexpr int CHUNK = 16, CONV_WIDTH = 4, SLAB_BYTES = 8192;

struct alignas(16) Row {
  int slot, first_chunk;
  int token;                  // in the step, of position `start`
  int committed, start, end;  // positions: of the stored state, and of the step's tokens
  int commit;                 // where the step leaves the state
  int unused;

  DEVICE int chunks() const { return ceil_div(end - committed, CHUNK); }
};

// What a head's scan needs of a chunk. G is the running sum of the log decays, and q and k are not
// normalized.
template <class T>
struct Factors {
  T solve[CHUNK][CHUNK];                       // delta rule: from the values' errors to their updates
  T attend[CHUNK][CHUNK];                      // from the updates to the results, within the chunk
  float key_scale[CHUNK], query_scale[CHUNK];  // e^G over the norm: for what k and q read of the state
  float carry[CHUNK];                          // of an update, until the chunk's end
  float decay[CHUNK];                          // e^G
};

struct Recurrence {
  // [tokens, channels]: queries, keys and values, which are convolved; then the heads' dt, and their beta if
  // any
  const void* x;
  int64_t x_stride;
  const Row* rows;
  const int* chunk_rows;  // the number of chunks, and then each one's row

  // A sequence's state is a run of slabs over its pages. A layer has one for each 16 rows of each head's
  // [value size, key size], and then a ring of inputs as [slabs, ring, ring_width].
  char* pool;
  const int* page_table;
  int64_t plane_stride, table_stride;
  int planes, slabs_per_piece, first_slab, ring, ring_width;

  void *convolved, *factors;  // scratch: [chunks, CHUNK, convolved channels] and [chunks, heads]
  int key_heads, heads, key_size, value_size;
  bool delta;

  __host__ __device__ int conv_channels() const { return 2 * key_heads * key_size + heads * value_size; }
  DEVICE int channels() const { return round_up(conv_channels() + (1 + delta) * heads, 8); }

  DEVICE char* slab(int slot, int index) const {
    int piece = (first_slab + index) / slabs_per_piece,
        page = page_table[slot * table_stride + piece / planes];
    return pool + piece % planes * plane_stride +
           (int64_t(page) * slabs_per_piece + (first_slab + index) % slabs_per_piece) * SLAB_BYTES;
  }

  // The ring's row 0.
  template <class T>
  DEVICE T* ring_of(int slot, int channel) const {
    return reinterpret_cast<T*>(slab(slot, heads * value_size / 16 + channel / ring_width)) +
           channel % ring_width;
  }
};

struct RecurrenceWeights {
  const void *conv, *conv_bias;              // [CONV_WIDTH, convolved channels]; the bias may be null
  const float *decay_rate, *dt_bias, *skip;  // [heads]
  float dt_min, dt_max;
};

void prepare_chunks(Tensor x, const Recurrence& r, const RecurrenceWeights& weights, int max_chunks);
