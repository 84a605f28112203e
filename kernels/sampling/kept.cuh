// Which tokens of a scanned row the filters keep.
#pragma once
#include "row/top_k.cuh"
#include "sampling/estimate.cuh"
#include "sampling/filters.cuh"

// How many of the first `listed` keys of the short list top-p and min-p keep. A warp calls as one.
__device__ __forceinline__ int count_kept(const Filters& filters, Weights weights, int listed) {
  constexpr int PER_LANE = SHORT_LIST / 32;
  const Key threshold = filters.threshold_at(filters.min_p, weights.best);
  Key keys[PER_LANE];
  u64 before[PER_LANE + 1] = {};
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int index = PER_LANE * lane() + i;
    const Key key = short_list()[min(index, listed - 1)];
    keys[i] =
        index < listed ? key : lowest_key(-INF);  // weighs nothing, and is below any threshold
    before[i + 1] = before[i] + weights.mass(keys[i]);
  }
  const u64 inclusive = warp_inclusive_sum(before[PER_LANE]), lower = inclusive - before[PER_LANE];
  const u64 nucleus_mass = filters.nucleus_mass(__shfl_sync(~0u, inclusive, 31));
  u32 count = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    count += keys[i] >= threshold && lower + before[i] < nucleus_mass;
  return warp_sum(count);
}

// Whether a token's own probability shows that it is kept: top-p drops at most 1 - p in all, and
// fewer than k tokens outweigh one that has over 1 / k. A warp calls as one.
__device__ __forceinline__ bool is_clearly_kept(const Filters& filters, Weights weights, Key key) {
  const float own = weights.of(value_of(key)),
              total = row_weight(shared<ScanSummary>().tiles, weights);
  const float least = fmaxf(1 - filters.top_p, filters.top_k ? __fdividef(1, filters.top_k) : 0);
  constexpr float MARGIN = 1e-4f;  // for rounding
  return own > filters.min_p + MARGIN && own > total * (least + MARGIN);
}

// Whether a token that min-p keeps is past the threshold of top-k or top-p, of which one at most is on.
// The whole block calls this, while the ScanSummary still has its sums.
template <class R>
__device__ __forceinline__ Estimate estimate_kept(const Filters& filters, Weights weights,
                                                  Key key) {
  const int k = filters.top_k;
  if (!k && filters.top_p == 1) return SHORT_OF_TARGET;
  const float total = row_weight(shared<ScanSummary>().tiles, weights);
  return estimate_ahead<R>(key, {weights.best, k ? 0 : weights.scale}, total,
                           k ? k - 0.5f : total * filters.top_p);
}

// Calls `visit(n, share)` for this thread's nth share. Some may be past the row's end.
constexpr int SHARES_PER_THREAD = MAX_SHARES / 256;  // at most: a smaller block has a narrower row
template <class F>
__device__ __forceinline__ void for_own_shares(F visit) {
  constexpr int HALF = SHARES_PER_THREAD / 2;
  unrolled<HALF>([&](int n) { visit(n, threadIdx.x + n * blockDim.x); });
  if (HALF * blockDim.x < MAX_SHARES)
    unrolled<HALF>([&](int n) { visit(HALF + n, threadIdx.x + (HALF + n) * blockDim.x); });
}

// A lower bound for the threshold of top-k: a value that k shares' peaks reach.
__device__ __noinline__ Key top_k_lower_bound(int k, float best, int shares) {
  if (k > shares) return MIN_FINITE_KEY;
  float peaks[SHARES_PER_THREAD];
  for_own_shares([&](int n, int share) {
    peaks[n] = from_ordered(share < shares ? share_peaks()[share] : ORDERED_NEG_INF);
  });
  const auto [bound, count] = bisect_below_best(best, k, [&](float x) {
    u32 mine = 0;
    for_own_shares([&](int n, int) { mine += ieee_at_least(peaks[n], x); });
    return block_sum(mine);
  });
  return count ? bound : MIN_FINITE_KEY;
}

// A lower bound for the threshold of top-p, from the ScanSummary's sums. The tokens of a share that are
// lighter than w weigh no more than its sum, less its peak if that is heavier, nor than w each.
// Bisection finds the largest w for which that is less in all than top-p drops.
__device__ __forceinline__ Key top_p_lower_bound(const Filters& filters, Weights weights,
                                                 float total, int size) {
  const int shares = 32 * count_tiles(size);
  float peaks[SHARES_PER_THREAD], sums[SHARES_PER_THREAD];
  for_own_shares([&](int n, int share) {
    peaks[n] = weights.of(from_ordered(share < shares ? share_peaks()[share] : ORDERED_NEG_INF));
    sums[n] = share < shares ? shared<ScanSummary>().share_sums[share] * peaks[n] : 0;
  });
  constexpr float MARGIN = 2e-5f;  // for rounding
  const float unit = __fdividef(0x1p30f, total), dropped = (1 - filters.top_p - MARGIN) * 0x1p30f;
  // Even a whole row of tokens this light would weigh less than what top-p drops.
  float light = (1 - filters.top_p) / (2 * size), heavy = 1;
#pragma unroll 1
  for (int round = 0; round < 5; ++round) {
    const float w = light * heavy * rsqrtf(light * heavy), most = w * share_size(size);
    float lighter = 0;
    for_own_shares([&](int n, int) {
      lighter += fminf(sums[n] - (peaks[n] < w ? 0 : peaks[n]), most);
    });
    (block_sum(u32(fmaxf(lighter, 0) * unit)) < dropped ? light : heavy) = w;
  }
  return filters.threshold_at(light * 0.99f, weights.best);
}

struct KeptSet {
  Key threshold;
  float weight;  // of the tokens from the threshold up
  u32 listed;    // as in RowCutoff
};

// The exact kept set, given a lower bound for its threshold that covers min-p. The whole block calls
// this, while the ScanSummary still has its sums.
template <class R>
__device__ __noinline__ KeptSet find_kept(const Filters& filters, Weights weights,
                                          Key lower_bound) {
  const float best = weights.best, total = row_weight(shared<ScanSummary>().tiles, weights);
  if (!filters.any()) return {.threshold = lower_bound, .weight = total, .listed = 0};
  const int k = filters.top_k, size = ScannedRow<R>::row().logits.size;
  const CountOrMass measure = CountOrMass::by_mass(weights, total);
  RowCutoff found{{lower_bound}};
  if (k) {
    const Key low = top_k_lower_bound(k, best, 32 * count_tiles(size));
    // Top-p needs the mass of all k tokens, whatever min-p drops.
    found = kth_in_row<R>(filters.top_p < 1 ? low : max(low, lower_bound), best, k);
  } else if (filters.top_p < 1) {
    found.cutoff.key = max(lower_bound, top_p_lower_bound(filters, weights, total, size));
  }
  if (filters.top_p < 1) {
    const Target nucleus_mass{
        .amount = k ? 0 : filters.nucleus_mass(__float2ull_rn(measure.unit * total)),
        .fraction = filters.top_p};
    found = select_in_row<R>(found.cutoff.key, best, measure, nucleus_mass, found.listed);
  }
  if (filters.top_p == 1 ||
      found.cutoff.key < lower_bound)  // a target out of reach gets their whole mass
    found = select_in_row<R>(max(found.cutoff.key, lower_bound), best, measure, {.amount = ~0ull},
                             found.listed);
  return {.threshold = found.cutoff.key,
          .weight = measure.weight(found.cutoff.amount),
          .listed = found.listed};
}
