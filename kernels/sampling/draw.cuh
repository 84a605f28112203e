// Drawing a token from a scanned row. cupydecode/reference/sampling.py defines which one.
#pragma once
#include "core/noise.cuh"
#include "row/listing.cuh"
#include "sampling/kept.cuh"

struct Choice {
  Key key;
  Key edge;    // of the kept set, if it was asked for
  float best;  // the row's highest value
};

// Out of line, for where it is rare.
__device__ __noinline__ float rare_variate(const Noise& noise, u32 race, u32 runner) {
  return noise.variate(race, runner);
}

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

// A small top-k, from the short list: one warp cuts the list while the others race all of it.
__device__ __forceinline__ Choice draw_from_list(int listed, const Filters& filters,
                                                 const Noise& noise) {
  const Key* keys = short_list();
  const Weights weights{value_of(keys[0]), filters.scale};
  Selection& s = shared<Summary>().selection;
  if (threadIdx.x < listed) {
    const Key key = keys[threadIdx.x];
    s.list[threadIdx.x] = run(threadIdx.x, weights.of(value_of(key)), noise.variate(0, id_of(key)));
  }
  if (warp() == warps() - 1)
    if (const int kept = count_kept(filters, weights, listed); lane() == 0) s.count = kept;
  __syncthreads();
  const int kept = max(s.count, 1u);
  u64 result = 0;
#pragma unroll
  for (int first = 0; first < SHORT_LIST; first += 32)
    if (first + lane() < kept) result = max(result, s.list[first + lane()]);
  return {keys[runner_of(warp_max(result))], keys[kept - 1], weights.best};
}

constexpr int AT_ONCE = 4;  // proposals, a warp each
static_assert(PROPOSALS == 2 * AT_ONCE);

// A lane's random numbers for one proposal.
struct Variates {
  float tiles[4], share, token;
};

__device__ __forceinline__ Variates variates_for(const Noise& noise, int attempt) {
  const u32 race = 1 + 3 * attempt;
  const uint4 four = noise.bits(race, lane()), more = noise.bits(race + 1, lane());
  return {{exponential(four.x), exponential(four.y), exponential(four.z), exponential(four.w)},
          exponential(more.x), exponential(more.y)};
}

struct Proposals {
  Key keys[PROPOSALS];
};

// Adds to the block's Proposals a draw from the unfiltered row, in three small races: a tile, a
// share of it, a token of that. A warp calls as one.
template <class R>
__device__ __forceinline__ void propose(Weights weights, const Noise& noise, int attempt,
                                        const Variates& variates) {
  const Summary& summary = shared<Summary>();
  const R& row = Tokens<R>::row();
  float tiles[4];
  tile_weights(summary.tiles, weights, tiles);
  u64 result = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    result = max(result, run(4 * lane() + i, tiles[i], variates.tiles[i]));

  u32 share = runner_of(warp_max(result)) * 32 + lane();
  const float weight = summary.share_sums[share] * weights.of(value_at(share_peaks()[share]));
  share = runner_of(warp_max(run(share, weight, variates.share)));

  Key key = result = 0;
#pragma unroll 1
  for (int n = lane(), id = nth_id(share, n); id < row.logits.size; n += 32, id += FOLD) {
    const float x = row.at(id);
    const float variate = n < 32 ? variates.token : rare_variate(noise, 3 + 3 * attempt, n);
    const u64 mine = run(n, weights.of(x), variate);
    if (mine > result) result = mine, key = make_key(level_of(x), id);
  }
  if (lane() == runner_of(warp_max(result)) % 32) shared<Proposals>().keys[attempt] = key;
}

// Whether this warp makes one of the first proposals. Without a filter, one is enough.
__device__ __forceinline__ bool proposes(const Filters& filters) {
  return !filters.short_list() && warp() < (filters.any() ? AT_ONCE : 1);
}

template <class R>
__device__ __noinline__ void propose_more(Weights weights, const Noise& noise) {
  if (const int attempt = AT_ONCE + warp(); attempt < PROPOSALS)
    propose<R>(weights, noise, attempt, variates_for(noise, attempt));
  __syncthreads();
}

// The winner among all tokens from `edge` up.
template <class R>
__device__ __noinline__ Key race_from(Key edge, Weights weights, const Noise& noise) {
  u64 result = 0;
  Tokens<R>().for_each(edge, [&](Key key) {
    const float variate = rare_variate(noise, 0, id_of(key));
    result = max(result, run(id_of(key), weights.of(value_of(key)), variate));
  });
  const u32 id = runner_of(block_max(result));
  if (id >= Tokens<R>::row().logits.size) return 0;
  return make_key(level_of(Tokens<R>::row().at(id)), id);
}

// The first proposal that is kept or, failing that, the winner of a race of the kept tokens.
template <class R>
__device__ __noinline__ Choice first_kept(const Filters& filters, float best, const Noise& noise,
                                          bool needs_edge) {
  const Key* proposals = shared<Proposals>().keys;
  const Weights weights{best, filters.scale};
  // Top-p after top-k starts with a selection, which overwrites the sums that proposals need.
  if (filters.both_tops()) propose_more<R>(weights, noise);
  KeptSet<R> kept(filters, weights);
  Key key = 0;
#pragma unroll 1
  for (int attempt = 0; !key && attempt < PROPOSALS; ++attempt) {
    if (attempt == AT_ONCE && !filters.both_tops()) propose_more<R>(weights, noise);
    if (kept.holds(proposals[attempt])) key = proposals[attempt];
  }
  if (!key || needs_edge) kept.find_edge();
  return {key ? key : race_from<R>(kept.edge, weights, noise), kept.edge, best};
}

// For any filters but a small top-k. The variates are made ahead, during the scan's last wait.
template <class R>
__device__ __forceinline__ Choice draw_by_rejection(const Filters& filters, float best,
                                                    const Noise& noise, Variates variates,
                                                    bool needs_edge) {
  const Weights weights{best, filters.scale};
  if (proposes(filters)) propose<R>(weights, noise, warp(), variates);
  __syncthreads();
  const Key first = shared<Proposals>().keys[0];
  if (!filters.any() || (!needs_edge && plainly_kept(filters, weights, first)))
    return {first, filters.edge_at(0, best), best};
  return first_kept<R>(filters, best, noise, needs_edge);
}
