// Chooses a token's experts and their weights. A warp takes a token, and lane l the experts l, l + 32, ...
// Among equal scores the lower index wins.
#pragma once

#include "common/reduce.cuh"

constexpr int MAX_ROUTED = 512;

// The fields are those of `Routing` in `ops/moe/route.py`.
struct Router {
  const float *logits, *correction_bias, *expert_scales;
  int64_t stride;
  int experts, top_k, groups, top_groups, shared;
  bool sigmoid, renormalized, gated_shared;
  float scale;

  __host__ __device__ int choices() const { return top_k + shared; }
};

// Lane i has the token's choice i.
struct Choice {
  int expert;
  float weight;
};

DEVICE float sigmoid(float x) { return 1 / (1 + __expf(-x)); }

// Bit g says whether group g is among the best: by its best two scores with a sigmoid, else by its best.
template <int EACH>
DEVICE unsigned choose_groups(const Router& r, const float (&scores)[EACH]) {
  int lane = threadIdx.x % 32, size = r.experts / r.groups, rank = 0;
  float own = -INFINITY;
  for (int group = 0; group < r.groups; group++) {
    float2 best = {-INFINITY, -INFINITY};
    auto take = [&](float score) { best = {fmaxf(best.x, score), fmaxf(best.y, fminf(best.x, score))}; };
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (unsigned(32 * i + lane - group * size) < size) take(scores[i]);
    for (int lanes = 16; lanes; lanes /= 2) {
      float2 other = shuffle_xor(best, lanes);
      take(other.x), take(other.y);
    }
    if (lane == group) own = r.sigmoid ? best.x + best.y : best.x;
  }
  for (int group = 0; group < r.groups; group++) {
    float other = __shfl_sync(FULL_MASK, own, group);
    rank += other > own || (other == own && group < lane);
  }
  return __ballot_sync(FULL_MASK, lane < r.groups && rank < r.top_groups);
}

template <int EACH>
DEVICE Choice route(const Router& r, int token) {
  int lane = threadIdx.x % 32;
  const float* row = r.logits + token * r.stride;
  // A graph's padding may not be numbers, and must still choose experts.
  auto logit = [&](int expert) { return fminf(fmaxf(row[expert], -1e30f), 1e30f); };
  auto own_expert = [&](int i) { return min(32 * i + lane, r.experts - 1); };
  // No branch lies between the loads, so they are all in flight at once.
  float scores[EACH], max_logit = -INFINITY, shared_gate = logit(r.gated_shared ? r.experts : 0);
#pragma unroll
  for (int i = 0; i < EACH; i++) scores[i] = logit(own_expert(i)), max_logit = fmaxf(max_logit, scores[i]);
  if (r.correction_bias)
#pragma unroll
    for (int i = 0; i < EACH; i++) scores[i] = sigmoid(scores[i]) + r.correction_bias[own_expert(i)];
  unsigned allowed = r.groups > 1 ? choose_groups(r, scores) : 1, keys[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    int expert = 32 * i + lane, group = r.groups > 1 ? expert * r.groups / r.experts : 0;
    keys[i] = expert < r.experts && allowed >> group & 1 ? sort_key(scores[i]) : 0;
  }

  Choice own = {0, 0};
  for (int k = 0; k < r.top_k; k++) {
    unsigned best = 0, first = MAX_ROUTED;
#pragma unroll
    for (unsigned key : keys) best = max(best, key);
    best = __reduce_max_sync(FULL_MASK, best);
#pragma unroll
    for (int i = EACH - 1; i >= 0; i--) first = keys[i] == best ? 32 * i + lane : first;
    first = __reduce_min_sync(FULL_MASK, first);
#pragma unroll
    for (int i = 0; i < EACH; i++) keys[i] = 32 * i + lane == first ? 0 : keys[i];
    if (lane == k) own.expert = first;
  }

  max_logit = warp_max(max_logit);
  if (lane < r.top_k)
    own.weight = r.sigmoid ? sigmoid(logit(own.expert)) : __expf(logit(own.expert) - max_logit);
  float total = r.renormalized ? own.weight : 0;
  if (!r.sigmoid && !r.renormalized)
#pragma unroll
    for (int i = 0; i < EACH; i++) total += 32 * i + lane < r.experts ? __expf(scores[i] - max_logit) : 0;
  if (!r.sigmoid || r.renormalized) own.weight /= warp_sum(total) + 1e-20f;
  own.weight *= r.scale * (r.expert_scales ? r.expert_scales[own.expert] : 1);
  if (lane < r.top_k) return own;
  return {r.experts + lane - r.top_k, r.gated_shared ? sigmoid(shared_gate) : 1};
}
