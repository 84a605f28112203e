// Decides whether the tokens ahead of a given one reach a target, in weight or in number.
//
// This is an estimate in float arithmetic that stops as soon as the answer is clear, often before
// any logit is read. Near the target it returns UNCLEAR, so any other answer is the exact one.
#pragma once
#include "row/scanned_row.cuh"

enum Estimate { SHORT_OF_TARGET, PAST_TARGET, UNCLEAR };

// Compares the weight of the tokens ahead of `key` with `target`. `total` is the row's weight. If
// `weights.scale` is 0, it counts the tokens instead. The whole block calls this, while the
// ScanSummary still has its sums.
template <class R>
__device__ __noinline__ Estimate estimate_ahead(Key key, Weights weights, float total,
                                                float target) {
  const ScanSummary& summary = shared<ScanSummary>();
  const R& row = ScannedRow<R>::row();
  const int size = row.logits.size, shares = 32 * count_tiles(size), id = id_of(key);
  const u32 ordered = key >> 32;
  const float ids = share_size(size);
  const float tied = from_ordered(ordered), higher = from_ordered(ordered + 1);
  const float own = weights.of(tied);
  // This gives a share's weight without that of the token itself.
  const auto share_weight = [&](int share, float peak_weight) {
    const float whole = weights.scale ? summary.share_sums[share] * peak_weight : ids;
    return share == share_of(id) ? fmaxf(whole - own, 0) : whole;
  };

  // The weight of the tokens ahead is bounded from both sides, in units that make the total 2^30.
  constexpr float MARGIN = 1e-5f * 0x1p30f;
  const float unit = __fdividef(0x1p30f, weights.scale ? total : shares * ids);
  const float goal = target * unit;
  const auto units = [&](float weight) { return u32(weight * unit + 0.5f); };

  float peaks = 0, share_totals = 0;
  ScannedRow<R>::list_shares(key + 1, [&](int share, u32 peak) {
    const float weight = weights.of(from_ordered(peak));
    peaks += peak > ordered ? weight : 0, share_totals += share_weight(share, weight);
  });
  const u32 listed_shares = summary.listed_shares;
  const uint2 bounds = block_sums(units(peaks), units(share_totals));
  if (bounds.x > goal + MARGIN) return PAST_TARGET;
  if (bounds.y < goal - MARGIN) return SHORT_OF_TARGET;

  // Each share that is read raises the lower bound and lowers the upper one, until they meet.
  if (weights.best == INF) return UNCLEAR;
  const u16* list = share_list(shares);
  // The loop below decides ties by chunk, so the tied tokens that are ahead within the token's own
  // chunk are counted here.
  const int chunk = id - id % CHUNK;
  const bool tie = chunk + lane() < id && to_ordered(row.at(chunk + lane())) == ordered;
  const float ties = __popc(__ballot_sync(~0u, tie)) * own * unit;
  float least = ties, most = bounds.y + ties;
#pragma unroll 1
  for (u32 index = threadIdx.x; index - threadIdx.x < listed_shares; index += blockDim.x) {
    if (index + blockDim.x < listed_shares) row.logits.prefetch_share(list[index + blockDim.x]);
    float ahead = 0, behind = 0;
    if (index < listed_shares) {
      const int share = list[index];
      const auto add = [&](float x, bool earlier) {
        const float weight = fast_exp2(weights.exponent(x));
        if (ieee_at_least(x, earlier ? tied : higher)) ahead += weight;
      };
#pragma unroll 1
      for (int first = first_id(share); first < size; first += TILE_STRIDE)
        row.read_slab(
            first, [](const typename R::Slab&) {},
            [&](const typename R::Slab& slab) {
#pragma unroll
              for (int n = 0; n < 32; ++n) add(slab[n], first + n / CHUNK * CHUNK_STRIDE < chunk);
            },
            [&](float x, int other) { add(x, other < chunk); }, tied);
      behind = share_weight(share, weights.of(from_ordered(share_peaks()[share]))) - ahead;
    }
    const uint2 read = block_sums(units(ahead), units(fmaxf(behind, 0)));
    least += read.x, most -= read.y;
    if (least > goal + MARGIN) return PAST_TARGET;
    if (most < goal - MARGIN) return SHORT_OF_TARGET;
  }
  return UNCLEAR;
}
