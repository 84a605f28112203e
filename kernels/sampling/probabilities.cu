// Writes the distribution that `sample` draws from. It finds the kept set and its weight, and then
// writes the row.
#include "sampling/batch.cuh"
#include "sampling/kept.cuh"

struct ProbabilitiesArgs {
  Batch batch;
  Array out;
  i64 columns;  // the width of `out`, which may exceed the vocabulary
};

// What turns a logit into its probability.
struct Distribution {
  Key threshold;
  float best, inverse_total;
};

// Finds the kept set under a small top-k, which needs none of the scan's sums. The whole block
// calls this.
template <class R>
__device__ __forceinline__ KeptSet kept_of_list(const Filters& filters, Weights weights) {
  const int listed = max(list_top_k<R>(weights.best, filters.top_k, false), 1);
  const int kept = max(count_kept(filters, weights, listed), 1);
  u64 mass = 0;
#pragma unroll 1
  for (int i = lane(); i < kept; i += 32) mass += weights.mass(short_list()[i]);
  return {.threshold = short_list()[kept - 1], .weight = Weights::to_weight(warp_sum(mass))};
}

// Finds the row's Distribution. The whole first block calls this after `scan_row`.
template <class R>
__device__ __noinline__ Distribution distribution_of(const Filters& filters, Cluster cluster) {
  cluster.await_summary();
  const u32 peak = row_peak(shared<ScanSummary>().tiles);
  if (row_status(filters, peak) != STATUS_OK)
    return {.threshold = ~Key(0), .best = 0, .inverse_total = 0};
  const Weights weights{from_ordered(peak), filters.scale};
  const KeptSet kept =
      filters.uses_short_list()
          ? kept_of_list<R>(filters, weights)
          : find_kept<R>(filters, weights, filters.threshold_at(filters.min_p, weights.best));
  return {.threshold = kept.threshold, .best = weights.best, .inverse_total = 1 / kept.weight};
}

// One warp writes `count` columns, a slab at most, starting at `first`. Its lanes take neighbouring
// ids, so that the stores are coalesced at any alignment. Without `any_kept` it reads nothing and
// writes zeros.
template <class R>
__device__ __forceinline__ void write_slab(const R& row, Distribution dist, float scale, float* out,
                                           int first, int count, bool any_kept) {
  constexpr int PER_LANE = SLAB / 32;
  const int id = first + lane();
  float x[PER_LANE] = {};
  if (any_kept) {
    const Logits logits = row.logits;
    // The loads below are issued a few at a time, so all their cache lines are prefetched first.
    logits.prefetch_slab(first);
    const char* from = logits.data + id * logits.step;
    unrolled<PER_LANE>([&](int n) {
      x[n] = 32 * n < logits.size - id ? logits.read(from) : -INF;
      from = opaque(from + 32 * logits.step);
    });
    if (row.edited) {
      const u32 banned = row.edits.banned_word(first / 32 + lane());
      unrolled<PER_LANE>([&](int n) {
        if (__shfl_sync(~0u, banned, n) >> lane() & 1) x[n] = -INF;
      });
    }
    // A token that ties with the threshold's value is kept if its id is at most the threshold's.
    const float tied = value_of(dist.threshold), higher = from_ordered((dist.threshold >> 32) + 1);
    const int distance = int(min(id_of(dist.threshold), u32(MAX_VOCAB))) - id;
    unrolled<PER_LANE>([&](int n) {
      const float probability = Weights{dist.best, scale}.of(x[n]) * dist.inverse_total;
      x[n] = ieee_at_least(x[n], 32 * n <= distance ? tied : higher) ? probability : 0;
    });
  }
  unrolled<PER_LANE>([&](int n) {
    if (32 * n < count - lane()) out[32 * n + lane()] = x[n];
  });
}

template <class T>
__global__ void __launch_bounds__(512, 2)
    probabilities(const GRID_CONSTANT ProbabilitiesArgs args) {
  await_earlier_kernels();
  using R = Row<T, Bitmask>;
  const Cluster cluster(args.batch.blocks);
  const RowIndex index = row_index_of(args.batch.shape, cluster.row());
  const R row = masked_row<T>(args.batch, index);
  cluster.wait_for_start();
  Filters& filters = shared<Filters>();
  const Filters given = row_filters(args.batch, index);
  if (threadIdx.x == 0) shared<R>() = row, filters = given;
  Distribution dist{};
  const ScanOptions options{.scale = given.uses_short_list() ? 0 : given.scale,
                            .share_peaks = true};
  const bool has_summary = scan_row(row, options, cluster);
  if (has_summary) dist = distribution_of<R>(filters, cluster);
  dist = cluster.broadcast(dist);

  float* out =
      &args.out.at<float>(row_index_of(args.batch.shape, cluster.row()));  // `index` would spill
  const TileStats& tiles = shared<ScanSummary>().tiles;
#pragma unroll 1
  for (i64 slab = cluster.first_tile(); slab * SLAB < args.columns;
       slab += cluster.blocks * warps()) {
    const i64 first = slab * SLAB;
    const bool any_kept = first < shared<R>().logits.size && dist.inverse_total &&
                          (!has_summary || tiles.peak[slab % TILES] >= dist.threshold >> 32);
    write_slab(shared<R>(), dist, filters.scale, out + first, first,
               min(args.columns - first, i64(SLAB)), any_kept);
  }
}
