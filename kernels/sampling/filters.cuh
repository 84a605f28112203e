// Temperature, top-k, top-p and min-p. Each filter keeps a prefix of the order, so together they
// come to one key, the edge: a token is kept if its key is the edge or more.
#pragma once
#include "sampling/estimate.cuh"

struct Filters {
  float temperature, scale;  // as in Weights
  int top_k;  // 1 for every kind of greedy, and 0 when it is off
  float top_p, min_p;
  int valid;

  // For values that are on the GPU. cupydecode/_scan.py does the same for those on the host.
  __device__ static Filters settled(double temperature, i64 top_k, double top_p, double min_p,
                                    int vocab_size) {
    const bool valid = temperature >= 0 && temperature < double(INF) && top_p >= 0 && top_p <= 1 &&
                       min_p >= 0 && min_p <= 1;
    const float t = fminf(temperature, LARGEST), p = top_p, m = min_p;
    if (!valid || fminf(t, p) < SMALLEST || top_k == 1) return {1, LOG2_E, 1, 1, 0, valid};
    const int k = top_k > 0 && top_k < vocab_size ? int(top_k) : 0;
    return {t, fmaxf(LOG2_E / t, SMALLEST), k, p, m < SMALLEST ? 0 : m, true};
  }

  __device__ bool short_list() const { return top_k > 0 && top_k <= SHORT_LIST; }
  __device__ bool both_tops() const { return top_k && top_p < 1; }
  __device__ bool any() const { return top_k || top_p < 1 || min_p > 0; }

  // The least key with at least `ratio` of the best token's weight.
  __device__ Key edge_at(float ratio, float best) const {
    if (best == INF) return last_key(INF);
    return ratio > 0 ? key_from_log(ratio, best, temperature) : WORST;
  }

  __device__ __noinline__ static Key key_from_log(float ratio, float best, float temperature) {
    const double least = best + double(logf(ratio)) * temperature;
    const float rounded = fmaxf(least, -LARGEST);
    return make_key(level_of(rounded) + (rounded < least), ~0u);
  }

  // A token stays while the mass before it is below this. The last factor undoes top_p's rounding
  // to float32, so that 0.1 of ten equal tokens is one token.
  __device__ u64 nucleus(u64 total) const {
    return top_p < 1 ? max(u64(ceil(double(total) * top_p * (1 - 0x1p-22))), 1ull) : ~0ull;
  }
};

__device__ __forceinline__ int row_status(const Filters& filters, u32 peak) {
  if (!filters.valid) return STATUS_BAD_PARAMETER;
  if (peak > level_of(INF)) return STATUS_NAN_LOGITS;
  return peak == ABSENT ? STATUS_NO_CANDIDATE : STATUS_OK;
}

// Whether a token's own probability shows that it is kept: top-p drops at most 1 - p in all, and
// fewer than k tokens outweigh one that has over 1 / k. A warp calls as one.
__device__ __forceinline__ bool plainly_kept(const Filters& filters, Weights weights, Key key) {
  const float own = weights.of(value_of(key)), total = row_weight(shared<Summary>().tiles, weights);
  const float least = fmaxf(1 - filters.top_p, filters.top_k ? __fdividef(1, filters.top_k) : 0);
  constexpr float MARGIN = 1e-4f;  // for rounding
  if (weights.scale > 1e30f) return false;  // subnormal differences count, but are flushed
  return own > filters.min_p + MARGIN && own > total * (least + MARGIN);
}

// The kept set of a scanned row, for any filters. Finding the edge of top-k or top-p takes several
// passes, but testing one token takes one at most, so the edge is a lower bound until `settle`.
// The whole block calls each method.
template <class R>
struct KeptSet {
  const Filters& filters;
  Weights weights;
  Key edge;
  u64 total;  // the mass that top-p takes a part of
  bool settled;

  __device__ __forceinline__ KeptSet(const Filters& filters, Weights weights)
      : filters(filters), weights(weights), edge(filters.edge_at(filters.min_p, weights.best)),
        settled(!filters.top_k && filters.top_p == 1) {
    if (filters.both_tops()) {
      const Key kth = kth_key<R>(weights.best, filters.top_k);
      edge = max(edge, kth), total = measure(Tokens<R>(), kth, weights).mass;
    } else {
      total = Weights::to_mass(row_weight(shared<Summary>().tiles, weights));
    }
  }

  __device__ __forceinline__ bool holds(Key key) {
    if (key < edge || settled) return key >= edge;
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

  __device__ __forceinline__ Key settle() {
    if (settled) return edge;
    settled = true;
    if (filters.top_p == 1) return edge = max(edge, kth_key<R>(weights.best, filters.top_k));
    // Even a whole row of tokens this light would weigh less than what top-p drops.
    const float light = (1 - filters.top_p) / (2 * Tokens<R>::row().logits.size);
    edge = max(edge, filters.edge_at(light, weights.best));
    Selection& selection = shared<Summary>().selection;
    return edge = select(selection, Tokens<R>(), edge, weights, filters.nucleus(total));
  }
};
