// What the steps of a mixture of experts share. Dispatch sorts the (token, expert) pairs by expert.
#pragma once

#include "common/common.cuh"

// Some sorted rows that have one expert. Past the first `total` of a list, `count` is 0.
struct alignas(16) ExpertTile {
  int expert, first, count, total;

  DEVICE static ExpertTile load(const ExpertTile* from) {
    int4 fields = load_if<int4>(true, from);
    return {fields.x, fields.y, fields.z, fields.w};
  }
};

template <class T>
DEVICE const T* expert_bias(const void* biases, int expert, int size) {
  return biases ? static_cast<const T*>(biases) + int64_t(expert) * size : nullptr;
}
