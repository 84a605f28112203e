// Whether the tokens ahead of a given one reach a target, in mass or in number.
//
// It is an estimate in float arithmetic that stops as soon as the answer is clear, often before any
// logit is read. Near the target it gives no answer, so an answer is always the exact one.
#pragma once
#include "tokens.cuh"

enum Estimate { SHORT_OF_TARGET, PAST_TARGET, UNCLEAR };

// `total` is the row's weight, unless `weights.scale` is 0, which counts tokens. The whole block
// calls this, while the Summary still has its sums.
template <class R>
__device__ __noinline__ Estimate estimate_ahead(Key key, Weights weights, float total, float target) {
  const Summary& summary = shared<Summary>();
  const R& row = Tokens<R>::row();
  const int size = row.logits.size, shares = 32 * count_tiles(size), id = id_of(key);
  const u32 level = key >> 32;
  const float share_size = 32 * ((size - 1) / FOLD + 1);
  const auto share_weight = [&](int share, float peak_weight) {
    return weights.scale ? summary.share_sums[share] * peak_weight : share_size;
  };

  // The tokens ahead weigh from `least` to `most`, in units that make the total 2^30.
  constexpr float MARGIN = 1e-5f * 0x1p30f;
  const float unit = __fdividef(0x1p30f, weights.scale ? total : shares * share_size);
  const float goal = target * unit;
  const auto units = [&](float weight) { return u32(weight * unit + 0.5f); };

  float peaks = 0, wholes = 0;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < shares; first += 4 * blockDim.x)
    for (u32 hits = reaching(share_peaks() + first, first, 0, key + 1); hits; hits &= hits - 1) {
      const int share = first + __ffs(hits) - 1;
      const u32 peak = share_peaks()[share];
      const float weight = weights.of(value_at(peak));
      peaks += peak > level ? weight : 0, wholes += share_weight(share, weight);
      if (share == share_of(id)) wholes -= weights.of(value_at(level));
    }
  const uint2 bounds = block_sums(units(peaks), units(fmaxf(wholes, 0)));
  if (bounds.x > goal + MARGIN) return PAST_TARGET;
  if (bounds.y < goal - MARGIN) return SHORT_OF_TARGET;

  // Each share that is read raises the lower bound and lowers the upper one, until they meet.
  Tokens<R>::pick(key + 1);
  const u16* list = share_list(shares);
  const float tied = value_at(level), higher = value_at(level + 1);
  float least = 0, most = bounds.y;
#pragma unroll 1
  for (u32 place = threadIdx.x; place - threadIdx.x < summary.picked; place += blockDim.x) {
    float ahead = 0, behind = 0;
    if (place < summary.picked) {
      const int share = list[place];
      const auto add = [&](float x, int first, int offset) {
        const float weight = weights.of(x);
        if (ieee_at_least(x, offset < id - first ? tied : higher)) ahead += weight;
      };
      const auto as_edited = [&](const float* x, int first) {
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) add(x[i], first, i);
      };
#pragma unroll 1
      for (int first = first_id(share); first < size; first += FOLD) {
        const auto as_stored = [&](const typename R::Slab& slab, bool edit) {
          if (edit) return;
#pragma unroll
          for (int i = 0; i < 32; ++i) add(slab[i], first, nth_id(0, i));
        };
        row.read_slab(first, as_stored, as_edited);
      }
      behind = share_weight(share, weights.of(value_at(share_peaks()[share]))) - ahead;
      if (share == share_of(id)) behind -= weights.of(tied);
    }
    const uint2 read = block_sums(units(ahead), units(fmaxf(behind, 0)));
    least += read.x, most -= read.y;
    if (least > goal + MARGIN) return PAST_TARGET;
    if (most < goal - MARGIN) return SHORT_OF_TARGET;
  }
  return UNCLEAR;
}
