// How kernels find a sequence's keys and values in the pool of pages. `models/cache_layout.py` lays it out.
#pragma once

#include <bit>

#include "common/common.cuh"

// Of one layer: [slots, max_blocks], in which block i stands at i % max_blocks.
struct BlockTable {
  const int* pages;
  int64_t stride;
  int max_blocks, block_shift;

  BlockTable(Tensor table, int block_size)
      : pages(data<int>(table)),
        stride(table.stride(0)),
        max_blocks(table.size(1)),
        block_shift(std::countr_zero(unsigned(block_size))) {}

  DEVICE int page(int slot, int position) const {
    unsigned block = position >> block_shift;
    return pages[slot * stride + (block < max_blocks ? block : block % max_blocks)];
  }
  DEVICE int offset(int position) const { return position & ((1 << block_shift) - 1); }
};

// Keys or values: [pages, kv_heads, block_size, size], with strides counted in numbers.
struct Paged {
  void* base = nullptr;
  int64_t page_stride = 0;
  int head_stride = 0, row_stride = 0, size = 0;

  Paged() = default;
  Paged(Tensor tensor)
      : base(data(tensor)),
        page_stride(tensor.stride(0)),
        row_stride(tensor.stride(2)),
        size(tensor.size(3)) {
    head_stride = tensor.size(2) * row_stride;
  }

  DEVICE int64_t at(int page, int head, int offset) const {
    return page * page_stride + head * head_stride + offset * row_stride;
  }
};
