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
  Tiles tiles, raw_tiles;  // with the edits and temperature, and without; sent as one array
  union {
    float share_sums[SHARES];  // as Tiles::sum; gone after any selection
    Selection selection;
  };
  u32 picked;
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

__device__ __forceinline__ void store_here(void* to, u32 bits) { *static_cast<u32*>(to) = bits; }

// Every thread of the team calls this. Returns true in the first block, which gets the Summary.
template <class R>
__device__ __forceinline__ bool scan_row(const R& row, Wanted wanted, Team team) {
  Summary& summary = shared<Summary>();
  // Lanes 0 to 3 each store one of a tile's four words.
  u32* const words = reinterpret_cast<u32*>(&summary) + lane() * TILES;
  const int size = row.logits.size, tiles = count_tiles(size);
  u32 warp_peak = 0;
  // The shuffle tells the compiler that the warp stays together.
#pragma unroll 1
  for (int tile = __shfl_sync(~0u, team.first_tile(), 0); tile < tiles;
       tile += team.blocks * warps()) {
    Tally edited, raw;
    Key best = 0;  // if greedy; its id is a chunk's
#pragma unroll 1
    for (int first = tile * SLAB + lane() * CHUNK; first < size; first += FOLD)
      row.read_slab(
          first,
          [&](const typename R::Slab& slab) {
            if (wanted.raw) raw.add<false, 32>(slab, slab.template peak<false>(), LOG2_E);
          },
          [&](const typename R::Slab& slab) {
            if (wanted.greedy) best = max(best, peak_chunk(slab, first));
            else edited.add<true, 32>(slab, slab.template peak<true>(), wanted.scale);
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

    const auto hand_over = [&](void (*store)(void*, u32)) {
      const int share = tile * 32 + lane();
      if (wanted.shares) store(share_peaks() + share, level);
      if (wanted.scale) store(summary.share_sums + share, __float_as_uint(edited.sum));
      if (lane() < 4) store(words + tile, lane() % 2 ? pair.y : pair.x);
    };
    if (team.blocks == 1) hand_over(store_here);
    else hand_over(inbox_send);
  }
  if (team.rank()) return false;

  if (team.blocks > 1 && threadIdx.x == 0)
    inbox_expect(4 * tiles * (4 + 32 * (wanted.shares + (wanted.scale != 0))));
  if (const int tile = threadIdx.x; tile >= tiles && tile < TILES) {
    summary.tiles.peak[tile] = summary.raw_tiles.peak[tile] = ABSENT;
    summary.tiles.sum[tile] = summary.raw_tiles.sum[tile] = 0;
  }
  __syncthreads();
  return true;
}
