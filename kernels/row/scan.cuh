// The one read of the logits. It leaves a summary in shared memory: the peak and the mass of each
// share and tile. Whatever follows reads again only the few shares whose peak says that it must.
//
// At small batch the blocks of a cluster split a row, and the first one carries on alone.
#pragma once
#include "row/row.cuh"
#include "core/select.cuh"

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
      sum = fmaf(sum, weights.of(peak), N > 1 ? parts[0] + parts[1] : parts[0]);
    }
    peak = weights.best;
  }

  // The tile's peak and the bits of its sum. A warp calls as one.
  __device__ uint2 of_warp(u32 level, float scale) const {
    const u32 top = warp_max(level);
    if (!scale) return {top, 0};
    return {top, __float_as_uint(warp_sum(ieee_mul(sum, Weights{value_at(top), scale}.of(peak))))};
  }
};

// What a scan finds besides the tiles' peaks.
struct Wanted {
  float scale;  // for sums of the edited row's weights, or 0 for none
  bool raw;     // the unedited row's sums, at temperature 1
  bool greedy;  // where the peak is; not with a scale
  bool shares;  // their peaks
};

// A row's blocks, which are a cluster if there are several. A kernel starts by making one.
struct Team {
  int blocks;

  __device__ explicit Team(int blocks) : blocks(blocks) {
    if (blocks == 1) return;
    if (threadIdx.x == 0) inbox_open();
    cluster_arrive();
  }

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  // The first block, which has more to do, comes last.
  __device__ int first_tile() const { return warp() * blocks + (blocks - 1 - rank()); }

  // Every thread calls this, after some set-up that hides the wait. It empties the L1 cache.
  __device__ void meet() const {
    if (blocks > 1) cluster_wait();
  }

  // Starts a warp's first loads, for a kernel that must wait for something else before it scans.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    const int id = first_tile() * SLAB + lane() * (SLAB / 32);
    if (id < logits.size) prefetch(logits.data + id * logits.step);
  }

  // The first block calls this between `scan_row` and its first look at the Summary.
  __device__ void await_summary() const {
    if (blocks > 1) inbox_wait();
  }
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
