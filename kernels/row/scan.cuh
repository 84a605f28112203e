// The one read of the logits. It leaves a summary in shared memory: the peak and the mass of each
// share and tile. Whatever follows reads again only the few shares whose peak says that it must.
//
// At small batch the blocks of a cluster split a row, and the first one carries on alone.
#pragma once
#include "core/select.cuh"
#include "row/row.cuh"
#include "row/tally.cuh"
#include "row/team.cuh"

struct Summary {
  Tiles tiles, raw_tiles;  // with the edits and temperature, and without
  union {
    float share_sums[SHARES];  // as Tiles::sum; gone after any selection
    Selection selection;
  };
  u32 picked;  // how many shares are in `share_list`
};

// The launch's shared memory holds six bytes a share: its peak, and room in a list of shares.
__device__ __forceinline__ u32* share_peaks() { return reinterpret_cast<u32*>(launch_shared()); }
__device__ __forceinline__ u16* share_list(int shares) { return (u16*)(share_peaks() + shares); }

// What a scan finds besides the tiles' peaks.
struct Wanted {
  float scale;  // for sums of the edited row's weights, or 0 for none
  bool raw;     // the unedited row's sums, at temperature 1
  bool greedy;  // where the peak is; not with a scale
  bool shares;  // their peaks
};

// A slab's peak, with the first id of the first chunk that holds it.
template <class Slab>
__device__ __forceinline__ Key peak_chunk(const Slab& slab, int first) {
  float top = slab.template peak<true, 1>(CHUNKS - 1);
  int chunk = CHUNKS - 1;
#pragma unroll
  for (int i = CHUNKS - 2; i >= 0; --i) {
    const float peak = slab.template peak<true, 1>(i);
    if (ieee_at_least(peak, top)) chunk = i;
    top = larger<true>(top, peak);
  }
  return make_key(level_of(top), first + chunk * CHUNK_GAP);
}

// The first id in a chunk whose value is at `level`. A warp calls as one.
template <class R>
__device__ __forceinline__ u32 find_in_chunk(const R& row, u32 first, u32 level) {
  const bool found = lane() < CHUNK && level_of(row.at(first + lane())) == level;
  return first + __ffs(__ballot_sync(~0u, found)) - 1;
}

// The Scanner (row/team.cuh) that fills in a Summary.
template <class R>
struct Summariser {
  using Slab = typename R::Slab;
  const R& row;
  Wanted wanted;
  u32 warp_peak = 0;  // of this warp's tiles so far

  struct Found {
    u32 share_peak, share_sum;
    u32 tile_word;  // in lanes 0 to 3: the tile's peak and sum, then its raw ones
  };

  __device__ __forceinline__ Found read(int tile) {
    Tally edited, raw;
    Key best = 0;  // if greedy; its id is a chunk's
#pragma unroll 1
    for (int first = tile * SLAB + lane() * CHUNK; first < row.logits.size; first += FOLD)
      row.read_slab(
          first,
          [&](const Slab& slab) {
            if (wanted.raw) raw.add_slab<false>(slab, LOG2_E);
          },
          [&](const Slab& slab) {
            if (wanted.greedy) best = max(best, peak_chunk(slab, first));
            else edited.add_slab<true>(slab, wanted.scale);
          },
          [&](float x, u32 id) {
            if (wanted.greedy) best = max(best, make_key(level_of(x), id - id % CHUNK));
            else edited.add<true, 1>(&x, x, wanted.scale);
          });

    const u32 level = wanted.greedy ? max(u32(best >> 32), ABSENT) : level_of(edited.peak);
    uint2 pair = edited.of_warp(level, wanted.scale);
    if (wanted.greedy && pair.x >= warp_peak) {
      warp_peak = pair.x;
      pair.y = find_in_chunk(row, warp_min(level == pair.x ? id_of(best) : ~0u), pair.x);
    }
    if (wanted.raw)
      if (const uint2 raw_pair = raw.of_warp(level_of(raw.peak), LOG2_E); lane() >= 2)
        pair = raw_pair;
    return {level, __float_as_uint(edited.sum), lane() % 2 ? pair.y : pair.x};
  }

  template <class Store>
  __device__ __forceinline__ void leave(const Found& found, int tile, Store store) const {
    Summary& summary = shared<Summary>();
    const int share = tile * 32 + lane();
    if (wanted.shares) store(share_peaks() + share, found.share_peak);
    if (wanted.scale) store(summary.share_sums + share, found.share_sum);
    Tiles& tiles = lane() & 2 ? summary.raw_tiles : summary.tiles;
    if (lane() < 4) store(tiles.word(lane() & 1, tile), found.tile_word);
  }
};

// Every thread of the team calls this. Returns true in the first block, which gets the Summary.
template <class R>
__device__ __forceinline__ bool scan_row(const R& row, Wanted wanted, Team team) {
  if (!scan_tiles(Summariser<R>{row, wanted}, row.logits.size, team)) return false;
  Summary& summary = shared<Summary>();
  if (const int tile = threadIdx.x; tile >= count_tiles(row.logits.size) && tile < TILES)
    summary.tiles.clear(tile), summary.raw_tiles.clear(tile);
  __syncthreads();
  return true;
}
