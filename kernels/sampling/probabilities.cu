// The distribution that `sample` draws from: find the kept set and its mass, then write the row.
#include "sampling/batch.cuh"
#include "sampling/kept.cuh"

struct ProbabilitiesArgs {
  Batch batch;
  Array out;
  i64 columns;  // may exceed the vocabulary
};

// What turns a logit into its probability.
struct Distribution {
  Key edge;
  float best, per_weight;
};

// The whole first block calls this after `scan_row`.
template <class R>
__device__ __forceinline__ Distribution distribution_of(const Filters& filters, Team team) {
  team.await_summary();
  const u32 peak = row_peak(shared<Summary>().tiles);
  if (row_status(filters, peak) != STATUS_OK) return {~Key(0), 0, 0};
  const Weights weights{value_at(peak), filters.scale};
  const Kept kept = find_kept<R>(filters, weights, filters.edge_at(filters.min_p, weights.best));
  return {kept.edge, weights.best, 1 / kept.weight};
}

// A warp writes the `count` columns from `first` on, a slab at most. Its lanes take neighbouring
// ids, so that stores are whole lines at any alignment. Without `any_kept`, nothing is read.
template <class R>
__device__ __forceinline__ void write_slab(const R& row, Distribution by, float scale, float* out,
                                           int first, int count, bool any_kept) {
  constexpr int EACH = SLAB / 32;
  float x[EACH];
  if (any_kept) {
#pragma unroll
    for (int n = 0; n < EACH; ++n) x[n] = row.logits.at(first + 32 * n + lane());
    const u32 banned = row.edits.banned_word(first / 32 + lane());
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const bool allowed = !row.edited || !(__shfl_sync(~0u, banned, n) >> lane() & 1);
      const u32 level = (by.edge >> 32) + (first + 32 * n + lane() > id_of(by.edge));
      const float weight = Weights{by.best, scale}.of(x[n]);
      x[n] = allowed && ieee_at_least(x[n], value_at(level)) ? weight * by.per_weight : 0;
    }
  }
#pragma unroll
  for (int n = 0; n < EACH; ++n)
    if (32 * n + lane() < count) out[32 * n + lane()] = any_kept ? x[n] : 0;
}

template <class T>
__global__ void __launch_bounds__(512, 2)
    probabilities(const GRID_CONSTANT ProbabilitiesArgs args) {
  await_earlier_kernels();
  using R = Row<T, Bitmask>;
  const Team team(args.batch.blocks);
  const RowIndex index = locate(args.batch.shape, team.row());
  const R row = masked_row<T>(args.batch, index);
  team.meet();
  Filters& filters = shared<Filters>();
  const Filters given = row_filters(args.batch, index);
  if (threadIdx.x == 0) shared<R>() = row, filters = given;
  Distribution by{};
  const bool summarised = scan_row(row, {given.scale, false, false, true}, team);
  if (summarised) by = distribution_of<R>(filters, team);
  by = team.broadcast(by);

  float* out = &args.out.at<float>(index);
  const Tiles& tiles = shared<Summary>().tiles;
#pragma unroll 1
  for (i64 slab = team.first_tile(); slab * SLAB < args.columns; slab += team.blocks * warps()) {
    const i64 first = slab * SLAB;
    const bool any_kept = first < shared<R>().logits.size && by.per_weight &&
                          (!summarised || tiles.peak[slab % TILES] >= by.edge >> 32);
    write_slab(shared<R>(), by, filters.scale, out + first, first,
               min(args.columns - first, i64(SLAB)), any_kept);
  }
}
