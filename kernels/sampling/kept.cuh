// Finds which tokens of a scanned row the filters keep.
#pragma once
#include "row/top_k.cuh"
#include "sampling/estimate.cuh"
#include "sampling/filters.cuh"

// Returns how many of the first `listed` keys of the short list top-p and min-p keep. The whole
// warp calls this.
__device__ __forceinline__ int count_kept(const Filters& filters, Weights weights, int listed) {
  constexpr int PER_LANE = SHORT_LIST / 32;
  const Key threshold = filters.threshold_at(filters.min_p, weights.best);
  Key keys[PER_LANE];
  u64 before[PER_LANE + 1] = {};
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int index = PER_LANE * lane() + i;
    const Key key = short_list()[min(index, listed - 1)];
    // The padding weighs nothing, and is below any threshold.
    keys[i] = index < listed ? key : lowest_key(-INF);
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

// Says whether a token's own probability proves that it is kept. It can, because top-p drops at
// most 1 - p in all, and because fewer than k tokens can outweigh one whose probability is over 1 /
// k. The whole warp calls this.
__device__ __forceinline__ bool is_clearly_kept(const Filters& filters, Weights weights, Key key) {
  const float own = weights.of(value_of(key));
  const float total = row_weight(shared<ScanSummary>().tiles, weights);
  const float least = fmaxf(1 - filters.top_p, filters.top_k ? __fdividef(1, filters.top_k) : 0);
  constexpr float MARGIN = 1e-4f;  // covers rounding errors
  return own > filters.min_p + MARGIN && own > total * (least + MARGIN);
}

// Estimates whether top-k or top-p drops a token that min-p keeps. The result is PAST_TARGET if it
// does: the tokens ahead already make up the count or the mass that the filter allows. At most one
// of the two may be on. The whole block calls this, while the ScanSummary still has its sums.
template <class R>
__device__ __forceinline__ Estimate estimate_kept(const Filters& filters, Weights weights,
                                                  Key key) {
  const int k = filters.top_k;
  if (!k && filters.top_p == 1) return SHORT_OF_TARGET;
  const float total = row_weight(shared<ScanSummary>().tiles, weights);
  return estimate_ahead<R>(key, {weights.best, k ? 0 : weights.scale}, total,
                           k ? k - 0.5f : total * filters.top_p);
}

// `for_own_shares` calls `visit(n, share)` for this thread's nth share, which may be past the row's
// end. A block of fewer than 256 threads is launched only for a row with fewer shares.
constexpr int SHARES_PER_THREAD = MAX_SHARES / 256;  // at most
template <class F>
__device__ __forceinline__ void for_own_shares(F visit) {
  constexpr int HALF = SHARES_PER_THREAD / 2;
  unrolled<HALF>([&](int n) { visit(n, threadIdx.x + n * blockDim.x); });
  if (HALF * blockDim.x < MAX_SHARES)
    unrolled<HALF>([&](int n) { visit(HALF + n, threadIdx.x + (HALF + n) * blockDim.x); });
}

// Returns a lower bound for top-k's threshold: a value that the peaks of k shares reach.
__device__ __noinline__ Key bound_top_k(int k, float best, int shares) {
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

// Returns a lower bound for top-p's threshold, from the ScanSummary's sums.
//
// Take the tokens of a share that are lighter than some weight w. Together they weigh at most the
// share's sum, minus its peak if that is heavier than w, and also at most w each. Bisection finds
// the largest w for which these limits add up to less than the weight that top-p drops.
__device__ __forceinline__ Key bound_top_p(const Filters& filters, Weights weights, float total,
                                           int size) {
  const int shares = 32 * count_tiles(size);
  float peaks[SHARES_PER_THREAD], sums[SHARES_PER_THREAD];
  for_own_shares([&](int n, int share) {
    peaks[n] = weights.of(from_ordered(share < shares ? share_peaks()[share] : ORDERED_NEG_INF));
    sums[n] = share < shares ? shared<ScanSummary>().share_sums[share] * peaks[n] : 0;
  });
  constexpr float MARGIN = 2e-5f;  // covers rounding errors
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
  float weight;  // the total weight of the tokens from the threshold up
  u32 listed;    // as RowCutoff::listed
};

// Finds the exact kept set. `lower_bound` is a lower bound for its threshold, and must be at least
// min-p's threshold. The whole block calls this, while the ScanSummary still has its sums.
template <class R>
__device__ __noinline__ KeptSet find_kept(const Filters& filters, Weights weights,
                                          Key lower_bound) {
  const float best = weights.best, total = row_weight(shared<ScanSummary>().tiles, weights);
  if (!filters.any()) return {.threshold = lower_bound, .weight = total, .listed = 0};
  const int k = filters.top_k, size = ScannedRow<R>::row().logits.size;
  const CountOrMass measure = CountOrMass::by_mass(weights, total);
  RowCutoff found{.cutoff = {.key = lower_bound}};
  if (k) {
    const Key low = bound_top_k(k, best, 32 * count_tiles(size));
    // Top-p needs the mass of all k tokens, whatever min-p drops.
    found = kth_in_row<R>(filters.top_p < 1 ? low : max(low, lower_bound), best, k);
  } else if (filters.top_p < 1) {
    found.cutoff.key = max(lower_bound, bound_top_p(filters, weights, total, size));
  }
  if (filters.top_p < 1) {
    const Target nucleus{
        .amount = k ? 0 : filters.nucleus_mass(__float2ull_rn(measure.unit * total)),
        .fraction = filters.top_p};
    found = select_in_row<R>(found.cutoff.key, best, measure, nucleus, found.listed);
  }
  // No mass reaches the target ~0ull, so this search sums all the mass from the bound up.
  if (filters.top_p == 1 || found.cutoff.key < lower_bound)
    found = select_in_row<R>(max(found.cutoff.key, lower_bound), best, measure, {.amount = ~0ull},
                             found.listed);
  return {.threshold = found.cutoff.key,
          .weight = measure.weight(found.cutoff.amount),
          .listed = found.listed};
}
