// Temperature, top-k, top-p and min-p. Each filter keeps a prefix of the tokens in order, so
// together they amount to one key, the threshold. A token is kept if its key is the threshold or
// more.
#pragma once
#include "core/histogram.cuh"
#include "core/softmax.cuh"

struct Filters {
  float temperature, scale;  // scale is log2(e) / temperature
  int top_k;                 // 1 for every kind of greedy decoding, and 0 if top-k is off
  float top_p, min_p;
  int valid;

  // Checks the parameters and puts them in canonical form. It must agree with `Filters.normalised`
  // in cupydecode/reference/filters.py.
  __device__ static Filters normalised(double temperature, i64 top_k, double top_p, double min_p,
                                       int vocab_size) {
    const bool valid = temperature >= 0 && temperature < double(INF) && top_p >= 0 && top_p <= 1 &&
                       min_p >= 0 && min_p <= 1;
    const float t = fminf(temperature, MAX_TEMPERATURE), p = top_p, m = min_p;
    if (!valid || fminf(t, p) < FLOAT_MIN_NORMAL || top_k == 1)
      return {
          .temperature = 1, .scale = LOG2_E, .top_k = 1, .top_p = 1, .min_p = 0, .valid = valid};
    const int k = top_k > 0 && top_k < vocab_size ? int(top_k) : 0;
    return {.temperature = t,
            .scale = ieee_div(LOG2_E, t),
            .top_k = k,
            .top_p = p,
            .min_p = m < FLOAT_MIN_NORMAL ? 0 : m,
            .valid = true};
  }

  __device__ bool uses_short_list() const { return top_k > 0 && top_k <= SHORT_LIST; }
  __device__ bool has_top_k_and_top_p() const { return top_k && top_p < 1; }
  __device__ bool any() const { return top_k || top_p < 1 || min_p > 0; }

  // Returns the lowest key that has at least `ratio` of the best token's weight. The best token
  // always reaches it.
  __device__ Key threshold_at(float ratio, float best) const {
    if (best == INF) return lowest_key(INF);
    return ratio > 0 ? key_from_log(ratio, best, temperature) : MIN_FINITE_KEY;
  }

  __device__ __noinline__ static Key key_from_log(float ratio, float best, float temperature) {
    const double least = ieee_to_double(best) + double(fminf(logf(ratio), 0)) * temperature;
    const float rounded = clamp_finite(ieee_to_float(least));
    return make_key(to_ordered(rounded) + (ieee_to_double(rounded) < least), ~0u);
  }

  // Top-p keeps a token if the mass of the tokens ahead of it is below this.
  __device__ u64 nucleus_mass(u64 total) const {
    return top_p < 1 ? Target{.fraction = top_p}.of(total) : ~0ull;
  }
};

__device__ __forceinline__ int row_status(const Filters& filters, u32 peak) {
  if (!filters.valid) return STATUS_BAD_PARAMETER;
  if (peak > to_ordered(INF)) return STATUS_NAN_LOGITS;
  return peak == ORDERED_NEG_INF ? STATUS_NO_CANDIDATE : STATUS_OK;
}
