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

// The kept set under a small top-k, which needs none of the scan's sums. The whole block calls it.
template <class R>
__device__ __forceinline__ Kept kept_of_list(const Filters& filters, Weights weights) {
  const int listed = max(list_best<R>(weights.best, filters.top_k, false), 1);
  const int kept = max(count_kept(filters, weights, listed), 1);
  u64 mass = 0;
#pragma unroll 1
  for (int i = lane(); i < kept; i += 32) mass += weights.mass(short_list()[i]);
  return {short_list()[kept - 1], Weights::to_weight(warp_sum(mass))};
}

// The whole first block calls this after `scan_row`.
template <class R>
__device__ __noinline__ Distribution distribution_of(const Filters& filters, Team team) {
  team.await_summary();
  const u32 peak = row_peak(shared<Summary>().tiles);
  if (row_status(filters, peak) != STATUS_OK) return {~Key(0), 0, 0};
  const Weights weights{value_at(peak), filters.scale};
  const Kept kept =
      filters.short_list()
          ? kept_of_list<R>(filters, weights)
          : find_kept<R>(filters, weights, filters.edge_at(filters.min_p, weights.best));
  return {kept.edge, weights.best, 1 / kept.weight};
}

// A warp writes the `count` columns from `first` on, a slab at most. Its lanes take neighbouring
// ids, so that stores are whole lines at any alignment. Without `any_kept`, nothing is read.
template <class R>
__device__ __forceinline__ void write_slab(const R& row, Distribution by, float scale, float* out,
                                           int first, int count, bool any_kept) {
  constexpr int EACH = SLAB / 32;
  const int id = first + lane();
  float x[EACH] = {};
  if (any_kept) {
    const Logits logits = row.logits;
    // The loads below go out a few at a time, so this asks for all of their lines first.
    logits.prefetch_slab(first);
    const char* from = logits.data + id * logits.step;
    unrolled<EACH>([&](int n) {
      x[n] = 32 * n < logits.size - id ? logits.read(from) : -INF;
      from = opaque(from + 32 * logits.step);
    });
    if (row.edited) {
      const u32 banned = row.edits.banned_word(first / 32 + lane());
      unrolled<EACH>([&](int n) {
        if (__shfl_sync(~0u, banned, n) >> lane() & 1) x[n] = -INF;
      });
    }
    // A tie with the edge is kept up to the edge's id.
    const float tied = value_of(by.edge), higher = value_at((by.edge >> 32) + 1);
    const int reach = int(min(id_of(by.edge), u32(MAX_VOCAB))) - id;
    unrolled<EACH>([&](int n) {
      const float probability = Weights{by.best, scale}.of(x[n]) * by.per_weight;
      x[n] = ieee_at_least(x[n], 32 * n <= reach ? tied : higher) ? probability : 0;
    });
  }
  unrolled<EACH>([&](int n) {
    if (32 * n < count - lane()) out[32 * n + lane()] = x[n];
  });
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
  const Wanted wanted{given.short_list() ? 0 : given.scale, false, false, true};
  const bool summarised = scan_row(row, wanted, team);
  if (summarised) by = distribution_of<R>(filters, team);
  by = team.broadcast(by);

  float* out = &args.out.at<float>(locate(args.batch.shape, team.row()));  // `index` would spill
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
