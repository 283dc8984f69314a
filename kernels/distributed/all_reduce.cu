// The all-reduce of `distributed/all_reduce.cuh` alone, where no norm follows. A thread takes eight numbers.
#include "distributed/all_reduce.cuh"

namespace {

template <class T>
__global__ void __launch_bounds__(MAX_ROW_SIZE / 8)
    all_reduce_rows(T* x, int size, const __grid_constant__ AllReduce sum) {
  pdl_launch_dependents();
  pdl_wait();
  int at = threadIdx.x * 8;
  x += blockIdx.x * size;
  Vec8<T> row = Vec8<T>::load(x + min(at, size - 8));
  sum(&row, [&](auto body) {
    if (at < size) body(0, at);
  });
  if (at < size) row.store(x + at);
}

void all_reduce(Tensor x, Tensor peers) {
  int size = x.size(1);
  REQUIRE(size % 8 == 0 && x.is_contiguous());
  Launch how = {.grid = x.size(0), .block = round_up(size / 8, 32), .pdl = true};
  with_half_type(x, [&]<class T>(T) { launch(all_reduce_rows<T>, x, how, data<T>(x), size, {peers, x}); });
}

int64_t inbox_bytes() { return sizeof(Inbox); }

}  // namespace

EXPORT(all_reduce);
EXPORT(inbox_bytes);
