// Counting and selecting among any number of a scanned row's tokens.
//
// `Tokens` visits keys singly, which is quickest for a hundred. In a sweep a thread compares 32
// logits at once, and notes only which ones pass. If those fit in the Selection's list, all else is
// done there. If not, they fill a histogram, which narrows the next sweep.
#pragma once
#include "row/tokens.cuh"

// What a sweep is for. In shared memory, it leaves the kernel's own values their registers.
struct Errand {
  Range range;
  Binning binning;
  Gauge gauge;
  bool only_count;

  __device__ Histogram histogram() const {
    return {shared<Summary>().selection.bins, binning, gauge};
  }
};

// Of the values that a thread has put in the histogram.
struct Extremes {
  float least = INF, most = -INF;

  __device__ void note(float x) {
    least = min_skipping_nan(least, x), most = larger<false>(most, x);
  }
};

// Below, `hits` has a bit for each of some tokens of a share's slab, which starts at id `first`.
__device__ __forceinline__ u32 next_id(int first, u32 hits) {
  return first + nth_offset(__ffs(hits) - 1);
}

// The slab's tokens in the range. Only if `capped` can any be above it.
template <class R>
__device__ __forceinline__ u32 hits_in_range(int first, bool capped, u32& marked) {
  const R& row = Tokens<R>::row();
  const Range& range = shared<Errand>().range;
  const typename R::Slab slab = row.logits.template load<CHUNKS>(first);
  const Edit edit = row.template fetch<CHUNKS>(first);
  marked = edit.marked();
  u32 hits = slab.reaching(range.low, first) & ~edit.banned;
  u32 unsure = marked & (row.edits.may_raise() ? ~edit.banned : hits);
  if (capped) hits &= ~slab.reaching(range.high + 1, first);
  for (hits &= ~marked; unsure; unsure &= unsure - 1) {
    const float x = Tokens<R>::value(next_id(first, unsure));
    const Key key = make_key(level_of(x), next_id(first, unsure));
    if (key >= range.low && key <= range.high && x == x) hits |= unsure & -unsure;
  }
  return hits;
}

// Adds their ids to the list, and returns those for which there is no room.
__device__ __forceinline__ u32 list_ids(int first, u32 hits) {
  Selection& s = shared<Summary>().selection;
#pragma unroll 1
  for (u32 i = atomicAdd(&s.count, u32(__popc(hits))); hits && i < SPARED; hits &= hits - 1)
    s.list[i++] = next_id(first, hits);
  return hits;
}

// Adds them to the histogram: a chunk's at once if they tie, and otherwise a few at a time.
template <class R>
__device__ __forceinline__ void tally_hits(int first, u32 hits, u32 marked, Extremes& seen) {
  const Errand& errand = shared<Errand>();
  const auto& logits = Tokens<R>::row().logits;
  if (const u32 level = errand.range.low >> 32; level == errand.range.high >> 32) {
    const Histogram histogram = errand.histogram();
    seen.note(value_at(level));
#pragma unroll 1
    for (; hits; hits >>= CHUNK, first += CHUNK_GAP)
      histogram.add(value_at(level), make_key(level, first), __popc(u8(hits)));
    return;
  }
  for (u32 left = hits & marked; left; left &= left - 1) {
    const u32 id = next_id(first, left);
    const float x = Tokens<R>::value(id);
    seen.note(x), errand.histogram().add(x, make_key(level_of(x), id));
  }
  constexpr int TOGETHER = 8;
#pragma unroll 1
  for (hits &= ~marked; hits;) {
    float x[TOGETHER];
    u32 ids[TOGETHER];
    unrolled<TOGETHER>([&](int n) {
      const u32 last = 31 - __clz(hits | 1);  // one slow instruction, where __ffs is two
      ids[n] = first + nth_offset(last);
      seen.note(x[n] = hits ? logits.within(ids[n]) : NOT_A_NUMBER);
      hits &= ~(1u << last);
    });
    errand.histogram().add_several(x, ids);
  }
}

// Turns the listed ids into keys or, if there was no room for all, adds them to the histogram.
template <class R>
__device__ __forceinline__ void finish_list(u32 count, Extremes& seen) {
  Selection& s = shared<Summary>().selection;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < min(count, u32(SPARED)); i += blockDim.x) {
    const float x = Tokens<R>::value(s.list[i]);
    const Key key = make_key(level_of(x), s.list[i]);
    if (count <= SPARED) s.list[i] = key;
    else seen.note(x), shared<Errand>().histogram().add(x, key);
  }
}

struct Swept {
  u32 count;   // exact if only that was asked, or up to SPARED: then the list has the keys
  Range seen;  // otherwise the histogram has them, and they all lie in this
};

// The whole block calls this. It starts and ends with a barrier.
template <class R>
__device__ __noinline__ Swept sweep(Errand given) {
  Summary& summary = shared<Summary>();
  const Errand& errand = shared<Errand>();
  const int& size = Tokens<R>::row().logits.size;
  __syncthreads();
  if (!given.only_count) given.histogram().clear();
  if (threadIdx.x == 0) shared<Errand>() = given, summary.selection.count = 0;
  Tokens<R>::pick(given.range.low, [](int, u32) {}, true);

  Extremes seen;
  u32 count = 0;  // of this thread's tokens that are not in the list
#pragma unroll 1
  for (u32 i = threadIdx.x; i < summary.picked; i += blockDim.x) {
    const int share = share_list(32 * count_tiles(size))[i];
    const bool capped = make_key(share_peaks()[share], first_id(share)) > errand.range.high;
#pragma unroll 1
    for (int first = first_id(share); first < size; first += FOLD) {
      u32 marked, hits = hits_in_range<R>(first, capped, marked);
      if (hits && !count && !errand.only_count) hits = list_ids(first, hits);
      count += __popc(hits);
      if (hits && !errand.only_count) tally_hits<R>(first, hits, marked, seen);
    }
  }
  if (errand.only_count) return {block_sum(count)};
  __syncthreads();
  count = summary.selection.count;
  finish_list<R>(count, seen);
  __syncthreads();
  if (count <= SPARED) return {count};
  const u32 most = warp_max(level_of(seen.most)), least = warp_min(level_of(seen.least));
  const u64 both = from_each_warp(u64(most) << 32 | ~least);
  return {count, {make_key(~warp_max(u32(both)), size - 1), make_key(warp_max(u32(both >> 32)), 0)}};
}

// How many tokens are ahead of a key.
template <class R>
__device__ __forceinline__ u32 count_ahead(Key key) {
  return sweep<R>({{key + 1, first_key(INF)}, {}, Gauge::counting(), true}).count;
}

// About how far below `best` most of the row lies. Where even the lowest of many tiles' peaks is
// near it, the row is flat, and bins of the usual width would not separate it. A warp calls as one.
__device__ __forceinline__ float row_depth(float best, int tiles) {
  const u32* peaks = shared<Summary>().tiles.peak;
  u32 lowest = ~0u;
  unrolled<TILES / 32>([&](int n) {
    lowest = min(lowest, peaks[min(32 * n + lane(), tiles - 1)]);
  });
  const float depth = 4 * (best - value_at(warp_min(lowest)));
  return tiles >= 32 && depth > 0 ? fminf(depth, Binning::DEPTH) : Binning::DEPTH;
}

struct RowCut {
  Cut cut;
  u32 listed;  // if not 0, the Selection's list starts with so many keys: all down to the cut
};

// As `select`, among the row's tokens from `low` up. `listed` is 0, or that of a RowCut at `low` or
// below. No value may be above `best`.
template <class R>
__device__ __noinline__ RowCut select_in_row(Key low, float best, Gauge gauge, Target target,
                                             u32 listed = 0) {
  Selection& s = shared<Summary>().selection;
  Range range{low, first_key(best)};
  u64 above = 0;
  if (listed) __syncthreads();
#pragma unroll 1
  for (bool first = true, done = listed; !done; first = false) {
    const Binning binning(range, first, row_depth(best, Tokens<R>::tiles()));
    const Swept swept = sweep<R>({range, binning, gauge, false});
    listed = swept.count, done = listed <= SPARED;
    if (done) break;
    const Crossing found = find_bin(s.bins, target);
    if (found.bin == BINS) return {{range.low, found.through}, 0};
    const Range part = binning.part(range, found.bin);
    range.low = max(part.low, swept.seen.low);
    if (!gauge.unit && !above && found.through <= SPARED) continue;  // all will fit, for the caller
    range.high = min(part.high, swept.seen.high);
    above += found.before, target = {found.left};
  }
  const Cut cut = listed <= SHORT_LIST ? select_among(s, s.list, listed, range.low, gauge, target)
                                       : select(s, KeyList{s, listed}, range, gauge, target);
  return {{cut.key, above + cut.amount}, above ? 0 : listed};
}

// The kth best key, or `low` if fewer than k reach that.
template <class R>
__device__ __forceinline__ RowCut kth_in_row(Key low, float best, int k) {
  return select_in_row<R>(low, best, Gauge::counting(), {u64(k)});
}
