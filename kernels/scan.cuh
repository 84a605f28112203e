// The one read of the logits. It leaves a summary in shared memory: the peak and the mass of each
// share and tile. Whatever follows reads again only the few shares whose peak says that it must.
//
// At small batch the blocks of a cluster split a row, and the first one carries on alone.
#pragma once
#include "row.cuh"
#include "select.cuh"

struct Tiles {
  u32 peak[TILES];   // levels; NaN is above all
  float sum[TILES];  // of weights relative to the peak
};

struct Summary {
  Tiles tiles, raw_tiles;  // with the edits and temperature, and without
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

  template <bool NanWins>
  __device__ __forceinline__ void add(const float (&x)[32], float scale) {
    float tops[4] = {peak, x[1], x[2], x[3]};
    const auto larger = [](float a, float b) {
      return NanWins ? max_or_nan(a, b) : max_skipping_nan(a, b);
    };
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (i == 0 || i > 3) tops[i % 4] = larger(tops[i % 4], x[i]);
    const Weights weights{larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])), scale};

    if (scale) {
      const float base = fmaxf(weights.best, -LARGEST);
      float parts[4] = {};
#pragma unroll
      for (int i = 0; i < 32; ++i) parts[i % 4] += fast_exp2((x[i] - base) * scale);
      if (const float any = parts[0] + parts[1] + parts[2] + parts[3]; any != any) {
        // The same sums, but safe from +inf and NaN.
#pragma unroll
        for (int i = 0; i < 32; ++i) parts[i % 4] = (i < 4 ? 0 : parts[i % 4]) + weights.of(x[i]);
      }
      sum = fmaf(sum, weights.of(peak), parts[0] + parts[1] + parts[2] + parts[3]);
    }
    peak = weights.best;
  }
};

// What a scan adds up besides the peaks.
struct Sums {
  float scale;  // of the edited row's weights, or 0 for none
  bool raw;     // the unedited row's, at temperature 1
};

// A row's blocks, which are a cluster if there are several.
struct Team {
  int blocks;

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  __device__ int first_tile() const { return warp() * blocks + rank(); }

  // Starts the first loads, to overlap with the kernel's set-up.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    for (int i = 0; i < CHUNKS; ++i) {
      const int id = nth_id(first_tile() * 32 + lane(), i * CHUNK);
      if (id < logits.size) prefetch(logits.data + id * logits.step);
    }
  }

  __device__ void store(void* to, u32 bits) const {
    if (blocks > 1) inbox_send(to, bits);
    else *static_cast<u32*>(to) = bits;
  }

  __device__ void store_tile(Tiles& tiles, int tile, const Tally& tally, float scale) const {
    const u32 peak = warp_max(level_of(tally.peak));
    if (lane() == 0) store(tiles.peak + tile, peak);
    if (!scale) return;
    const float sum = warp_sum(ieee_mul(tally.sum, Weights{value_at(peak), scale}.of(tally.peak)));
    if (lane() == 0) store(tiles.sum + tile, __float_as_uint(sum));
  }
};

// Every thread of the team calls this. Returns true in the first block, which then has the Summary.
template <class R>
__device__ __forceinline__ bool scan_row(const R& row, Sums sums, Team team) {
  Summary& summary = shared<Summary>();
  const int size = row.logits.size, tiles = count_tiles(size);
  if (team.blocks > 1) {
    const int words = (sums.scale ? 2 : 1) * (32 + 1) + (sums.raw ? 2 : 0);
    if (team.rank() == 0 && threadIdx.x == 0) inbox_open(4 * words * tiles);
    cluster_arrive();
    cluster_wait();
  }

  for (int tile = team.first_tile(); tile < tiles; tile += team.blocks * warps()) {
    const int share = tile * 32 + lane();
    Tally edited, raw;
    for (int first = first_id(share); first < size; first += FOLD) {
      float x[32];
      row.load(first, x, [&] { if (sums.raw) raw.add<false>(x, LOG2_E); });
      edited.add<true>(x, sums.scale);
    }
    team.store(share_peaks() + share, level_of(edited.peak));
    if (sums.scale) team.store(summary.share_sums + share, __float_as_uint(edited.sum));
    team.store_tile(summary.tiles, tile, edited, sums.scale);
    if (sums.raw) team.store_tile(summary.raw_tiles, tile, raw, LOG2_E);
  }

  if (team.rank()) return false;
  if (team.blocks > 1) inbox_wait();
  else __syncthreads();
  return true;
}

// In the two functions below a lane takes four consecutive tiles, and a warp calls as one.
__device__ __forceinline__ u32 row_peak(const Tiles& tiles, int count) {
  u32 peak = 0;
  for (int i = 0; i < 4; ++i)
    if (4 * lane() + i < count) peak = max(peak, tiles.peak[4 * lane() + i]);
  return warp_max(peak);
}

__device__ __forceinline__ float tile_weight(const Tiles& tiles, int tile, Weights weights) {
  return ieee_mul(tiles.sum[tile], weights.of(value_at(tiles.peak[tile])));
}

__device__ __forceinline__ float row_weight(const Tiles& tiles, int count, Weights weights) {
  float sum = 0;
  for (int i = 0; i < 4; ++i)
    if (4 * lane() + i < count) sum += tile_weight(tiles, 4 * lane() + i, weights);
  return warp_sum(sum);
}
