// Runs a step's items of attention, and then merges the splits that ran in parallel, four numbers a thread.
#include "attention/paged_attention.cuh"
#include "elementwise/fp8.cuh"

namespace {

constexpr int MERGE_THREADS = 128, MERGE_BLOCKS_PER_SM = 4;  // more would slow a step with no merges

// Takes four of a token's numbers through all its splits.
template <class T>
DEVICE uint2 merged(const Attention& a, Merge merge, int at) {
  float4 acc = {};
  float row_max = NO_SCORE, row_sum = 0;
#pragma unroll 4
  for (int s = a.window.first_key(merge.position) / SPLIT_KEYS; s <= merge.position / SPLIT_KEYS; s++) {
    const float* partial = a.partial(merge.partial + s * merge.stride, at / a.values.size);
    float4 next = *reinterpret_cast<const float4*>(partial + at % a.values.size);
    float2 scores = *reinterpret_cast<const float2*>(partial + a.values.size);
    MergeAttnStates merge_states(row_max, scores.x);
    row_max = merge_states.row_max, row_sum = merge_states(row_sum, scores.y);
    acc = {merge_states(acc.x, next.x), merge_states(acc.y, next.y), merge_states(acc.z, next.z),
           merge_states(acc.w, next.w)};
  }
  float inverse = a.normalizer(at / a.values.size, row_max, row_sum);
  return {pack<T>(__fmul_rn(acc.x, inverse), __fmul_rn(acc.y, inverse)),
          pack<T>(__fmul_rn(acc.z, inverse), __fmul_rn(acc.w, inverse))};
}

template <class T>
__global__ void __launch_bounds__(MERGE_THREADS) merge_attn_states(const Attention a, const Merge* merges) {
  pdl_launch_dependents();
  int quads = a.heads * a.values.size / 4, count = a.counts->merges * quads;
  pdl_wait();
  for (int i = blockIdx.x * MERGE_THREADS + threadIdx.x; i < count; i += gridDim.x * MERGE_THREADS) {
    Merge merge = merges[i / quads];
    static_cast<uint2*>(a.out)[int64_t(merge.token) * quads + i % quads] = merged<T>(a, merge, i % quads * 4);
  }
}

// The same with a block for each token, split or not, since a scale needs all of its heads.
template <class T>
__global__ void __launch_bounds__(1024)
    merge_to_fp8(const Attention a, const Merge* merges, uint8_t* out, int64_t out_stride, float fixed) {
  pdl_launch_dependents();
  __shared__ Merge own;
  bool found = false;
  for (int i = threadIdx.x; i < a.counts->merges; i += blockDim.x)
    if (merges[i].token == blockIdx.x) own = merges[i], found = true;
  bool split = __syncthreads_or(found);
  int size = a.heads * a.values.size;
  T* row = static_cast<T*>(a.out) + int64_t(blockIdx.x) * size;
  pdl_wait();
  if (split) {
    for (int at = threadIdx.x * 4; at < size; at += blockDim.x * 4)
      *reinterpret_cast<uint2*>(row + at) = merged<T>(a, own, at);
    __syncthreads();
  }
  quantize_row(out + blockIdx.x * out_stride, size, fixed, [&](int at) { return Vec8<T>::load(row + at); });
}

// With `quantized`, the result goes there, and `out` is scratch.
void paged_attention(Tensor out, Tensor queries, Tensor keys, Tensor values, Tensor block_table,
                     Tensor counts, Tensor items, Tensor cascade_queries, Tensor merges, Tensor partials,
                     bool hopper, bool short_step, int group, double scale, int window, bool chunked,
                     double soft_cap, double value_scale, OptionalTensor alibi_slopes, OptionalTensor sinks,
                     OptionalTensor selected, int sparse_block, OptionalTensor quantized, double fp8_scale) {
  int heads = queries.size(1), kv_heads = keys.size(1);
  REQUIRE((heads == 1 || queries.stride(1) == queries.size(2)) && scale > 0);
  Attention attention = {
      .out = data(out),
      .queries = data(queries),
      .keys = keys,
      .values = values,
      .block_table = {block_table, int(keys.size(2))},
      .counts = data<Counts>(counts),
      .items = data<WorkItem>(items),
      .cascade_queries = data<Query>(cascade_queries),
      .partials = data<float>(partials),
      .alibi_slopes = data<float>(alibi_slopes),
      .sinks = data<float>(sinks),
      .selection = {data<int>(selected), kv_heads, selected ? int(selected->size(2)) : 0,
                    std::countr_zero(unsigned(sparse_block))},
      .query_stride = queries.stride(0),
      .heads = heads,
      .group = group,
      .head_groups = heads / group,
      .groups_per_kv_head = heads / group / kv_heads,
      .group_inverse = (1 << 16) / group + 1,
      .pages = int(keys.size(0)),
      .window = {window, chunked},
      .scale = float(scale),
      .soft_cap = float(soft_cap),
      .value_scale = float(value_scale),
      .fp8 = keys.dtype().bits == 8,
  };
  if (!hopper) paged_attention_ampere(queries, attention);
  else if (short_step && suits_cluster_attention(queries, attention))
    cluster_attention_hopper(queries, attention);
  else paged_attention_hopper(queries, attention);
  with_half_type(queries, [&]<class T>(T) {
    if (quantized.has_value())
      return launch(merge_to_fp8<T>, queries, launch_quantizing(out, out.size(1)), attention,
                    data<Merge>(merges), data<uint8_t>(quantized), quantized.value().stride(0), fp8_scale);
    int blocks = std::min<int64_t>(ceil_div(out.numel() / 4, MERGE_THREADS), MERGE_BLOCKS_PER_SM * num_sms());
    launch(merge_attn_states<T>, queries, {.grid = blocks, .block = MERGE_THREADS, .pdl = true}, attention,
           data<Merge>(merges));
  });
}

}  // namespace

EXPORT(paged_attention);
