// The one read of the logits. It leaves a summary in shared memory: the peak and the mass of each
// share and tile. Whatever follows reads again only the few shares whose peak says that it must.
//
// At small batch the blocks of a cluster split a row, and the first one carries on alone.
#pragma once
#include "row.cuh"
#include "select.cuh"

// Tiles past the row's end are ABSENT, with a sum of 0.
struct alignas(16) Tiles {
  u32 peak[TILES];   // levels; NaN is above all
  float sum[TILES];  // of weights relative to the peak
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
    const int id = first_tile() * SLAB + lane() * (SLAB / 32);
    if (id < logits.size) prefetch(logits.data + id * logits.step);
  }
};

// Adds a lane's part of a slab, from id `first` on. An edited one goes a chunk at a time, which
// keeps it packed in few registers.
template <class T, class Edits>
__device__ __forceinline__ void tally_slab(const Row<T, Edits>& row, int first, Sums sums, Tally& edited, Tally& raw) {
  typename Edits::Fetched fetched[CHUNKS];
  const bool edit = row.edited;
  if (edit) {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) fetched[i] = row.edits.fetch(first + i * CHUNK_GAP);
  }
  const Loaded<T, CHUNKS> slab = row.logits.template load<CHUNKS>(first);
  if (sums.raw) raw.add<false, 32>(slab, slab.template peak<false>(), LOG2_E);
  if (!edit) return edited.add<true, 32>(slab, slab.template peak<true>(), sums.scale);
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    float x[CHUNK];
    slab.unpack(i, x);
    row.edits.template apply<CHUNK>(fetched[i], first + i * CHUNK_GAP, x);
    edited.add<true, CHUNK>(x, largest<true, CHUNK>(x), sums.scale);
  }
}

__device__ __forceinline__ void store_here(void* to, u32 bits) { *static_cast<u32*>(to) = bits; }

// Every thread of the team calls this. Returns true in the first block, which then has the Summary.
template <class R>
__device__ __forceinline__ bool scan_row(const R& row, Sums sums, Team team) {
  Summary& summary = shared<Summary>();
  u32* tile_words = reinterpret_cast<u32*>(&summary);
  const int size = row.logits.size, tiles = count_tiles(size);
  if (team.blocks > 1) {
    if (team.rank() == 0 && threadIdx.x == 0) inbox_open(4 * tiles * (sums.scale ? 4 + 64 : 4 + 32));
    cluster_arrive();
  }

  for (int tile = team.first_tile(); tile < tiles; tile += team.blocks * warps()) {
    const int share = tile * 32 + lane();
    Tally edited, raw;
    for (int first = tile * SLAB + lane() * CHUNK; first < size; first += FOLD)
      tally_slab(row, first, sums, edited, raw);
    uint2 pair = edited.of_warp(sums.scale);
    if (sums.raw)
      if (const uint2 raw_pair = raw.of_warp(LOG2_E); lane() >= 2) pair = raw_pair;

    const auto hand_over = [&](void (*store)(void*, u32)) {
      store(share_peaks() + share, level_of(edited.peak));
      if (sums.scale) store(summary.share_sums + share, __float_as_uint(edited.sum));
      if (lane() < 4) store(tile_words + lane() * TILES + tile, lane() % 2 ? pair.y : pair.x);
    };
    if (team.blocks == 1) {
      hand_over(store_here);
    } else {
      if (tile == team.first_tile()) cluster_wait();  // for the inbox; by now the loads have hidden it
      hand_over(inbox_send);
    }
  }
  if (team.blocks > 1 && team.first_tile() >= tiles) cluster_wait();
  if (team.rank()) return false;

  if (const int tile = threadIdx.x; tile >= tiles && tile < TILES)
    for (int i = 0; i < 4; ++i) tile_words[i * TILES + tile] = i % 2 ? 0 : ABSENT;
  __syncthreads();
  if (team.blocks > 1) inbox_wait();
  return true;
}

// In the functions below a lane takes four consecutive tiles, and a warp calls as one.
__device__ __forceinline__ u32 row_peak(const Tiles& tiles) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  return warp_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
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
