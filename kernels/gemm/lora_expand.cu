// LoRA's expand: adds each token's adapter to a GEMM's outputs, and may gate them.
//
// A warp takes 16 tokens and two strips of 16 outputs: neighbours, or gates and their ups. A strip is two
// MMAs, dealt out so that a lane ends with four neighbours of each of its two tokens. All tokens are
// multiplied by each slot that one of them uses, and a token keeps only the result of its own.
#include "common/mma.cuh"
#include "elementwise/activation.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int MAX_MIXED_TOKENS = 512;  // more are mostly prompts, whose neighbouring tokens share a slot

struct Expansion {
  int count, outputs, rank, parts, ends[2];  // of the first two parts' outputs
  SigmoidGate gate;

  DEVICE int part_of(int output) const { return (output >= ends[0]) + (output >= ends[1]); }
};

// The adapters of a warp's tokens. Lane t looks up token t.
struct Users {
  int own_slot, most_used, slot[2], used[2];  // the last two, of this lane's tokens in an MMA
  unsigned firsts;                            // a lane for each slot

  DEVICE Users(const int* adapters, const int* ranks, int count) {
    int lane = threadIdx.x % 32, token = blockIdx.y * 16 + lane;
    own_slot = lane < 16 && token < count ? adapters[token] : -1;
    int own_used = own_slot < 0 ? 0 : ranks[own_slot];
    firsts = __ballot_sync(FULL_MASK, __ffs(__match_any_sync(FULL_MASK, own_slot)) - 1 == lane && own_used);
    most_used = __reduce_max_sync(FULL_MASK, own_used);
    for (int h = 0; h < 2; h++) {
      slot[h] = __shfl_sync(FULL_MASK, own_slot, lane / 4 + 8 * h);
      used[h] = __shfl_sync(FULL_MASK, own_used, lane / 4 + 8 * h);
    }
  }

  // Takes a slot out of `left`; -1 if there is none.
  DEVICE int take(unsigned& left) const {
    int taken = __shfl_sync(FULL_MASK, own_slot, left ? __ffs(left) - 1 : 31);
    left &= left - 1;
    return taken;
  }
};

template <class T, bool GATED, int SLOTS_AT_ONCE>
struct Strips {
  const Expansion& e;
  const T* up;
  int lane = threadIdx.x % 32, warp = blockIdx.x * WARPS + threadIdx.x / 32;
  int width = GATED ? e.outputs / 2 : e.outputs;
  float acc[2][2][4] = {};

  DEVICE int64_t token(int h) const { return blockIdx.y * 16 + lane / 4 + 8 * h; }
  DEVICE int output(int s, int i) const { return GATED ? warp * 16 + s * width + i : warp * 32 + s * 16 + i; }
  DEVICE bool exists(int s, int i) const { return output(GATED ? 0 : s, i) < width; }
  DEVICE const T* of_slot(int slot) const { return up + int64_t(slot) * (e.outputs * e.rank); }

  DEVICE void prefetch_weights(const Users& users) const {
    for (unsigned left = users.firsts; left;)
      if (int slot = users.take(left); exists(lane / 16, lane % 16))
        prefetch(of_slot(slot) + output(lane / 16, lane % 16) * e.rank);
  }

  // Adds 16 of the rank, for the outputs that are `later` parts after their strip's first.
  DEVICE void add(const Users& users, const T* shrunk, int first, int later) {
    uint2 a[2][2];
    int at = first + lane % 4 * 4, rows[2][2];
    for (int s = 0; s < 2; s++)
      for (int n = 0; n < 2; n++) {
        int part = e.part_of(output(s, 0)) + later, i = lane / 8 * 4 + n * 2 + lane / 4 % 2;
        a[s][n] = load_if<uint2>(first < users.used[n] && part < e.parts,
                                 shrunk + (token(n) * e.parts + part) * e.rank + at);
        rows[s][n] = exists(s, i) && e.part_of(output(s, i)) == part ? output(s, i) * e.rank + at : -1;
      }
#pragma unroll 1
    for (unsigned left = users.firsts; left;) {
      int slots[SLOTS_AT_ONCE];
      uint2 b[SLOTS_AT_ONCE][2][2];
#pragma unroll
      for (int k = 0; k < SLOTS_AT_ONCE; k++) {
        slots[k] = users.take(left);
        for (int i = 0; i < 4; i++)
          b[k][i / 2][i % 2] = load_if<uint2>(slots[k] >= 0 && rows[i / 2][i % 2] >= 0,
                                              of_slot(slots[k]) + rows[i / 2][i % 2]);
      }
#pragma unroll
      for (int k = 0; k < SLOTS_AT_ONCE; k++) {
        if (slots[k] < 0) break;
        for (int s = 0; s < 2; s++)
          for (int n = 0; n < 2; n++) {
            float (&own)[4] = acc[s][n], added[4] = {own[0], own[1], own[2], own[3]};
            mma<T>(added, {a[s][0].x, a[s][1].x, a[s][0].y, a[s][1].y}, b[k][s][n].x, b[k][s][n].y);
            for (int i = 0; i < 4; i++)
              if (users.slot[i / 2] == slots[k]) own[i] = added[i];
          }
      }
    }
  }

  DEVICE void consume(const Users& users, const T* shrunk) {
    auto crosses = [&](int s) { return e.part_of(output(s, 15)) != e.part_of(output(s, 0)); };
#pragma unroll 1
    for (int later = 0; later <= (crosses(0) || crosses(1)); later++)
#pragma unroll 1
      for (int first = 0; first < users.most_used; first += 16) add(users, shrunk, first, later);
  }
};

template <class T, bool GATED, int SLOTS_AT_ONCE>
__global__ void __launch_bounds__(WARPS * 32, SLOTS_AT_ONCE > 1 ? 4 : 7)
    expand_tiles(T* out, const T* base, const T* shrunk, const T* up, const int* ranks, const int* adapters,
                 const __grid_constant__ Expansion e) {
  pdl_launch_dependents();
  Users users(adapters, ranks, e.count);
  Strips<T, GATED, SLOTS_AT_ONCE> strips = {e, up};
  if (SLOTS_AT_ONCE > 1) strips.prefetch_weights(users);
  pdl_wait();
  int i = threadIdx.x % 4 * 4;
  auto changes = [&](int s, int h) {
    return (GATED ? strips.token(h) < e.count : users.used[h] > 0) && strips.exists(s, i);
  };
  uint2 before[2][2];
  for (int s = 0; s < 2; s++)
    for (int h = 0; h < 2; h++)
      before[s][h] = load_if<uint2>(changes(s, h), base + strips.token(h) * e.outputs + strips.output(s, i));
  strips.consume(users, shrunk);
#pragma unroll
  for (int h = 0; h < 2; h++) {
    auto added = [&](int s, int n) {
      float2 two = unpack<T>(n ? before[s][h].y : before[s][h].x);
      return pack<T>(two.x + strips.acc[s][n][2 * h], two.y + strips.acc[s][n][2 * h + 1]);
    };
    auto result = [&](int s, int n) {
      return GATED ? e.gate.times<T>(added(0, n), added(1, n)) : added(s, n);
    };
    for (int s = 0; s < (GATED ? 1 : 2); s++)
      if (changes(s, h))
        *reinterpret_cast<uint2*>(out + strips.token(h) * strips.width + strips.output(s, i)) = {
            result(s, 0), result(s, 1)};
  }
}

// Gated if out is half as wide as base. Else they are the same.
void expand(Tensor out, Tensor base, Tensor shrunk, Tensor up, Tensor ranks, Tensor adapters, int first_end,
            int second_end, int activation) {
  int count = base.size(0), outputs = base.size(1), rank = up.size(2), parts = shrunk.size(1) / rank;
  REQUIRE(out.size(1) % 8 == 0 && first_end % 8 == 0 && second_end % 8 == 0);
  REQUIRE(base.is_contiguous() && shrunk.is_contiguous());
  Expansion e = {count, outputs, rank, parts, {first_end, second_end}, SigmoidGate::of(activation)};
  Launch how = {
      .grid = dim3(ceil_div(outputs, WARPS * 32), ceil_div(count, 16)), .block = WARPS * 32, .pdl = true};
  with_half_type(out, [&]<class T>(T) {
    with_constant<1, 4>(count > MAX_MIXED_TOKENS ? 1 : 4, [&](auto n) {
      launch(out.size(1) == outputs ? expand_tiles<T, false, n> : expand_tiles<T, true, n>, out, how,
             data<T>(out), data<T>(base), data<T>(shrunk), data<T>(up), data<int>(ranks), data<int>(adapters),
             e);
    });
  });
}

}  // namespace

EXPORT(expand);
