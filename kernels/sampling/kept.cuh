// Which tokens of a scanned row the filters keep.
#pragma once
#include "row/listing.cuh"
#include "sampling/estimate.cuh"
#include "sampling/filters.cuh"

// How many of the first `listed` keys of the short list top-p and min-p keep. A warp calls as one.
__device__ __forceinline__ int count_kept(const Filters& filters, Weights weights, int listed) {
  constexpr int EACH = SHORT_LIST / 32;
  const Key edge = filters.edge_at(filters.min_p, weights.best);
  Key keys[EACH];
  u64 before[EACH + 1] = {};
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int index = EACH * lane() + i;
    const Key key = short_list()[min(index, listed - 1)];
    keys[i] = index < listed ? key : last_key(-INF);  // weighs nothing, and is below any edge
    before[i + 1] = before[i] + weights.mass(keys[i]);
  }
  const u64 through = warp_running_sum(before[EACH]), lower = through - before[EACH];
  const u64 nucleus = filters.nucleus(__shfl_sync(~0u, through, 31));
  u32 count = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i) count += keys[i] >= edge && lower + before[i] < nucleus;
  return warp_sum(count);
}

// Whether a token's own probability shows that it is kept: top-p drops at most 1 - p in all, and
// fewer than k tokens outweigh one that has over 1 / k. A warp calls as one.
__device__ __forceinline__ bool plainly_kept(const Filters& filters, Weights weights, Key key) {
  const float own = weights.of(value_of(key)), total = row_weight(shared<Summary>().tiles, weights);
  const float least = fmaxf(1 - filters.top_p, filters.top_k ? __fdividef(1, filters.top_k) : 0);
  constexpr float MARGIN = 1e-4f;  // for rounding
  return own > filters.min_p + MARGIN && own > total * (least + MARGIN);
}

// Whether a token that min-p keeps is past the edge of top-k or top-p, of which one at most is on.
// The whole block calls this, while the Summary still has its sums.
template <class R>
__device__ __forceinline__ Estimate estimate_kept(const Filters& filters, Weights weights, Key key) {
  const int k = filters.top_k;
  if (!k && filters.top_p == 1) return SHORT_OF_TARGET;
  const float total = row_weight(shared<Summary>().tiles, weights);
  return estimate_ahead<R>(key, {weights.best, k ? 0 : weights.scale}, total,
                           k ? k - 0.5f : total * filters.top_p);
}

// Calls `visit(n, share)` for this thread's nth share. Some may be past the row's end.
constexpr int SHARES_EACH = SHARES / 256;  // at most: a smaller block has a narrower row
template <class F>
__device__ __forceinline__ void for_own_shares(F visit) {
  constexpr int HALF = SHARES_EACH / 2;
  unrolled<HALF>([&](int n) { visit(n, threadIdx.x + n * blockDim.x); });
  if (HALF * blockDim.x < SHARES)
    unrolled<HALF>([&](int n) { visit(HALF + n, threadIdx.x + (HALF + n) * blockDim.x); });
}

// A lower bound for the edge of top-k: a value that k shares' peaks reach.
__device__ __noinline__ Key below_top_k(int k, float best, int shares) {
  if (k > shares) return WORST;
  float peaks[SHARES_EACH];
  for_own_shares([&](int n, int share) {
    peaks[n] = value_at(share < shares ? share_peaks()[share] : ABSENT);
  });
  const auto [bound, count] = halve_distance(best, k, [&](float x) {
    u32 mine = 0;
    for_own_shares([&](int n, int) { mine += ieee_at_least(peaks[n], x); });
    return block_sum(mine);
  });
  return count ? bound : WORST;
}

// A lower bound for the edge of top-p, from the Summary's sums. The tokens of a share that are
// lighter than w weigh no more than its sum, less its peak if that is heavier, nor than w each.
// Bisection finds the largest w for which that is less in all than top-p drops.
__device__ __forceinline__ Key below_nucleus(const Filters& filters, Weights weights, float total,
                                             int size) {
  const int shares = 32 * count_tiles(size);
  float peaks[SHARES_EACH], sums[SHARES_EACH];
  for_own_shares([&](int n, int share) {
    peaks[n] = weights.of(value_at(share < shares ? share_peaks()[share] : ABSENT));
    sums[n] = share < shares ? shared<Summary>().share_sums[share] * peaks[n] : 0;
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
  return filters.edge_at(light * 0.99f, weights.best);
}

struct Kept {
  Key edge;
  float weight;  // of the tokens from the edge up
  u32 listed;    // as in RowCut
};

// The exact kept set, given a lower bound for its edge that covers min-p. The whole block calls
// this, while the Summary still has its sums.
template <class R>
__device__ __noinline__ Kept find_kept(const Filters& filters, Weights weights, Key floor) {
  const float best = weights.best, total = row_weight(shared<Summary>().tiles, weights);
  if (!filters.any()) return {floor, total, 0};
  const int k = filters.top_k, size = Tokens<R>::row().logits.size;
  const Gauge gauge = Gauge::weighing(weights, total);
  RowCut found{{floor}};
  if (k) {
    const Key low = below_top_k(k, best, 32 * count_tiles(size));
    // Top-p needs the mass of all k tokens, whatever min-p drops.
    found = kth_in_row<R>(filters.top_p < 1 ? low : max(low, floor), best, k);
  } else if (filters.top_p < 1) {
    found.cut.key = max(floor, below_nucleus(filters, weights, total, size));
  }
  if (filters.top_p < 1) {
    const Target nucleus{k ? 0 : filters.nucleus(__float2ull_rn(gauge.unit * total)), filters.top_p};
    found = select_in_row<R>(found.cut.key, best, gauge, nucleus, found.listed);
  }
  if (filters.top_p == 1 || found.cut.key < floor)  // a target out of reach gets their whole mass
    found = select_in_row<R>(max(found.cut.key, floor), best, gauge, {~0ull}, found.listed);
  return {found.cut.key, gauge.weight(found.cut.amount), found.listed};
}
