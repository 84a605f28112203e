// The one read of the logits. It leaves a summary in shared memory: the peak and the mass of each
// share and tile. Whatever follows reads again only the few shares whose peak says that it must.
//
// At small batch the blocks of a cluster split a row, and the first one carries on alone.
#pragma once
#include "row.cuh"
#include "select.cuh"

// Tiles past the row's end are ABSENT, with a sum of 0.
struct alignas(16) Tiles {
  u32 peak[TILES];  // levels; NaN is above all
  union {
    float sum[TILES];    // of weights relative to the peak
    u32 peak_id[TILES];  // after a greedy scan, for the tiles that reach the row's peak
  };
};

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

// A lane's running peak and sum of weights.
struct Tally {
  float peak = -INF, sum = 0;

  // Takes in `values[0]` to `values[N - 1]`, of which `top` is the largest.
  template <bool NanWins, int N, class Values>
  __device__ __forceinline__ void add(const Values& values, float top, float scale) {
    const Weights weights{larger<NanWins>(peak, top), scale};
    if (scale) {
      // With a finite base, saturating makes the weight of +inf 1, and that of NaN 0.
      const float base = fminf(fmaxf(weights.best, -LARGEST), LARGEST);
      float parts[2];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float weight = __saturatef(fast_exp2((values[i] - base) * scale));
        parts[i % 2] = i < 2 ? weight : parts[i % 2] + weight;
      }
      sum = fmaf(sum, weights.of(peak), parts[0] + parts[1]);
    }
    peak = weights.best;
  }

  // The tile's peak and the bits of its sum. A warp calls as one.
  __device__ uint2 of_warp(float scale) const {
    const u32 top = warp_max(level_of(peak));
    return {top, scale ? __float_as_uint(warp_sum(ieee_mul(sum, Weights{value_at(top), scale}.of(peak)))) : 0};
  }
};

// What a scan finds besides the tiles' peaks.
struct Wanted {
  float scale;  // for sums of the edited row's weights, or 0 for none
  bool raw;     // the unedited row's sums, at temperature 1
  bool greedy;  // where the peak is; not with a scale
  bool shares;  // their peaks
};

// A row's blocks, which are a cluster if there are several.
struct Team {
  int blocks;

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  __device__ int first_tile() const { return warp() * blocks + rank(); }

  // The first block calls this between `scan_row` and its first look at the Summary.
  __device__ void await_summary() const {
    if (blocks > 1) inbox_wait();
  }

  // Starts the first loads, to overlap with the kernel's set-up.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    const int id = first_tile() * SLAB + lane() * (SLAB / 32);
    if (id < logits.size) prefetch(logits.data + id * logits.step);
  }
};

// The lowest id at a tile's peak, which the shares of these `lanes` hold. A warp calls as one.
template <class R>
__device__ __forceinline__ u32 find_peak(const R& row, int tile, u32 peak, u32 lanes) {
  u32 id = ~0u;
  for (; lanes; lanes &= lanes - 1) {
    const u32 share = tile * 32 + __ffs(lanes) - 1;
    if (first_id(share) > id) break;
#pragma unroll 1
    for (int token = nth_id(share, lane()); token < row.logits.size; token += FOLD)
      if (level_of(row.at(token)) == peak) id = min(id, u32(token));
    id = warp_min(id);
  }
  return id;
}

__device__ __forceinline__ void store_here(void* to, u32 bits) { *static_cast<u32*>(to) = bits; }

// Every thread of the team calls this. Returns true in the first block, which gets the Summary.
template <class R>
__device__ __forceinline__ bool scan_row(const R& row, Wanted wanted, Team team) {
  Summary& summary = shared<Summary>();
  // Lanes 0 to 3 each store one of a tile's four words.
  u32* const words = reinterpret_cast<u32*>(&summary) + lane() * TILES;
  const int size = row.logits.size, tiles = count_tiles(size);
  if (team.blocks > 1) {
    if (team.rank() == 0 && threadIdx.x == 0)
      inbox_open(4 * tiles * (4 + 32 * (wanted.shares + (wanted.scale != 0))));
    cluster_arrive();
  }

  u32 warp_peak = 0;
#pragma unroll 1
  for (int tile = team.first_tile(); tile < tiles; tile += team.blocks * warps()) {
    Tally edited, raw;
    const auto as_stored = [&](const typename R::Slab& slab, bool edit) {
      if (wanted.raw) raw.add<false, 32>(slab, slab.template peak<false>(), LOG2_E);
      if (!edit) edited.add<true, 32>(slab, slab.template peak<true>(), wanted.scale);
    };
    const auto as_edited = [&](const float* x, int) {
      edited.add<true, CHUNK>(x, largest<true, CHUNK>(x), wanted.scale);
    };
#pragma unroll 1
    for (int first = tile * SLAB + lane() * CHUNK; first < size; first += FOLD)
      row.read_slab(first, as_stored, as_edited);

    const u32 level = level_of(edited.peak);
    uint2 pair = edited.of_warp(wanted.scale);
    if (wanted.greedy && pair.x >= warp_peak) {
      warp_peak = pair.x;
      pair.y = find_peak(row, tile, pair.x, __ballot_sync(~0u, level == pair.x));
    }
    if (wanted.raw)
      if (const uint2 raw_pair = raw.of_warp(LOG2_E); lane() >= 2) pair = raw_pair;

    const auto hand_over = [&](void (*store)(void*, u32)) {
      const int share = tile * 32 + lane();
      if (wanted.shares) store(share_peaks() + share, level);
      if (wanted.scale) store(summary.share_sums + share, __float_as_uint(edited.sum));
      if (lane() < 4) store(words + tile, lane() % 2 ? pair.y : pair.x);
    };
    if (team.blocks == 1) {
      hand_over(store_here);
    } else {
      if (tile == team.first_tile()) cluster_wait();  // for the inbox; the loads have hidden it
      hand_over(inbox_send);
    }
  }
  if (team.blocks > 1 && team.first_tile() >= tiles) cluster_wait();
  if (team.rank()) return false;

  if (const int tile = threadIdx.x; tile >= tiles && tile < TILES) {
    summary.tiles.peak[tile] = summary.raw_tiles.peak[tile] = ABSENT;
    summary.tiles.sum[tile] = summary.raw_tiles.sum[tile] = 0;
  }
  __syncthreads();
  return true;
}

// In the functions below a lane takes four consecutive tiles, and a warp calls as one.
__device__ __forceinline__ u32 row_peak(const Tiles& tiles) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  return warp_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
}

__device__ __forceinline__ u32 row_peak_id(const Tiles& tiles, u32 peak) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  const uint4 ids = reinterpret_cast<const uint4*>(tiles.peak_id)[lane()];
  const auto id = [&](u32 level, u32 found) { return level == peak ? found : ~0u; };
  return warp_min(min(min(id(peaks.x, ids.x), id(peaks.y, ids.y)),
                      min(id(peaks.z, ids.z), id(peaks.w, ids.w))));
}

__device__ __forceinline__ void tile_weights(const Tiles& tiles, Weights weights, float (&out)[4]) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  const float4 sums = reinterpret_cast<const float4*>(tiles.sum)[lane()];
  out[0] = ieee_mul(sums.x, weights.of(value_at(peaks.x)));
  out[1] = ieee_mul(sums.y, weights.of(value_at(peaks.y)));
  out[2] = ieee_mul(sums.z, weights.of(value_at(peaks.z)));
  out[3] = ieee_mul(sums.w, weights.of(value_at(peaks.w)));
}

__device__ __forceinline__ float row_weight(const Tiles& tiles, Weights weights) {
  float four[4];
  tile_weights(tiles, weights, four);
  return warp_sum(four[0] + four[1] + (four[2] + four[3]));
}
