// Drawing a token from a scanned row. cupydecode/reference/sampling.py defines which one.
#pragma once
#include "filters.cuh"
#include "noise.cuh"

struct Choice {
  Key key;
  Key edge;  // of the kept set, if it was asked for
};

// Out of line, for where it is rare or would be unrolled.
__device__ __noinline__ float run_variate(const Noise& noise, u32 race, u32 runner) {
  return noise.variate(race, runner);
}

// A small top-k: list the best k, cut the list, and race what is left.
template <class R>
__device__ __forceinline__ Choice draw_from_list(const Filters& filters, Weights weights,
                                                 const Noise& noise) {
  const Key* keys = shared<ShortList>().keys;
  const bool listed = threadIdx.x < list_best<R>(weights.best, filters.top_k);
  const Key key = listed ? keys[threadIdx.x] : 0;
  const Prefix mass = block_prefix(listed ? weights.mass(key) : 0);
  const bool kept = listed && mass.before < filters.nucleus(mass.total) &&
                    key >= filters.edge_at(filters.min_p, weights.best);
  const u64 result =
      kept ? run(threadIdx.x, weights.of(value_of(key)), noise.variate(0, id_of(key))) : 0;
  return {keys[runner_of(block_max(result))], keys[__syncthreads_count(kept) - 1]};
}

// A draw from the unfiltered row in three small races: a tile, a share of it, a token of that.
// A warp calls as one.
template <class R>
__device__ __forceinline__ Key propose(Weights weights, const Noise& noise, int attempt) {
  const Summary& summary = shared<Summary>();
  const R& row = Tokens<R>::row();
  const u32 race = 1 + 3 * attempt;
  const uint4 four = noise.bits(race, lane());
  const u32 tile_bits[4] = {four.x, four.y, four.z, four.w};
  const float share_variate = noise.variate(race + 1, lane()), token_variate = noise.variate(race + 2, lane());

  float tiles[4];
  tile_weights(summary.tiles, weights, tiles);
  u64 result = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) result = max(result, run(4 * lane() + i, tiles[i], exponential(tile_bits[i])));

  u32 share = runner_of(warp_max(result)) * 32 + lane();
  const float weight = summary.share_sums[share] * weights.of(value_at(share_peaks()[share]));
  share = runner_of(warp_max(run(share, weight, share_variate)));

  Key key = result = 0;
  for (int n = lane(), id = nth_id(share, n); id < row.logits.size; n += 32, id += FOLD) {
    const float x = row.at(id);
    const u64 mine = run(n, weights.of(x), n < 32 ? token_variate : run_variate(noise, race + 2, n));
    if (mine > result) result = mine, key = make_key(level_of(x), id);
  }
  return __shfl_sync(~0u, key, runner_of(warp_max(result)) % 32);
}

// The winner among all tokens from `edge` up.
template <class R>
__device__ __noinline__ Key race_from(Key edge, Weights weights, const Noise& noise) {
  u64 result = 0;
  Tokens<R>().for_each(edge, [&](Key key) {
    result = max(result, run(id_of(key), weights.of(value_of(key)), run_variate(noise, 0, id_of(key))));
  });
  const u32 id = runner_of(block_max(result));
  return make_key(level_of(Tokens<R>::row().at(id)), id);
}

// Any other filters: the first proposal that is kept or, failing that, a race of the kept tokens.
template <class R>
__device__ __forceinline__ Choice draw_by_rejection(const Filters& filters, Weights weights,
                                                    const Noise& noise, bool find_edge) {
  struct Proposals { Key keys[PROPOSALS]; };
  Key* proposals = shared<Proposals>().keys;
  int made = 0;
  const auto propose_up_to = [&](int count) {
    for (int attempt = made + warp(); attempt < count; attempt += warps()) {
      const Key key = propose<R>(weights, noise, attempt);
      if (lane() == 0) proposals[attempt] = key;
    }
    made = count;
    __syncthreads();
  };

  KeptSet<R> kept;
  Key key = 0;
  for (int attempt = 0; !key && attempt < PROPOSALS; ++attempt) {
    // Top-k's selection overwrites the sums that proposals need, so then all are made at once.
    if (attempt == made) propose_up_to(filters.top_k || made ? PROPOSALS : filters.any() ? 2 : 1);
    if (attempt == 0) kept = KeptSet<R>(filters, weights);
    if (kept.holds(proposals[attempt])) key = proposals[attempt];
  }
  if (!key || find_edge) kept.settle();
  return {key ? key : race_from<R>(kept.edge, weights, noise), kept.edge};
}

template <class R>
__device__ __forceinline__ Choice draw_greedily(u32 peak) {
  Key* keys = shared<ShortList>().keys;
  if (warp() == 0) {
    const u32 id = find_peak<R>(peak);
    if (lane() == 0) keys[0] = make_key(peak, id);
  }
  __syncthreads();
  return {keys[0], keys[0]};
}
