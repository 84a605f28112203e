// The scan of row/scan.cuh with two more sums: one for the entropy, and the number of tokens that
// come before a given one. The peaks and weights are the sampler's, bit for bit.
#pragma once
#include "row/scan.cuh"
#include "scoring/rows.cuh"

// A spread is a sum of weight * -log2(weight), relative to a peak. Every term lies in [0, 0.54], so
// saturating only turns the 0 * inf of an impossible token, or of an infinite one, into 0.
__device__ __forceinline__ float spread_of(float weight, float exponent) {
  return __saturatef(weight * -exponent);
}

// A spread, relative to a higher peak.
__device__ __forceinline__ float lowered(float spread, float sum, float peak, Weights higher) {
  const float weight = higher.of(peak);
  return fmaf(spread, weight, sum * spread_of(weight, higher.exponent(peak)));
}

struct TileExtras {
  float spread[TILES];
  u32 ahead[TILES];

  // As Tiles::word.
  __device__ u32* word(bool second, int tile) { return (second ? ahead : (u32*)spread) + tile; }
};

// What a scan finds besides the tiles' peaks.
struct Sought {
  float scale;  // for sums of weights, or 0 for none
  bool spread, shares;
  Key ranked;  // counts the tokens ahead of this key, unless it is 0
};

// How many of a slab's values come before `key`. Ties in the key's own chunk are left out.
template <class Slab>
__device__ __forceinline__ u32 count_ahead(const Slab& slab, int first, Key key) {
  u32 count = 0;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const bool ties_lose = first + chunk * CHUNK_GAP + CHUNK > id_of(key);
    const float least = value_at(u32(key >> 32) + ties_lose);
#pragma unroll
    for (int n = 0; n < CHUNK; ++n) count += ieee_at_least(slab[chunk * CHUNK + n], least);
  }
  return count;
}

// Adds a slab, whose peak is `top`, to a lane's tally and, if that is sought, to its spread.
// The scan is bound by its instructions, so only a slab with an infinity guards against one.
template <class Slab>
__device__ __forceinline__ void add_slab(const Slab& slab, float top, const Sought& sought,
                                         Tally& tally, float& spread) {
  const Weights higher{larger<true>(tally.peak, top), sought.scale};
  if (!sought.spread && higher.best < INF)
    return tally.add<true, 32, true>(slab, top, sought.scale, [](float, float) {});
  const Tally before = tally;
  float part = 0;
  tally.add<true, 32, true>(slab, top, sought.scale, [&](float weight, float exponent) {
    part = fmaf(weight, -exponent, part);
  });
  if (!(part >= 0 && higher.best < INF)) {
    tally = before, part = 0;
    tally.add<true, 32, false>(slab, top, sought.scale, [&](float weight, float exponent) {
      part += spread_of(weight, exponent);
    });
  }
  spread = lowered(spread, before.sum, before.peak, higher) + part;
}

// A Scanner (row/team.cuh).
template <class R>
struct Scorer {
  using Slab = typename R::Slab;
  const R& row;
  Sought sought;

  struct Found {
    u32 share_peak;
    u32 tile_word;  // in lanes 0 to 3: the tile's peak, sum, spread and count
  };

  __device__ __forceinline__ Found read(int tile) const {
    Tally tally;
    float spread = 0;
    u32 ahead = 0;
#pragma unroll 1
    for (int first = tile * SLAB + lane() * CHUNK; first < row.logits.size; first += FOLD) {
      const auto take = [&](const Slab& slab) {
        const float top = slab.template peak<true>();
        add_slab(slab, top, sought, tally, spread);
        if (sought.ranked && ieee_at_least(top, value_of(sought.ranked)))
          ahead += count_ahead(slab, first, sought.ranked);
      };
      row.read_slab(first, [](const Slab&) {}, take, [](float, u32) {});
    }

    const u32 level = level_of(tally.peak);
    const uint2 pair = tally.of_warp(level, sought.scale);
    if (sought.spread)
      spread = warp_sum(lowered(spread, tally.sum, tally.peak, {value_at(pair.x), sought.scale}));
    if (sought.ranked) ahead = warp_sum(ahead);
    const uint2 mine = lane() & 2 ? uint2{__float_as_uint(spread), ahead} : pair;
    return {level, lane() & 1 ? mine.y : mine.x};
  }

  template <class Store>
  __device__ __forceinline__ void leave(const Found& found, int tile, Store store) const {
    if (sought.shares) store(share_peaks() + tile * 32 + lane(), found.share_peak);
    u32* word = lane() & 2 ? shared<TileExtras>().word(lane() & 1, tile)
                           : shared<Summary>().tiles.word(lane() & 1, tile);
    if (lane() < 4) store(word, found.tile_word);
  }
};

struct GivenIds {
  bool bad;      // one is past the vocabulary
  bool padding;  // as `is_padding`
};

// Every thread of the team calls this. It returns true in the first block, with `ids` filled in.
// That block may then call the functions below.
template <class R>
__device__ __forceinline__ bool scan_scored(const ScoredRows& rows, RowIndex index, const R& row,
                                            Sought sought, Team team, GivenIds& ids) {
  if (sought.shares && threadIdx.x == 0) shared<R>() = row;
  // The last warp has the fewest tiles. It fetches ahead the logits that the results start from.
  bool bad = false, real = false;
#pragma unroll 1
  for (u32 n = blockDim.x - 1 - threadIdx.x; !team.rank() && n < rows.count; n += blockDim.x) {
    const int token = row_token(rows, index, n);
    bad |= token == rows.vocab_size, real |= token >= 0;
    if (const u32 id = token - rows.first; id < row.logits.size)
      prefetch(row.logits.data + id * row.logits.step);
  }
  if (!scan_tiles(Scorer<R>{row, sought}, row.logits.size, team)) return false;
  if (const int tile = threadIdx.x; tile >= count_tiles(row.logits.size) && tile < TILES) {
    shared<Summary>().tiles.clear(tile);
    shared<TileExtras>().spread[tile] = 0, shared<TileExtras>().ahead[tile] = 0;
  }
  ids.bad = __syncthreads_or(bad);
  ids.padding = !__syncthreads_or(real) && rows.count;
  team.await_summary();
  return true;
}

__device__ __forceinline__ int scored_status(u32 peak, bool bad_parameter) {
  if (bad_parameter) return STATUS_BAD_PARAMETER;
  if (peak > level_of(INF)) return STATUS_NAN_LOGITS;
  return peak == ABSENT ? STATUS_NO_CANDIDATE : STATUS_OK;
}

// A warp calls as one.
__device__ __forceinline__ RowSoftmax row_softmax(u32 peak, const Sought& sought) {
  const Tiles& tiles = shared<Summary>().tiles;
  const Weights weights{value_at(peak), sought.scale};
  const float total = row_weight(tiles, weights), log_total = logf(total);
  if (!sought.spread) return {weights.best, log_total, 0};
  float spread = 0;
#pragma unroll
  for (int tile = lane(); tile < TILES; tile += 32)
    spread += lowered(shared<TileExtras>().spread[tile], tiles.sum[tile],
                      value_at(tiles.peak[tile]), weights);
  return {weights.best, log_total, fmaf(warp_sum(spread) / total, LN_2, log_total)};
}
