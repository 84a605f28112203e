// The scan of row/scan.cuh with two more sums: one for the entropy, and the number of tokens that
// come before a given one. The peaks and weights are the sampler's, bit for bit.
#pragma once
#include "row/scan.cuh"
#include "scoring/rows.cuh"

// An entropy sum adds up weight * -log2(weight), with weights relative to a peak. This returns one
// term. Every term lies in [0, 0.54], so saturating changes only the 0 * inf of a token at -inf or
// +inf, which becomes 0.
__device__ __forceinline__ float entropy_term(float weight, float exponent) {
  return __saturatef(weight * -exponent);
}

// Converts an entropy sum that is relative to `peak` into one that is relative to a higher peak.
__device__ __forceinline__ float rebase_entropy_sum(float entropy_sum, float sum, float peak,
                                                    Weights higher) {
  const float weight = higher.of(peak);
  return fmaf(entropy_sum, weight, sum * entropy_term(weight, higher.exponent(peak)));
}

// Each tile's entropy sum, and how many of its tokens are ahead of the ranked key.
struct TileExtras {
  float entropy_sum[TILES];
  u32 ahead[TILES];

  // Returns the address of either word of a tile, so that two lanes can store one each.
  __device__ u32* word(bool second, int tile) {
    return (second ? ahead : (u32*)entropy_sum) + tile;
  }
};

// What a scan finds besides the tiles' peaks.
struct ScoreScanOptions {
  float scale;  // Weights::scale for summing the weights, or 0 for no sums
  bool entropy_sum, share_peaks;
  Key ranked;  // the scan counts the tokens ahead of this key, unless it is 0
};

// Returns how many of a slab's values come before `key`. Ties in the key's own chunk are left out.
template <class Slab>
__device__ __forceinline__ u32 count_ahead_in_slab(const Slab& slab, int first, Key key) {
  u32 count = 0;
#pragma unroll
  for (int chunk = 0; chunk < LANE_CHUNKS; ++chunk) {
    const bool ties_lose = first + chunk * CHUNK_STRIDE + CHUNK > id_of(key);
    const float least = from_ordered(u32(key >> 32) + ties_lose);
#pragma unroll
    for (int n = 0; n < CHUNK; ++n) count += ieee_at_least(slab[chunk * CHUNK + n], least);
  }
  return count;
}

// Adds a slab whose peak is `top` to a lane's online softmax and, if the options ask for it, to its
// entropy sum. The scan's speed is limited by its instruction count, so only a slab that has an
// infinity guards against one.
template <class Slab>
__device__ __forceinline__ void add_slab(const Slab& slab, float top,
                                         const ScoreScanOptions& options, OnlineSoftmax& running,
                                         float& entropy_sum) {
  const Weights higher{float_max<true>(running.peak, top), options.scale};
  if (!options.entropy_sum && higher.best < INF)
    return running.add<true, 32, true>(slab, top, options.scale, [](float, float) {});
  const OnlineSoftmax before = running;
  float part = 0;
  running.add<true, 32, true>(slab, top, options.scale, [&](float weight, float exponent) {
    part = fmaf(weight, -exponent, part);
  });
  if (!(part >= 0 && higher.best < INF)) {
    running = before, part = 0;
    running.add<true, 32, false>(slab, top, options.scale, [&](float weight, float exponent) {
      part += entropy_term(weight, exponent);
    });
  }
  entropy_sum = rebase_entropy_sum(entropy_sum, before.sum, before.peak, higher) + part;
}

// The Scanner (row/cluster.cuh) that fills in the ScanSummary's peaks and sums, and the TileExtras.
template <class R>
struct ScoreScanner {
  using Slab = typename R::Slab;
  const R& row;
  ScoreScanOptions options;

  struct TileResult {
    u32 share_peak;
    u32 tile_word;  // lanes 0 to 3 hold the tile's peak, sum, entropy sum and count
  };

  __device__ __forceinline__ TileResult scan_tile(int tile) const {
    OnlineSoftmax running;
    float entropy_sum = 0;
    u32 ahead = 0;
#pragma unroll 1
    for (int first = tile * SLAB + lane() * CHUNK; first < row.logits.size; first += TILE_STRIDE) {
      const auto take = [&](const Slab& slab) {
        const float top = slab.template peak<true>();
        add_slab(slab, top, options, running, entropy_sum);
        if (options.ranked && ieee_at_least(top, value_of(options.ranked)))
          ahead += count_ahead_in_slab(slab, first, options.ranked);
      };
      row.read_slab(first, [](const Slab&) {}, take, [](float, u32) {});
    }

    const u32 ordered = to_ordered(running.peak);
    const uint2 pair = running.warp_reduce(ordered, options.scale);
    if (options.entropy_sum)
      entropy_sum = warp_sum(rebase_entropy_sum(entropy_sum, running.sum, running.peak,
                                                {from_ordered(pair.x), options.scale}));
    if (options.ranked) ahead = warp_sum(ahead);
    const uint2 mine = lane() & 2 ? uint2{__float_as_uint(entropy_sum), ahead} : pair;
    return {.share_peak = ordered, .tile_word = lane() & 1 ? mine.y : mine.x};
  }

  template <class Store>
  __device__ __forceinline__ void store_result(const TileResult& found, int tile,
                                               Store store) const {
    if (options.share_peaks) store(share_peaks() + tile * 32 + lane(), found.share_peak);
    u32* word = lane() & 2 ? shared<TileExtras>().word(lane() & 1, tile)
                           : shared<ScanSummary>().tiles.word(lane() & 1, tile);
    if (lane() < 4) store(word, found.tile_word);
  }
};

struct IdChecks {
  bool bad;      // whether an id is past the vocabulary
  bool padding;  // what `is_padding` would return
};

// Scans a row for `score`. Every thread of the cluster calls this. It returns true in the first
// block, with `ids` filled in, and that block may then call the functions below.
template <class R>
__device__ __forceinline__ bool scan_scored(const ScoredRows& rows, RowIndex index, const R& row,
                                            ScoreScanOptions options, Cluster cluster,
                                            IdChecks& ids) {
  if (options.share_peaks && threadIdx.x == 0) shared<R>() = row;
  // The last warp has the fewest tiles, so it starts on the ids. It checks them, and prefetches
  // their logits for the results.
  bool bad = false, real = false;
#pragma unroll 1
  for (u32 n = blockDim.x - 1 - threadIdx.x; !cluster.rank() && n < rows.count; n += blockDim.x) {
    const int token = row_token(rows, index, n);
    bad |= token == rows.vocab_size, real |= token >= 0;
    if (const u32 id = token - rows.first; id < row.logits.size)
      prefetch(row.logits.data + id * row.logits.step);
  }
  if (!scan_tiles(ScoreScanner<R>{row, options}, row.logits.size, cluster)) return false;
  if (const int tile = threadIdx.x; tile >= count_tiles(row.logits.size) && tile < TILES) {
    shared<ScanSummary>().tiles.clear(tile);
    shared<TileExtras>().entropy_sum[tile] = 0, shared<TileExtras>().ahead[tile] = 0;
  }
  ids.bad = __syncthreads_or(bad);
  ids.padding = !__syncthreads_or(real) && rows.count;
  cluster.await_summary();
  return true;
}

__device__ __forceinline__ int scored_status(u32 peak, bool bad_parameter) {
  if (bad_parameter) return STATUS_BAD_PARAMETER;
  if (peak > to_ordered(INF)) return STATUS_NAN_LOGITS;
  return peak == ORDERED_NEG_INF ? STATUS_NO_CANDIDATE : STATUS_OK;
}

// Combines the tiles' sums into the row's softmax and entropy. The whole warp calls this.
__device__ __forceinline__ RowSoftmax row_softmax(u32 peak, const ScoreScanOptions& options) {
  const TileStats& tiles = shared<ScanSummary>().tiles;
  const Weights weights{from_ordered(peak), options.scale};
  const float total = row_weight(tiles, weights), log_total = logf(total);
  if (!options.entropy_sum) return {.best = weights.best, .log_total = log_total, .entropy = 0};
  float entropy_sum = 0;
#pragma unroll
  for (int tile = lane(); tile < TILES; tile += 32)
    entropy_sum += rebase_entropy_sum(shared<TileExtras>().entropy_sum[tile], tiles.sum[tile],
                                      from_ordered(tiles.peak[tile]), weights);
  return {.best = weights.best,
          .log_total = log_total,
          .entropy = fmaf(warp_sum(entropy_sum) / total, LN_2, log_total)};
}
