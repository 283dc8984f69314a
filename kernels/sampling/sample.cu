// Draws a token as the argmax of the kept logits plus Gumbel noise, without sorting.
//
// First a block for each of a row's 16 parts finds its argmax, with noise and without, so that one row keeps
// many SMs busy. Then a block for each row chooses among those, and is done unless the row has a cut.
// Top-k finds its threshold by radix selection. Top-p needs none: it takes the argmax of a set that
// is too large, and accepts it if the likelier tokens hold less than p. If they hold more, every
// kept token is among them, so the argmax is taken again over those. The noise stays the same, and
// the result is the argmax of exactly the kept set, most often after one round.
#include "sampling/logits.cuh"

namespace {

constexpr float GREEDY_BELOW = 1e-5f;
constexpr int PARTS = 16, PART_THREADS = 512;

struct Part {
  Candidate top, noisy;  // each with its logit
};

struct Problem {
  const void* logits;
  int64_t stride;
  int size;
  const int64_t* slots;
  const int* positions;
  const float4* settings;  // by slot: temperature, top_k, top_p, min_p
  const uint64_t* seeds;
  Part* parts;  // [rows, PARTS]
};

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

DEVICE float uniform(uint64_t key, int id) {
  uint32_t bits = mix32(mix32(id ^ uint32_t(key)) + uint32_t(key >> 32));
  return fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}

DEVICE float gumbel(float u) { return -__logf(-log1pf(-u)); }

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

// A logit's score is its distance from the greatest, over the temperature, plus its noise.
struct Scores {
  Candidate top;
  float scale;
  uint64_t key;

  DEVICE Scores(const Problem& p, int slot, Candidate top)
      : top(top), scale(1 / p.settings[slot].x), key(mix64(mix64(p.seeds[slot]) + p.positions[blockIdx.x])) {}

  DEVICE float scaled(float value) const { return (value - top.value) * scale; }
  DEVICE Candidate of(Candidate token) const {
    return {scaled(token.value) + gumbel(uniform(key, token.id)), token.id};
  }

  // The likeliest token is always kept. Few others can beat it, as a cheap bound on the noise shows.
  template <class Row>
  DEVICE int argmax(Row logits, float floor) const {
    Candidate best = of(top);
    logits.each([&](float value, int id) {
      if (value >= floor && scaled(value) - __logf(uniform(key, id)) + 0.01f > best.value)
        best.keep_better(of({value, id}));
    });
    return block_best(best).id;
  }
};

template <class T>
__global__ void __launch_bounds__(PART_THREADS) sample_parts(const __grid_constant__ Problem p) {
  pdl_launch_dependents();
  int slot = p.slots[blockIdx.x], each = round_up(ceil_div(p.size, PARTS), 32), first = blockIdx.y * each;
  Logits<T, PART_THREADS> logits = {static_cast<const T*>(p.logits) + blockIdx.x * p.stride,
                                    min(first + each, p.size), first};
  Part part = {block_best(logits.thread_best()), Candidate::none()};
  if (p.settings[slot].x >= GREEDY_BELOW && isfinite(part.top.value)) {
    int id = Scores(p, slot, part.top).argmax(logits, -INFINITY);
    part.noisy = {float(logits.row[id]), id};
  }
  if (threadIdx.x == 0) p.parts[blockIdx.x * PARTS + blockIdx.y] = part;
}

// `id` is the argmax of the whole row.
template <class T>
DEVICE int apply_cuts(Logits<T> logits, Scores scores, float4 settings, int id) {
  auto [temperature, top_k, top_p, min_p] = settings;
  auto mass_from = [&](float floor) {
    float mass = 0;
    logits.each([&](float value, int) { mass += value >= floor ? __expf(scores.scaled(value)) : 0; });
    return block_sum(mass);
  };

  if (float(logits.row[id]) == scores.top.value) return id;
  float floor = scores.top.value + temperature * logf(min_p);
  if (0 < top_k && top_k < logits.size) floor = fmaxf(floor, kth_greatest(logits, top_k));
  float allowed_mass = top_p < 1 ? top_p * mass_from(floor) : 0;
  while (true) {
    if (float(logits.row[id]) < floor) id = scores.argmax(logits, floor);
    float value = logits.row[id];
    if (top_p >= 1 || value == scores.top.value) return id;
    floor = nextafterf(value, INFINITY);
    if (mass_from(floor) < allowed_mass) return id;
  }
}

template <class T>
__global__ void __launch_bounds__(LOGIT_THREADS, 1) sample_rows(int* out, const __grid_constant__ Problem p) {
  int slot = p.slots[blockIdx.x];
  pdl_wait();
  Part part = p.parts[blockIdx.x * PARTS + threadIdx.x % PARTS];
  Scores scores(p, slot, block_best(part.top));
  int id = scores.top.id;
  if (p.settings[slot].x >= GREEDY_BELOW && isfinite(scores.top.value)) {
    Logits<T> logits = {static_cast<const T*>(p.logits) + blockIdx.x * p.stride, p.size};
    id = apply_cuts(logits, scores, p.settings[slot], block_best(scores.of(part.noisy)).id);
  }
  // Logits that are not numbers must still give an id that the next step can look up.
  if (threadIdx.x == 0) out[blockIdx.x] = id < p.size ? id : 0;
}

void sample(Tensor out, Tensor logits, Tensor slots, Tensor positions, Tensor settings, Tensor seeds,
            Tensor parts) {
  REQUIRE(slots.dtype().bits == 64 && positions.dtype().bits == 32 && logits.stride(1) == 1);
  REQUIRE(parts.size(1) == PARTS);
  int rows = logits.size(0);
  Problem p = {data(logits),         logits.stride(0),       int(logits.size(1)),   data<int64_t>(slots),
               data<int>(positions), data<float4>(settings), data<uint64_t>(seeds), data<Part>(parts)};
  with_float_type(logits, [&]<class T>(T) {
    launch(sample_parts<T>, out, {.grid = dim3(rows, PARTS), .block = PART_THREADS}, p);
    launch(sample_rows<T>, out, {.grid = rows, .block = LOGIT_THREADS, .pdl = true}, data<int>(out), p);
  });
}

}  // namespace

EXPORT(sample);
