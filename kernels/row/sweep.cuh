// Counting and selecting among any number of a scanned row's tokens.
//
// A sweep is a pass over the shares that may hold keys in a given range. `ScannedRow` visits keys
// one by one, which is quickest for about a hundred. In a sweep a thread compares 32 logits at
// once, and notes only which ones pass. If those fit in the SelectionScratch's list, the rest of
// the work is done on that list. If not, they fill a histogram, which narrows the range of the next
// sweep.
#pragma once
#include "row/scanned_row.cuh"

// The arguments of a sweep. They are kept in shared memory, which leaves the registers to the
// kernel's own values.
struct SweepArgs {
  KeyRange range;
  Binning binning;
  CountOrMass measure;
  bool only_count;

  __device__ Histogram histogram() const {
    return {.bins = shared<ScanSummary>().selection.bins, .binning = binning, .measure = measure};
  }
};

// The least and greatest value that a thread has added to the histogram.
struct MinMax {
  float least = INF, most = -INF;

  __device__ void include(float x) {
    least = min_skipping_nan(least, x), most = float_max<false>(most, x);
  }
};

// In the functions below, `hits` is a mask over a share's 32 tokens in one slab, of which the first
// has id `first`. This one returns the id of the lowest bit that is set.
__device__ __forceinline__ u32 next_id(int first, u32 hits) {
  return first + nth_offset(__ffs(hits) - 1);
}

// Returns a mask of the tokens whose keys are in the sweep's range, and sets `marked` to a mask of
// those with marks. `may_exceed` says whether any key can be above the range.
template <class R>
__device__ __forceinline__ u32 hits_in_range(int first, bool may_exceed, u32& marked) {
  const R& row = ScannedRow<R>::row();
  const KeyRange& range = shared<SweepArgs>().range;
  const typename R::Slab slab = row.logits.template load<LANE_CHUNKS>(first);
  const EditBits edit = row.template fetch<LANE_CHUNKS>(first);
  marked = edit.marked();
  u32 hits = slab.keys_at_least(range.low, first) & ~edit.banned;
  u32 recheck = marked & (row.edits.may_raise_logits() ? ~edit.banned : hits);
  if (may_exceed) hits &= ~slab.keys_at_least(range.high + 1, first);
  for (hits &= ~marked; recheck; recheck &= recheck - 1) {
    const float x = ScannedRow<R>::value(next_id(first, recheck));
    const Key key = make_key(to_ordered(x), next_id(first, recheck));
    if (key >= range.low && key <= range.high && x == x) hits |= recheck & -recheck;
  }
  return hits;
}

// Appends the hits' ids to the list, and returns the hits for which there was no room.
__device__ __forceinline__ u32 list_ids(int first, u32 hits) {
  SelectionScratch& s = shared<ScanSummary>().selection;
#pragma unroll 1
  for (u32 i = atomicAdd(&s.count, u32(__popc(hits))); hits && i < PRESERVED_KEYS; hits &= hits - 1)
    s.list[i++] = next_id(first, hits);
  return hits;
}

// Adds the hits to the histogram. If the range holds only one value, they all tie and are added a
// chunk at a time. Otherwise they are loaded and added in small batches.
template <class R>
__device__ __forceinline__ void add_hits_to_histogram(int first, u32 hits, u32 marked,
                                                      MinMax& seen) {
  const SweepArgs& args = shared<SweepArgs>();
  const auto& logits = ScannedRow<R>::row().logits;
  if (const u32 ordered = args.range.low >> 32; ordered == args.range.high >> 32) {
    const Histogram histogram = args.histogram();
    seen.include(from_ordered(ordered));
#pragma unroll 1
    for (; hits; hits >>= CHUNK, first += CHUNK_STRIDE)
      histogram.add(from_ordered(ordered), make_key(ordered, first), __popc(u8(hits)));
    return;
  }
  for (u32 remaining = hits & marked; remaining; remaining &= remaining - 1) {
    const u32 id = next_id(first, remaining);
    const float x = ScannedRow<R>::value(id);
    seen.include(x), args.histogram().add(x, make_key(to_ordered(x), id));
  }
  constexpr int BATCH = 8;
#pragma unroll 1
  for (hits &= ~marked; hits;) {
    float x[BATCH];
    u32 ids[BATCH];
    unrolled<BATCH>([&](int n) {
      const u32 last = 31 - __clz(hits | 1);  // __clz is one slow instruction, and __ffs two
      ids[n] = first + nth_offset(last);
      seen.include(x[n] = hits ? logits.at_unchecked(ids[n]) : NOT_A_NUMBER);
      hits &= ~(1u << last);
    });
    args.histogram().add_several(x, ids);
  }
}

// Turns the listed ids into keys or, if there was no room for all, adds them to the histogram.
template <class R>
__device__ __forceinline__ void finish_list(u32 count, MinMax& seen) {
  SelectionScratch& s = shared<ScanSummary>().selection;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < min(count, u32(PRESERVED_KEYS)); i += blockDim.x) {
    const float x = ScannedRow<R>::value(s.list[i]);
    const Key key = make_key(to_ordered(x), s.list[i]);
    if (count <= PRESERVED_KEYS) s.list[i] = key;
    else seen.include(x), shared<SweepArgs>().histogram().add(x, key);
  }
}

// If `count` is at most PRESERVED_KEYS, the sweep has left its keys in the list. Otherwise it has
// left them in the histogram. With `only_count` it leaves neither.
struct SweepResult {
  u32 count;      // exact with `only_count`, or if the keys are in the list
  KeyRange seen;  // if the keys are in the histogram, a range that holds them all
};

// Counts, lists or bins the row's keys in a range. The whole block calls this. It starts and ends
// with a barrier.
template <class R>
__device__ __noinline__ SweepResult sweep(SweepArgs given) {
  ScanSummary& summary = shared<ScanSummary>();
  const SweepArgs& args = shared<SweepArgs>();
  const int& size = ScannedRow<R>::row().logits.size;
  __syncthreads();
  if (!given.only_count) given.histogram().clear();
  if (threadIdx.x == 0) shared<SweepArgs>() = given, summary.selection.count = 0;
  ScannedRow<R>::list_shares(given.range.low, [](int, u32) {}, /*contended=*/true);

  MinMax seen;
  u32 count = 0;  // how many of this thread's hits are not in the list
#pragma unroll 1
  for (u32 i = threadIdx.x; i < summary.listed_shares; i += blockDim.x) {
    const int share = share_list(32 * count_tiles(size))[i];
    const bool may_exceed = make_key(share_peaks()[share], first_id(share)) > args.range.high;
#pragma unroll 1
    for (int first = first_id(share); first < size; first += TILE_STRIDE) {
      u32 marked, hits = hits_in_range<R>(first, may_exceed, marked);
      if (hits && !count && !args.only_count) hits = list_ids(first, hits);
      count += __popc(hits);
      if (hits && !args.only_count) add_hits_to_histogram<R>(first, hits, marked, seen);
    }
  }
  if (args.only_count) return {.count = block_sum(count)};
  __syncthreads();
  count = summary.selection.count;
  finish_list<R>(count, seen);
  __syncthreads();
  if (count <= PRESERVED_KEYS) return {.count = count};
  const u32 most = warp_max(to_ordered(seen.most)), least = warp_min(to_ordered(seen.least));
  const u64 both = gather_from_warps(u64(most) << 32 | ~least);
  return {.count = count,
          .seen = {.low = make_key(~warp_max(u32(both)), size - 1),
                   .high = make_key(warp_max(u32(both >> 32)), 0)}};
}

// Returns how many tokens have a larger key than `key`.
template <class R>
__device__ __forceinline__ u32 count_ahead(Key key) {
  return sweep<R>({.range = {key + 1, highest_key(INF)},
                   .measure = CountOrMass::by_count(),
                   .only_count = true})
      .count;
}

// Estimates how far below `best` most of the row lies. If even the lowest of many tiles' peaks is
// near `best`, the row is flat, and bins of the usual width would not separate it. The whole warp
// calls this.
__device__ __forceinline__ float row_span(float best, int tiles) {
  const u32* peaks = shared<ScanSummary>().tiles.peak;
  u32 lowest = ~0u;
  unrolled<TILES / 32>([&](int n) {
    lowest = min(lowest, peaks[min(32 * n + lane(), tiles - 1)]);
  });
  const float span = 4 * (best - from_ordered(warp_min(lowest)));
  return tiles >= 32 && span > 0 ? fminf(span, Binning::TYPICAL_SPAN) : Binning::TYPICAL_SPAN;
}

struct RowCutoff {
  Cutoff cutoff;
  // If not 0, the list starts with this many keys, which include all those down to the cutoff.
  u32 listed;
};

// Does what `select` does, among the row's tokens from `low` up. No value may be above `best`. To
// reuse the list of an earlier RowCutoff at `low` or below, pass its `listed`; otherwise pass 0.
template <class R>
__device__ __noinline__ RowCutoff select_in_row(Key low, float best, CountOrMass measure,
                                                Target target, u32 listed = 0) {
  SelectionScratch& s = shared<ScanSummary>().selection;
  KeyRange range{low, highest_key(best)};
  u64 above = 0;
  if (listed) __syncthreads();
#pragma unroll 1
  for (bool first = true, done = listed; !done; first = false) {
    const Binning binning(range, first, row_span(best, ScannedRow<R>::tiles()));
    const SweepResult result =
        sweep<R>({.range = range, .binning = binning, .measure = measure, .only_count = false});
    listed = result.count, done = listed <= PRESERVED_KEYS;
    if (done) break;
    const FoundBin found = find_bin(s.bins, target);
    if (found.bin == BINS) return {.cutoff = {range.low, found.inclusive}, .listed = 0};
    const KeyRange bin_range = binning.bin_range(range, found.bin);
    range.low = max(bin_range.low, result.seen.low);
    if (!measure.unit && !above && found.inclusive <= PRESERVED_KEYS)
      continue;  // the caller gets a list of all the keys down to the cutoff
    range.high = min(bin_range.high, result.seen.high);
    above += found.before, target = {.amount = found.remaining};
  }
  const Cutoff cutoff = listed <= SHORT_LIST
                            ? select_small(s, s.list, listed, range.low, measure, target)
                            : select(s, ListSource{s, listed}, range, measure, target);
  return {.cutoff = {cutoff.key, above + cutoff.amount}, .listed = above ? 0 : listed};
}

// Finds the row's kth best key, or `low` if fewer than k keys reach `low`.
template <class R>
__device__ __forceinline__ RowCutoff kth_in_row(Key low, float best, int k) {
  return select_in_row<R>(low, best, CountOrMass::by_count(), {.amount = u64(k)});
}
