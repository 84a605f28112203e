// Drawing a token from a scanned row. cupydecode/reference/sampling.py defines which token it is.
//
// With a small top-k, the kept tokens race each other (core/noise.cuh). Any other filters use
// rejection sampling: a proposal is drawn from the unfiltered row, and is accepted if the filters
// keep it. After PROPOSALS rejections, all the kept tokens race.
#pragma once
#include "core/noise.cuh"
#include "sampling/kept.cuh"

// A drawn token's key, with what the draw found out about the row. `kept` is filled in only if it
// was asked for, and a draw from the short list sets only its `threshold` and `listed`.
struct Choice {
  Key key;
  KeptSet
      kept;    // the tokens that the filters keep
  float best;  // the row's highest value
};

// Does what `Noise::variate` does without being inlined, for paths that are rare.
__device__ __noinline__ float rare_variate(const Noise& noise, u32 race, u32 entrant) {
  return noise.variate(race, entrant);
}

// Draws from the short list, for a small top-k. One warp finds how many of its tokens top-p and
// min-p keep, while the other warps compute the race results of all of them.
__device__ __forceinline__ Choice draw_from_list(int listed, const Filters& filters,
                                                 const Noise& noise) {
  const Key* keys = short_list();
  const Weights weights{value_of(keys[0]), filters.scale};
  SelectionScratch& s = shared<ScanSummary>().selection;
  if (threadIdx.x < listed) {
    const Key key = keys[threadIdx.x];
    s.list[threadIdx.x] =
        race_result(threadIdx.x, weights.of(value_of(key)), noise.variate(0, id_of(key)));
  }
  if (warp() == warps() - 1)
    if (const int kept = count_kept(filters, weights, listed); lane() == 0) s.count = kept;
  __syncthreads();
  const int kept = max(s.count, 1u);
  u64 result = 0;
#pragma unroll
  for (int first = 0; first < SHORT_LIST; first += 32)
    if (first + lane() < kept) result = max(result, s.list[first + lane()]);
  return {.key = keys[entrant_of(warp_max(result))],
          .kept = {.threshold = keys[kept - 1], .listed = u32(kept)},
          .best = weights.best};
}

constexpr int PARALLEL_PROPOSALS = 4;  // one warp makes each
static_assert(PROPOSALS == 2 * PARALLEL_PROPOSALS);

// A lane's random numbers for one proposal.
struct Variates {
  float tiles[4], share, token;
};

__device__ __forceinline__ Variates variates_for(const Noise& noise, int attempt) {
  const u32 race = 1 + 3 * attempt;
  const uint4 four = noise.bits(race, lane()), more = noise.bits(race + 1, lane());
  return {
      .tiles = {exponential(four.x), exponential(four.y), exponential(four.z), exponential(four.w)},
      .share = exponential(more.x),
      .token = exponential(more.y)};
}

struct Proposals {
  Key keys[PROPOSALS];
};

// Draws a proposal from the unfiltered row, and stores it in `shared<Proposals>()`. Three small
// races choose a tile, then a share of that tile, then a token of that share. The whole warp calls
// this.
template <class R>
__device__ __forceinline__ void propose(Weights weights, const Noise& noise, int attempt,
                                        const Variates& variates) {
  const ScanSummary& summary = shared<ScanSummary>();
  const R& row = ScannedRow<R>::row();
  float tiles[4];
  tile_weights(summary.tiles, weights, tiles);
  u64 result = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    result = max(result, race_result(4 * lane() + i, tiles[i], variates.tiles[i]));

  u32 share = entrant_of(warp_max(result)) * 32 + lane();
  const float weight = summary.share_sums[share] * weights.of(from_ordered(share_peaks()[share]));
  share = entrant_of(warp_max(race_result(share, weight, variates.share)));

  Key key = result = 0;
#pragma unroll 1
  for (int n = lane(), id = nth_id(share, n); id < row.logits.size; n += 32, id += TILE_STRIDE) {
    const float x = row.at(id);
    const float variate = n < 32 ? variates.token : rare_variate(noise, 3 + 3 * attempt, n);
    const u64 mine = race_result(n, weights.of(x), variate);
    if (mine > result) result = mine, key = make_key(to_ordered(x), id);
  }
  if (lane() == entrant_of(warp_max(result)) % 32) shared<Proposals>().keys[attempt] = key;
}

// Whether this warp makes one of the first proposals. Without a filter, one is enough.
__device__ __forceinline__ bool warp_proposes(const Filters& filters) {
  return !filters.uses_short_list() && warp() < (filters.any() ? PARALLEL_PROPOSALS : 1);
}

template <class R>
__device__ __noinline__ void propose_more(Weights weights, const Noise& noise) {
  if (const int attempt = PARALLEL_PROPOSALS + warp(); attempt < PROPOSALS)
    propose<R>(weights, noise, attempt, variates_for(noise, attempt));
  __syncthreads();
}

// Returns a token's result in the race of the kept tokens, or 0 if it is not kept.
template <class R>
__device__ __noinline__ u64 race_result_if_kept(u32 id, Key threshold, Weights weights,
                                                const Noise& noise) {
  const float x = id < ScannedRow<R>::row().logits.size ? ScannedRow<R>::value(id) : -INF;
  return make_key(to_ordered(x), id) < threshold
             ? 0
             : race_result(id, weights.of(x), rare_variate(noise, 0, id));
}

// Returns the winner of a race among all the kept tokens. The winner's weight / variate is rarely
// below a quarter of their total weight, so a token is read only if its random bits are small
// enough to reach that. If no token reaches it, the race is repeated with a lower limit.
template <class R>
__device__ __noinline__ Key race_of(KeptSet kept, Weights weights, const Noise& noise) {
  const int size = ScannedRow<R>::row().logits.size;
  ScannedRow<R>::list_shares(kept.threshold);
  u64 result = 0;
  // `least` is a score in the race: a weight over its variate. The best token, whose weight is 1,
  // always scores over 0.05.
#pragma unroll 1
  for (float least = kept.weight / 4; least > 1e-4f; least /= 16) {
    ScannedRow<R>::for_each_listed_chunk([&](int share, int chunk) {
      // A variate is at least its random bits divided by 2^32.
      const float most =
          0x1.01p32f * __fdividef(weights.of(from_ordered(share_peaks()[share])), least);
      const u32 limit = most < 0x1p32f ? u32(most) : ~0u;
#pragma unroll 1
      for (int first = chunk; first < size; first += first % CHUNK ? TILE_STRIDE - 4 : 4) {
        const uint4 bits = noise.bits(0, first / 4);
        u32 entrants = (bits.x <= limit) | (bits.y <= limit) << 1 | (bits.z <= limit) << 2 |
                       (bits.w <= limit) << 3;
        for (; entrants; entrants &= entrants - 1)
          result = max(result, race_result_if_kept<R>(first + __ffs(entrants) - 1, kept.threshold,
                                                      weights, noise));
      }
    });
    result = block_max(result);
    if (__uint_as_float(result >> 32) >= least) break;
  }
  const u32 id = entrant_of(result);
  return id < size ? make_key(to_ordered(ScannedRow<R>::value(id)), id) : 0;
}

// Finishes `first_kept` from the given attempt on, by finding the exact threshold.
template <class R>
__device__ __forceinline__ Choice first_kept_by_threshold(const Filters& filters, Weights weights,
                                                          const Noise& noise, Key lower_bound,
                                                          int attempt) {
  const Key* proposals = shared<Proposals>().keys;
  // Finding the threshold overwrites the sums that proposals need, so those are made first.
  const bool clearly_kept =
      attempt < PARALLEL_PROPOSALS && is_clearly_kept(filters, weights, proposals[attempt]);
  if (attempt < PARALLEL_PROPOSALS && !clearly_kept) propose_more<R>(weights, noise);
  const KeptSet kept = find_kept<R>(filters, weights, lower_bound);
#pragma unroll 1
  for (; attempt < PROPOSALS; ++attempt)
    if (clearly_kept || proposals[attempt] >= kept.threshold)
      return {.key = proposals[attempt], .kept = kept, .best = weights.best};
  return {.key = race_of<R>(kept, weights, noise), .kept = kept, .best = weights.best};
}

// Returns the first proposal that is kept or, if none is, the winner of a race of the kept tokens.
// Finding the threshold takes several passes, and testing one token takes one at most, so the tests
// come first.
template <class R>
__device__ __forceinline__ Choice first_kept(const Filters& filters, float best, const Noise& noise,
                                             bool needs_threshold) {
  const Key* proposals = shared<Proposals>().keys;
  const Weights weights{best, filters.scale};
  Key lower_bound = filters.threshold_at(filters.min_p, best);
  int attempt = 0;
#pragma unroll 1
  for (; !needs_threshold && !filters.has_top_k_and_top_p() && attempt < PROPOSALS; ++attempt) {
    if (attempt == PARALLEL_PROPOSALS) propose_more<R>(weights, noise);
    if (proposals[attempt] < lower_bound) continue;
    const Estimate estimate = estimate_kept<R>(filters, weights, proposals[attempt]);
    if (estimate == SHORT_OF_TARGET) return {.key = proposals[attempt], .best = best};
    if (estimate == UNCLEAR) break;
    lower_bound = proposals[attempt] + 1;
  }
  return first_kept_by_threshold<R>(filters, weights, noise, lower_bound, attempt);
}

// Makes the first batch of proposals and returns the first one, for any filters but a small top-k.
// The caller computes `variates` earlier, while it waits for the end of the scan.
template <class R>
__device__ __forceinline__ Key first_proposal(const Filters& filters, float best,
                                              const Noise& noise, Variates variates) {
  const Weights weights{best, filters.scale};
  if (warp_proposes(filters)) propose<R>(weights, noise, warp(), variates);
  __syncthreads();
  return shared<Proposals>().keys[0];
}
