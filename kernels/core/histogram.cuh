// A histogram of keys in shared memory. A bin holds either the number of its keys or their mass.
#pragma once
#include "core/reduce.cuh"
#include "core/softmax.cuh"

constexpr int BINS = 256;

// A 64-bit sum that is built from native 32-bit atomics. The lanes spread their additions over
// several low words, so that a row of ties causes little more contention than any other row.
struct alignas(16) Bin {
  u32 lows[7], high;

  __device__ u32* low() { return lows + lane() % 7; }

  // Adds to this lane's low word, and returns the carry that must still be added to `high`.
  __device__ u32 add_low(u64 x) { return (x + atomicAdd(low(), u32(x))) >> 32; }

  __device__ void add(u64 x) {
    if (const u32 carry = add_low(x)) atomicAdd(&high, carry);
  }

  __device__ u64 total() const {
    u64 sum = u64(high) << 32;
#pragma unroll
    for (const u32 low : lows) sum += low;
    return sum;
  }
};

struct KeyRange {
  Key low, high;  // both ends are included
};

// Splits a range of keys into bins, best first. The last bin takes all that is left.
//
// The bins are equal steps either of value or of key. Steps of value spread logits well, and steps
// of key separate what values cannot, such as ties. Either step is a power of two, so that a bin's
// ends are exact. Tied tokens within one chunk always share a bin.
struct Binning {
  static constexpr float ROUNDING_BIAS = 0x1.8p23f;  // adding this rounds a float to a whole number
  static constexpr float TYPICAL_SPAN = 31;  // about the range of a model's logits
  float bins_per_unit;  // bins per unit of value, or 0 if the bins are steps of key
  int shift;
  u32 first;  // what `quantise` gives for the range's best key

  Binning() = default;

  // The range may reach far below every key, so steps of value cover at most `max_span` of it.
  // Steps of key take 8 bits off any range, so they suit every round of a search but the first.
  __device__ Binning(KeyRange range, bool by_value, float max_span = TYPICAL_SPAN) {
    const float top = value_of(range.high), span = fminf(top - value_of(range.low), max_span);
    bins_per_unit = __uint_as_float(__float_as_uint(__fdividef(BINS - 2, span)) & 0x7f800000);
    if (!(by_value && span > 1e-30f && fabsf(top) * bins_per_unit < 0x1p21f)) bins_per_unit = 0;
    shift = max(__ffs(CHUNK) - 1, 64 - __clzll(range.high - range.low) - (__ffs(BINS) - 1));
    first = quantise(top, range.high);
  }

  __device__ u32 quantise(float x, Key key) const {
    return bins_per_unit ? __float_as_uint(fma_down(x, bins_per_unit, ROUNDING_BIAS))
                         : u32(key >> shift);
  }

  // Returns a token's bin. The result is a valid bin even for a token outside the range.
  __device__ u32 of(float x, Key key) const { return min(first - quantise(x, key), BINS - 1u); }

  // Returns the part of `range` that falls into one bin.
  __device__ KeyRange bin_range(KeyRange range, int bin) const {
    const auto lowest_in = [&](int bin) {
      if (!bins_per_unit) return (range.high >> shift) - bin << shift;
      return lowest_key(ieee_div(__uint_as_float(first - bin) - ROUNDING_BIAS, bins_per_unit));
    };
    return {bin == BINS - 1 ? range.low : max(range.low, lowest_in(bin)),
            bin == 0 ? range.high : lowest_in(bin - 1) - 1};
  }
};

// What each key adds to a total: 1 if `unit` is 0, and otherwise its weight in fixed point.
struct CountOrMass {
  Weights weights;
  float unit;

  __device__ static CountOrMass by_count() { return {}; }

  // Chooses the unit so that the whole row weighs about 2^42. That is exact enough for 2^21 tokens,
  // and small enough that few additions to a Bin carry.
  __device__ static CountOrMass by_mass(Weights weights, float row_weight) {
    return {weights, __uint_as_float((254 + 42 - (__float_as_uint(row_weight) >> 23)) << 23)};
  }

  __device__ u64 mass(float x) const { return __float2ull_rn(weights.of(x) * unit); }
  __device__ u64 of(float x) const { return unit ? mass(x) : 1; }
  __device__ float weight(u64 mass) const { return __fdividef(float(mass), unit); }
};

// One thread's handle on a histogram that the whole block fills.
struct Histogram {
  Bin* bins;
  Binning binning;
  CountOrMass measure;

  // Empties the bins. The whole block calls this, between barriers.
  __device__ void clear() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < BINS; i += blockDim.x) bins[i] = {};
  }

  __device__ __forceinline__ void add(float x, Key key, u32 times = 1) const {
    bins[binning.of(x, key)].add(times * measure.of(x));
  }

  // Adds N tokens, skipping those that are NaN. There are few branches, so that the latencies of
  // the atomics overlap.
  template <int N>
  __device__ __forceinline__ void add_several(const float (&x)[N], const u32 (&ids)[N]) const {
    Bin* to[N];
    const auto by_key = [&](int n) { return binning.of(0, make_key(to_ordered(x[n]), ids[n])); };
    if (binning.bins_per_unit) unrolled<N>([&](int n) { to[n] = bins + binning.of(x[n], 0); });
    else unrolled<N>([&](int n) { to[n] = bins + by_key(n); });
    if (!measure.unit)
      return unrolled<N>([&](int n) { atomicAdd(to[n]->low(), u32(x[n] == x[n])); });
    u32 carries[N], any = 0;
    unrolled<N>([&](int n) {
      any |= carries[n] = to[n]->add_low(measure.mass(float_max<false>(x[n], -INF)));
    });
    if (any) unrolled<N>([&](int n) { atomicAdd(&to[n]->high, carries[n]); });
  }
};

// The total that a selection must reach, counting from the best key. It is `amount` or, if that is
// 0, `fraction` of the sum over all keys.
struct Target {
  u64 amount;
  float fraction;

  // The last factor undoes the fraction's rounding to float32, so that 0.1 of ten equal tokens is
  // exactly one token.
  __device__ u64 of(u64 total) const {
    return amount ? amount : max(u64(ceil(double(total) * fraction * (1 - 0x1p-22))), 1ull);
  }
};

struct FoundBin {
  int bin;                // BINS if all the bins together fall short of the target
  u64 before, inclusive;  // the running total without this bin, and with it
  u64 remaining;          // the target minus `before`
};

// Finds the first bin at which the running total reaches the target. The whole block calls this,
// after a barrier. The block must have 128 threads or more.
__device__ __noinline__ FoundBin find_bin(const Bin* bins, Target target) {
  const int per_thread = blockDim.x < BINS ? 2 : 1, first = threadIdx.x * per_thread;
  const u64 own = first < BINS ? bins[first].total() : 0;
  const u64 both = own + (per_thread == 2 && first < BINS ? bins[first + 1].total() : 0);
  const auto [before, total] = block_prefix_sum(both);
  const u64 wanted = target.of(total);
  if (total < wanted) return {.bin = BINS, .before = total, .inclusive = total, .remaining = 0};

  FoundBin& found = shared<FoundBin>();
  if (before < wanted && wanted <= before + own)
    found = {
        .bin = first, .before = before, .inclusive = before + own, .remaining = wanted - before};
  else if (before < wanted && wanted <= before + both)
    found = {.bin = first + 1,
             .before = before + own,
             .inclusive = before + both,
             .remaining = wanted - before - own};
  __syncthreads();
  return found;
}
