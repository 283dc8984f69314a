// Draws a token as the argmax of the kept logits plus Gumbel noise, without sorting. A block a row.
//
// Top-k finds its threshold by radix selection. Top-p needs none: it takes the argmax of a set that
// is too large, and accepts it if the likelier tokens hold less than p. If they hold more, every
// kept token is among them, so the argmax is taken again over those. The noise stays the same, and
// the result is the argmax of exactly the kept set, most often after one round.
#include "sampling/logits.cuh"

namespace {

constexpr float GREEDY_BELOW = 1e-5f;

DEVICE uint64_t mix64(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

DEVICE uint32_t mix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

DEVICE float warp_uniform(uint64_t key, int id) {
  uint32_t bits = mix32(mix32(id ^ uint32_t(key)) + uint32_t(key >> 32));
  return fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}

DEVICE float gumbel(float warp_uniform) { return -__logf(-log1pf(-warp_uniform)); }

// Maps a float's bits to an integer that falls as the float rises, and back.
DEVICE uint32_t flip(uint32_t bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }

template <class T>
DEVICE float kth_greatest(Logits<T> logits, int k) {
  __shared__ int counts[2 * LOGIT_THREADS], found[2];
  uint32_t prefix = 0, known = 0;
#pragma unroll 1
  for (int shift = 22; shift >= 0; shift -= 11) {
    int bin = 2 * threadIdx.x;
    counts[bin] = counts[bin + 1] = 0;
    __syncthreads();
    logits.each([&](float value, int) {
      uint32_t key = flip(__float_as_uint(value));
      if ((key & known) == prefix) atomicAdd(&counts[key >> shift & 2047], 1);
    });
    __syncthreads();
    int before = block_prefix(counts[bin] + counts[bin + 1]).before;
    for (int i = bin; i < bin + 2; before += counts[i++])
      if (before < k && k <= before + counts[i]) found[0] = i, found[1] = k - before;
    __syncthreads();
    prefix |= uint32_t(found[0]) << shift, known |= 2047u << shift, k = found[1];
  }
  return __uint_as_float(flip(prefix));
}

template <class T>
DEVICE int draw(Logits<T> logits, Candidate top, float4 settings, uint64_t key) {
  auto [temperature, top_k, top_p, min_p] = settings;
  auto scaled = [&, scale = 1 / temperature](float value) { return (value - top.value) * scale; };
  auto mass_from = [&](float floor) {
    float mass = 0;
    logits.each([&](float value, int) { mass += value >= floor ? __expf(scaled(value)) : 0; });
    return block_sum(mass);
  };

  float floor = top.value + temperature * logf(min_p);
  if (0 < top_k && top_k < logits.size) floor = fmaxf(floor, kth_greatest(logits, top_k));
  float allowed_mass = top_p < 1 ? top_p * mass_from(floor) : 0;
  while (true) {
    // The likeliest token is always kept. Few others can beat it, as a cheap bound on the noise shows.
    Candidate best = {gumbel(warp_uniform(key, top.id)), top.id};
    logits.each([&](float value, int id) {
      float u = warp_uniform(key, id);
      if (value >= floor && scaled(value) - __logf(u) + 0.01f > best.value)
        best.keep_better({scaled(value) + gumbel(u), id});
    });
    int id = block_best(best).id;
    float value = logits.row[id];
    if (top_p >= 1 || value == top.value) return id;
    floor = nextafterf(value, INFINITY);
    if (mass_from(floor) < allowed_mass) return id;
  }
}

template <class T>
__global__ void __launch_bounds__(LOGIT_THREADS, 1)
    sample_rows(int* out, const T* rows, int64_t stride, int size, const int64_t* slots, const int* positions,
                const float4* settings, const uint64_t* seeds) {
  int row = blockIdx.x, slot = slots[row];
  Logits<T> logits = {rows + row * stride, size};
  Candidate top = block_best(logits.thread_best());
  int id = top.id;
  if (settings[slot].x >= GREEDY_BELOW && isfinite(top.value))
    id = draw(logits, top, settings[slot], mix64(mix64(seeds[slot]) + positions[row]));
  // Logits that are not numbers must still give an id that the next step can look up.
  if (threadIdx.x == 0) out[row] = id < size ? id : 0;
}

void sample(Tensor out, Tensor logits, Tensor slots, Tensor positions, Tensor settings, Tensor seeds) {
  REQUIRE(slots.dtype().bits == 64 && positions.dtype().bits == 32 && logits.stride(1) == 1);
  with_float_type(logits, [&]<class T>(T) {
    launch(sample_rows<T>, out, {.grid = logits.size(0), .block = LOGIT_THREADS}, data<int>(out),
           data<T>(logits), logits.stride(0), logits.size(1), data<int64_t>(slots), data<int>(positions),
           data<float4>(settings), data<uint64_t>(seeds));
  });
}

}  // namespace

EXPORT(sample);
