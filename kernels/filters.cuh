// Temperature, top-k, top-p and min-p. Each filter keeps a prefix of the order, so together they
// come to one key, the edge: a token is kept if its key is the edge or more.
#pragma once
#include "tokens.cuh"

struct Filters {
  float temperature, scale;  // as in Weights
  int top_k;  // 1 for every kind of greedy, and 0 when it is off
  float top_p, min_p;
  bool valid;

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
  __device__ bool any() const { return top_k || top_p < 1 || min_p > 0; }

  // The least key with at least `ratio` of the best token's weight.
  __device__ Key edge_at(float ratio, float best) const {
    if (best == INF) return last_key(INF);
    if (!(ratio > 0)) return WORST;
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

// The kept set of a scanned row, for any filters. Finding top-p's edge takes several passes, but
// testing one token takes only one, so the edge stays a lower bound until `settle` is called.
// The whole block calls each method.
template <class R>
struct KeptSet {
  Weights weights;
  Key edge;
  u64 nucleus = 0;  // not 0 while top-p may still raise the edge

  KeptSet() = default;

  __device__ __forceinline__ KeptSet(const Filters& filters, Weights weights)
      : weights(weights), edge(filters.edge_at(filters.min_p, weights.best)) {
    Key kth = WORST;
    if (const int k = filters.top_k) {
      const Key bound = Tokens<R>::bound(weights.best, k);
      kth = select(selection(), Tokens<R>(), bound, Weights{weights.best, 0}, k);
      edge = max(edge, kth);
    }
    if (filters.top_p == 1) return;
    const u64 total = filters.top_k ? measure(Tokens<R>(), kth, weights).mass : row_mass();
    nucleus = filters.nucleus(total);
    // Even a whole row of tokens this light would weigh less than what top-p drops.
    const float light = (1 - filters.top_p) / (2 * Tokens<R>::row().logits.size);
    edge = max(edge, filters.edge_at(light, weights.best));
  }

  __device__ bool holds(Key key) {
    if (key < edge) return false;
    if (!nucleus || measure(Tokens<R>(), key + 1, weights).mass < nucleus) return true;
    edge = key + 1;
    return false;
  }

  __device__ Key settle() {
    if (nucleus) edge = select(selection(), Tokens<R>(), edge, weights, nucleus);
    nucleus = 0;
    return edge;
  }

  __device__ u64 row_mass() const {
    return Weights::to_mass(row_weight(shared<Summary>().tiles, weights));
  }

  __device__ static Selection& selection() { return shared<Summary>().selection; }
};
