// Which tokens of a scanned row the filters keep.
#pragma once
#include "sampling/estimate.cuh"
#include "sampling/filters.cuh"

// Whether a token's own probability shows that it is kept: top-p drops at most 1 - p in all, and
// fewer than k tokens outweigh one that has over 1 / k. A warp calls as one.
__device__ __forceinline__ bool plainly_kept(const Filters& filters, Weights weights, Key key) {
  const float own = weights.of(value_of(key)), total = row_weight(shared<Summary>().tiles, weights);
  const float least = fmaxf(1 - filters.top_p, filters.top_k ? __fdividef(1, filters.top_k) : 0);
  constexpr float MARGIN = 1e-4f;  // for rounding
  return own > filters.min_p + MARGIN && own > total * (least + MARGIN);
}

// The kept set of a scanned row, for any filters. Finding the edge of top-k or top-p takes several
// passes, but testing one token takes one at most, so the edge is a lower bound until it is
// asked for. The whole block calls each method.
template <class R>
struct KeptSet {
  const Filters& filters;
  Weights weights;
  Key edge;
  u64 total;  // the mass that top-p takes a part of
  bool exact;

  __device__ __forceinline__ KeptSet(const Filters& filters, Weights weights)
      : filters(filters), weights(weights), edge(filters.edge_at(filters.min_p, weights.best)),
        exact(!filters.top_k && filters.top_p == 1) {
    if (filters.both_tops()) {
      const Key kth = kth_key<R>(weights.best, filters.top_k);
      edge = max(edge, kth), total = measure(Tokens<R>(), kth, weights).mass;
    } else {
      total = Weights::to_mass(row_weight(shared<Summary>().tiles, weights));
    }
  }

  __device__ __forceinline__ bool holds(Key key) {
    if (key < edge || exact) return key >= edge;
    const int k = filters.top_k;
    const float whole = Weights::to_weight(total);
    const Estimate estimate = filters.both_tops() ? UNCLEAR
        : estimate_ahead<R>(key, {weights.best, k ? 0 : weights.scale}, whole,
                            k ? k - 0.5f : whole * filters.top_p);
    bool held = estimate == SHORT_OF_TARGET;
    if (estimate == UNCLEAR) {
      const Measure ahead = measure(Tokens<R>(), key + 1, weights);
      held = filters.top_p < 1 ? ahead.mass < filters.nucleus(total) : ahead.count < k;
    }
    if (!held) edge = key + 1;
    return held;
  }

  __device__ __forceinline__ Key find_edge() {
    if (exact) return edge;
    exact = true;
    if (filters.top_p == 1) return edge = max(edge, kth_key<R>(weights.best, filters.top_k));
    // Even a whole row of tokens this light would weigh less than what top-p drops.
    const float light = (1 - filters.top_p) / (2 * Tokens<R>::row().logits.size);
    edge = max(edge, filters.edge_at(light, weights.best));
    Selection& selection = shared<Summary>().selection;
    return edge = select(selection, Tokens<R>(), edge, weights, filters.nucleus(total));
  }
};
