// Runs a step's items of attention, and then merges the rows that were split.
#include <bit>

#include "attention.cuh"

namespace {

constexpr int MERGE_THREADS = 128;

// A thread takes four columns of one head of one token through all its segments.
template <class T>
__global__ void __launch_bounds__(MERGE_THREADS) merge_segments(const Attention a, const Merge* merges) {
  allow_next();
  int quads = a.head_size / 4, count = a.counts->merges * a.heads * quads;
  await_previous();
  for (int i = blockIdx.x * MERGE_THREADS + threadIdx.x; i < count; i += gridDim.x * MERGE_THREADS) {
    Merge merge = merges[i / quads / a.heads];
    int head = i / quads % a.heads, column = i % quads * 4;
    float4 sums = {};
    float greatest = NO_SCORE, weight = 0;
#pragma unroll 4
    for (int s = a.first_key(merge.position) / SEGMENT; s <= merge.position / SEGMENT; s++) {
      const float* partial = a.partial(merge.partial + s * merge.stride, head);
      float4 next = *reinterpret_cast<const float4*>(partial + column);
      float2 scores = *reinterpret_cast<const float2*>(partial + a.head_size);
      Blend blend(greatest, scores.x);
      greatest = blend.greatest, weight = blend(weight, scores.y);
      sums = {blend(sums.x, next.x), blend(sums.y, next.y), blend(sums.z, next.z), blend(sums.w, next.w)};
    }
    float inverse = __fdividef(a.value_scale, weight);
    T* out = static_cast<T*>(a.out) + (int64_t(merge.token) * a.heads + head) * a.head_size + column;
    *reinterpret_cast<uint2*>(out) = {pack<T>(__fmul_rn(sums.x, inverse), __fmul_rn(sums.y, inverse)),
                                      pack<T>(__fmul_rn(sums.z, inverse), __fmul_rn(sums.w, inverse))};
  }
}

void attend(Tensor out, Tensor queries, Tensor cache, Tensor block_table, Tensor counts, Tensor items,
            Tensor merges, Tensor partials, bool hopper, double scale, int window, double soft_cap,
            double value_scale, OptionalTensor alibi_slopes) {
  int heads = queries.size(1), head_size = queries.size(2), kv_heads = cache.size(2);
  REQUIRE((heads == 1 || queries.stride(1) == head_size) && cache.is_contiguous() && scale > 0);
  Attention attention = {
      .out = data(out),
      .queries = data(queries),
      .cache = data(cache),
      .block_table = data<int>(block_table),
      .counts = data<Counts>(counts),
      .items = data<Item>(items),
      .partials = data<float>(partials),
      .alibi_slopes = data<float>(alibi_slopes),
      .query_stride = queries.stride(0),
      .table_stride = block_table.stride(0),
      .heads = heads,
      .kv_heads = kv_heads,
      .group = heads / kv_heads,
      .head_size = head_size,
      .cache_blocks = int(cache.size(1)),
      .block_shift = std::countr_zero(unsigned(cache.size(3))),
      .window = window,
      .scale = float(scale),
      .soft_cap = float(soft_cap),
      .value_scale = float(value_scale),
      .fp8 = cache.dtype().bits == 8,
  };
  hopper ? attend_hopper(queries, attention) : attend_ampere(queries, attention);
  with_half_type(queries, [&]<class T>(T) {
    launch(merge_segments<T>, queries, {.grid = multiprocessors(), .block = MERGE_THREADS, .early = true},
           attention, data<Merge>(merges));
  });
}

}  // namespace

EXPORT(attend);
