// Runs a step's items of attention, and then merges the rows that were split.
#include <bit>

#include "attention/paged_attention.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int MERGE_THREADS = 128;

// Takes four of a token's numbers through all its segments.
template <class T>
DEVICE uint2 merged(const Attention& a, Merge merge, int at) {
  float4 sums = {};
  float greatest = NO_SCORE, weight = 0;
#pragma unroll 4
  for (int s = a.first_key(merge.position) / SEGMENT; s <= merge.position / SEGMENT; s++) {
    const float* partial = a.partial(merge.partial + s * merge.stride, at / a.head_size);
    float4 next = *reinterpret_cast<const float4*>(partial + at % a.head_size);
    float2 scores = *reinterpret_cast<const float2*>(partial + a.head_size);
    Blend blend(greatest, scores.x);
    greatest = blend.greatest, weight = blend(weight, scores.y);
    sums = {blend(sums.x, next.x), blend(sums.y, next.y), blend(sums.z, next.z), blend(sums.w, next.w)};
  }
  float inverse = __fdividef(a.value_scale, weight);
  return {pack<T>(__fmul_rn(sums.x, inverse), __fmul_rn(sums.y, inverse)),
          pack<T>(__fmul_rn(sums.z, inverse), __fmul_rn(sums.w, inverse))};
}

template <class T>
__global__ void __launch_bounds__(MERGE_THREADS) merge_segments(const Attention a, const Merge* merges) {
  allow_next();
  int quads = a.heads * a.head_size / 4, count = a.counts->merges * quads;
  await_previous();
  for (int i = blockIdx.x * MERGE_THREADS + threadIdx.x; i < count; i += gridDim.x * MERGE_THREADS) {
    Merge merge = merges[i / quads];
    static_cast<uint2*>(a.out)[int64_t(merge.token) * quads + i % quads] = merged<T>(a, merge, i % quads * 4);
  }
}

// The same with a block for each token, split or not, since a scale needs all of its heads.
template <class T>
__global__ void __launch_bounds__(1024)
    merge_to_fp8(const Attention a, const Merge* merges, uint8_t* out, int64_t out_stride, float fixed) {
  allow_next();
  __shared__ Merge own;
  bool found = false;
  for (int i = threadIdx.x; i < a.counts->merges; i += blockDim.x)
    if (merges[i].token == blockIdx.x) own = merges[i], found = true;
  bool split = __syncthreads_or(found);
  int size = a.heads * a.head_size;
  T* row = static_cast<T*>(a.out) + int64_t(blockIdx.x) * size;
  await_previous();
  if (split) {
    for (int at = threadIdx.x * 4; at < size; at += blockDim.x * 4)
      *reinterpret_cast<uint2*>(row + at) = merged<T>(a, own, at);
    __syncthreads();
  }
  quantize_row(out + blockIdx.x * out_stride, size, fixed, [&](int at) { return Eight<T>::load(row + at); });
}

// With `quantized`, the result goes there, and `out` is scratch.
void attend(Tensor out, Tensor queries, Tensor cache, Tensor block_table, Tensor counts, Tensor items,
            Tensor merges, Tensor partials, bool hopper, double scale, int window, double soft_cap,
            double value_scale, OptionalTensor alibi_slopes, OptionalTensor quantized, double fp8_scale) {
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
    if (quantized.has_value())
      return launch(merge_to_fp8<T>, queries, launch_quantizing(out, heads * head_size), attention,
                    data<Merge>(merges), data<uint8_t>(quantized), quantized.value().stride(0), fp8_scale);
    launch(merge_segments<T>, queries, {.grid = multiprocessors(), .block = MERGE_THREADS, .early = true},
           attention, data<Merge>(merges));
  });
}

}  // namespace

EXPORT(attend);
