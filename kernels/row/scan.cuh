// The scan, which is the one pass over all of a row's logits. It leaves a summary in shared memory:
// the peak and the sum of weights of each share and tile. Later steps read again only the few
// shares whose peaks show that they matter.
//
// At small batch sizes the blocks of a cluster split the row, and the first block then continues
// alone.
#pragma once
#include "core/select.cuh"
#include "row/row.cuh"
#include "row/online_softmax.cuh"
#include "row/cluster.cuh"

struct ScanSummary {
  TileStats tiles, raw_tiles;  // with the edits and temperature, and without
  union {
    float share_sums[MAX_SHARES];  // like TileStats::sum; any selection overwrites them
    SelectionScratch selection;
  };
  u32 listed_shares;  // how many shares are in `share_list`
};

// The dynamic shared memory holds six bytes for each share: its peak, as ordered bits, and room for
// one entry in a list of shares.
__device__ __forceinline__ u32* share_peaks() { return reinterpret_cast<u32*>(dynamic_shared()); }
__device__ __forceinline__ u16* share_list(int shares) { return (u16*)(share_peaks() + shares); }

// What a scan finds besides the tiles' peaks.
struct ScanOptions {
  float scale;       // Weights::scale for summing the edited row's weights, or 0 for no sums
  bool raw_sums;     // whether to sum the unedited row's weights, at temperature 1
  bool greedy;       // whether to find the peak's id; `scale` must then be 0
  bool share_peaks;  // whether to store each share's peak
};

// Returns a key made of a slab's peak and the first id of the first chunk that holds the peak.
template <class Slab>
__device__ __forceinline__ Key peak_chunk(const Slab& slab, int first) {
  float top = slab.template peak<true, 1>(LANE_CHUNKS - 1);
  int chunk = LANE_CHUNKS - 1;
#pragma unroll
  for (int i = LANE_CHUNKS - 2; i >= 0; --i) {
    const float peak = slab.template peak<true, 1>(i);
    if (ieee_at_least(peak, top)) chunk = i;
    top = float_max<true>(top, peak);
  }
  return make_key(to_ordered(top), first + chunk * CHUNK_STRIDE);
}

// Returns the first id in a chunk whose value has the given ordered bits. The whole warp calls
// this.
template <class R>
__device__ __forceinline__ u32 find_in_chunk(const R& row, u32 first, u32 ordered) {
  const bool found = lane() < CHUNK && to_ordered(row.at(first + lane())) == ordered;
  return first + __ffs(__ballot_sync(~0u, found)) - 1;
}

// The Scanner (row/cluster.cuh) that fills in a ScanSummary.
template <class R>
struct SummaryScanner {
  using Slab = typename R::Slab;
  const R& row;
  ScanOptions options;
  u32 warp_peak = 0;  // the highest peak among this warp's tiles so far

  struct TileResult {
    u32 share_peak, share_sum;
    u32 tile_word;  // lanes 0 to 3 hold the tile's peak, sum, raw peak and raw sum
  };

  __device__ __forceinline__ TileResult scan_tile(int tile) {
    OnlineSoftmax edited, raw;
    Key best = 0;  // in a greedy scan, the peak so far and the first id of its chunk
#pragma unroll 1
    for (int first = tile * SLAB + lane() * CHUNK; first < row.logits.size; first += TILE_STRIDE)
      row.read_slab(
          first,
          [&](const Slab& slab) {
            if (options.raw_sums) raw.add_slab<false>(slab, LOG2_E);
          },
          [&](const Slab& slab) {
            if (options.greedy) best = max(best, peak_chunk(slab, first));
            else edited.add_slab<true>(slab, options.scale);
          },
          [&](float x, u32 id) {
            if (options.greedy) best = max(best, make_key(to_ordered(x), id - id % CHUNK));
            else edited.add<true, 1>(&x, x, options.scale);
          });

    const u32 ordered =
        options.greedy ? max(u32(best >> 32), ORDERED_NEG_INF) : to_ordered(edited.peak);
    uint2 pair = edited.warp_reduce(ordered, options.scale);
    if (options.greedy && pair.x >= warp_peak) {
      warp_peak = pair.x;
      pair.y = find_in_chunk(row, warp_min(ordered == pair.x ? id_of(best) : ~0u), pair.x);
    }
    if (options.raw_sums)
      if (const uint2 raw_pair = raw.warp_reduce(to_ordered(raw.peak), LOG2_E); lane() >= 2)
        pair = raw_pair;
    return {.share_peak = ordered,
            .share_sum = __float_as_uint(edited.sum),
            .tile_word = lane() % 2 ? pair.y : pair.x};
  }

  template <class Store>
  __device__ __forceinline__ void store_result(const TileResult& found, int tile,
                                               Store store) const {
    ScanSummary& summary = shared<ScanSummary>();
    const int share = tile * 32 + lane();
    if (options.share_peaks) store(share_peaks() + share, found.share_peak);
    if (options.scale) store(summary.share_sums + share, found.share_sum);
    TileStats& tiles = lane() & 2 ? summary.raw_tiles : summary.tiles;
    if (lane() < 4) store(tiles.word(lane() & 1, tile), found.tile_word);
  }
};

// Scans a row. Every thread of the cluster calls this. It returns true in the first block, whose
// shared memory gets the ScanSummary.
template <class R>
__device__ __forceinline__ bool scan_row(const R& row, ScanOptions options, Cluster cluster) {
  if (!scan_tiles(SummaryScanner<R>{row, options}, row.logits.size, cluster)) return false;
  ScanSummary& summary = shared<ScanSummary>();
  if (const int tile = threadIdx.x; tile >= count_tiles(row.logits.size) && tile < TILES)
    summary.tiles.clear(tile), summary.raw_tiles.clear(tile);
  __syncthreads();
  return true;
}
