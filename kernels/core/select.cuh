// Exact selection among keys, such as finding the kth best, by one block and with no full sort.
//
// The keys come from a KeySource. That is a type with a method `for_each(bound, visit)`, which the
// whole block calls, and which visits each key of `bound` or more once, on some thread. It has a
// barrier before the first visit and after the last. Wherever a function takes `best`, no key's
// value may be above it.
#pragma once
#include "core/histogram.cuh"
#include "core/sort.cuh"

// SelectionScratch is the shared memory of the functions below. Each may overwrite all of it,
// except that `select` preserves the first PRESERVED_KEYS keys of the list.
constexpr int PRESERVED_KEYS = LIST_CAPACITY - SHORT_LIST;

struct SelectionScratch {
  Key list[LIST_CAPACITY];
  union {
    Bin bins[BINS];
    Key sorted[SHORT_LIST];  // the best keys of the list, in order
    u32 counts[512];         // a counter for each thread
  };
  u32 count;
};

// One thread's handle on a list that the whole block fills, in no order. A thread stops counting
// once it finds the list full, so that a row of ties does not contend for the counter.
struct Appender {
  Key* list;
  u32* count;
  u32 capacity;
  bool full = false;

  __device__ void operator()(Key key) {
    if (full) return;
    const u32 index = atomic_next_index(count);
    full = index >= capacity;
    if (!full) list[index] = key;
  }
};

// A KeySource over the first `count` keys of a SelectionScratch's list.
struct ListSource {
  const SelectionScratch& s;
  u32 count;

  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += blockDim.x)
      if (const Key key = s.list[i]; key >= bound) visit(key);
    __syncthreads();
  }
};

// The result of a selection: a key, and the count or mass of the keys from the best down to it.
struct Cutoff {
  Key key;
  u64 amount;
};

// Does what `select` does, for at most SHORT_LIST keys in shared memory. A barrier must come first.
__device__ __noinline__ Cutoff select_small(SelectionScratch& s, const Key* keys, int count,
                                            Key low, CountOrMass measure, Target target) {
  constexpr int PER_LANE = SHORT_LIST / 32;
  rank_sort(keys, count, s.sorted, SHORT_LIST);
  u64 inclusive[PER_LANE], mine = 0;
#pragma unroll
  for (int n = 0, i = PER_LANE * lane(); n < PER_LANE; ++n, ++i)
    inclusive[n] = mine += i < count && s.sorted[i] >= low ? measure.of(value_of(s.sorted[i])) : 0;
  const u64 lower = warp_inclusive_sum(mine) - mine, total = __shfl_sync(~0u, lower + mine, 31);
  const u64 wanted = target.of(total);
  if (total < wanted) return {low, total};
  u32 below_target = 0;
  u64 reached = total;
#pragma unroll
  for (int n = 0; n < PER_LANE; ++n)
    if (lower + inclusive[n] < wanted) ++below_target;
    else reached = min(reached, lower + inclusive[n]);
  return {s.sorted[warp_sum(below_target)], ~warp_max(~reached)};
}

// Finds the key in `range` at which the running count or mass, from the best key down, reaches the
// target. If the whole range falls short, the result is the range's low end. The total may
// overshoot the target by up to `slack`.
//
// A histogram finds the bin that holds the key. That bin is split in turn, until few keys remain.
template <class KeySource>
__device__ __noinline__ Cutoff select(SelectionScratch& s, KeySource source, KeyRange range,
                                      CountOrMass measure, Target target, u32 slack = 0) {
  u64 above = 0;
#pragma unroll 1
  for (bool first = true;; first = false) {
    const Histogram histogram{.bins = s.bins, .binning = {range, first}, .measure = measure};
    __syncthreads();
    histogram.clear();
    if (threadIdx.x == 0) s.count = 0;
    Appender append{
        .list = s.list + PRESERVED_KEYS, .count = &s.count, .capacity = SHORT_LIST, .full = first};
    KeyRange seen{.low = ~Key(0), .high = 0};
    source.for_each(range.low, [&](Key key) {
      if (key > range.high) return;
      append(key), histogram.add(value_of(key), key);
      seen = {min(seen.low, key), max(seen.high, key)};
    });
    if (const int count = s.count; !first && count <= SHORT_LIST) {
      const Cutoff cutoff =
          select_small(s, s.list + PRESERVED_KEYS, count, range.low, measure, target);
      return {cutoff.key, above + cutoff.amount};
    }

    const FoundBin found = find_bin(s.bins, target);
    if (found.bin == BINS) return {range.low, found.inclusive};
    range = histogram.binning.bin_range(range, found.bin);
    if (slack && found.inclusive - found.before - found.remaining <= slack)
      return {range.low, above + found.inclusive};
    above += found.before, target = {.amount = found.remaining};
    // Shrinking the range to the keys that were seen detects ties. The first round can skip it,
    // since one round usually leaves few keys.
    if (!first || slack)
      range = {max(range.low, block_min(seen.low)), min(range.high, block_max(seen.high))};
  }
}

// Returns the kth best key, or one up to `slack` places below it. Returns `low` if fewer than k
// keys reach `low`.
template <class KeySource>
__device__ __forceinline__ Key kth_best(SelectionScratch& s, KeySource source, Key low, float best,
                                        int k, u32 slack = 0) {
  return select(s, source, {low, highest_key(best)}, CountOrMass::by_count(), {u64(k)}, slack).key;
}

// The bisections below find a lower bound for the kth best key, given one key for each thread: if k
// threads reach a bound, so do k keys. They stop once not many more than k threads reach it.
__device__ __forceinline__ bool is_close_to_k(int count, int k) { return count <= k + k / 4; }

// Finds that bound by bisecting the range of the threads' keys, which also separates ties. `mine`
// is 0 in a thread without a key. Returns MIN_FINITE_KEY if fewer than k threads have one.
__device__ __noinline__ Key bound_by_key(Key mine, int k) {
  if (__syncthreads_count(mine >= MIN_FINITE_KEY) < k) return MIN_FINITE_KEY;
  Key low = block_min(mine >= MIN_FINITE_KEY ? mine : ~Key(0)), high = block_max(mine);
  while (low < high) {
    const Key probe = high - (high - low) / 2;
    const int count = __syncthreads_count(mine >= probe);
    if (count < k) high = probe - 1;
    else if (low = probe; is_close_to_k(count, k)) break;
  }
  return low;
}

struct CountedBound {
  Key bound;
  int count;  // how many keys reach the bound, or 0 if no bound was found
};

// Finds a bound that k keys reach by bisecting its distance below the best value. That is quicker
// than bisecting keys, but fails on ties and on very widely spread values. `count_from(x)` must
// give the whole block the number of keys that reach x.
template <class F>
__device__ __forceinline__ CountedBound bisect_below_best(float best, int k, F count_from) {
  float least = 0, distance = 8;
  int reached = 0;
#pragma unroll 1
  for (float step = 8; step > 1 / 64.f;) {
    const int count = count_from(best - distance);
    if (count >= k) least = best - distance, reached = count;
    if (count >= k && is_close_to_k(count, k)) break;
    if (!reached && distance > 32) break;
    if (reached) step /= 2;
    distance += count < k ? step : -step;
  }
  return {lowest_key(least), reached};
}

// Applies `bisect_below_best` to one value for each thread. Returns 0 if it finds no bound that is
// tight enough.
__device__ __forceinline__ Key bound_by_value(float mine, float best, int k) {
  const auto [bound, count] = bisect_below_best(
      best, k, [&](float x) { return __syncthreads_count(ieee_at_least(mine, x)); });
  return count && count <= 2 * k + 32 ? bound : 0;
}

// Tries the quick bisection by value, and falls back on the one by key.
__device__ __noinline__ Key bound_from_threads(Key mine, float best, int k) {
  const Key quick = bound_by_value(value_of(mine), best, k);
  return quick ? quick : bound_by_key(mine, k);
}

// A KeySource over a type that has `count()`, `key(i)` and `ordered(i)`, which gives the ordered
// bits of key i.
template <class Keys>
struct IndexedSource {
  Keys keys;

  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    __syncthreads();
#pragma unroll 1
    for (int first = threadIdx.x; first < keys.count(); first += 8 * blockDim.x) {
      u32 hits = 0;
      unrolled<8>([&](int n) {  // no branch between loads
        const int i = first + n * blockDim.x;
        hits |= u32((i < keys.count()) & (keys.ordered(min(i, keys.count() - 1)) >= bound >> 32))
                << n;
      });
      for (; hits; hits &= hits - 1)
        if (const Key key = keys.key(first + (__ffs(hits) - 1) * blockDim.x); key >= bound)
          visit(key);
    }
    __syncthreads();
  }
};

// Finds a lower bound for the kth best of `keys`, by bisecting the best key of each thread's part.
template <class Keys>
__device__ __forceinline__ Key bound_from_indexed_keys(Keys keys, int k) {
  Key mine = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < keys.count(); i += blockDim.x) mine = max(mine, keys.key(i));
  return bound_by_key(mine, k);
}

// Returns a key that k tokens reach, or MIN_FINITE_KEY, given the peaks of groups of tokens. It
// uses one peak from each thread, so the bound is tight only if k is well below the number of
// threads.
template <class Keys>
__device__ __forceinline__ Key bound_from_few_peaks(Keys peaks, float best, int k) {
  u32 ordered = ORDERED_NEG_INF;
#pragma unroll 1
  for (int first = threadIdx.x; first < peaks.count(); first += 8 * blockDim.x)
#pragma unroll
    for (int n = 0, i = first; n < 8; ++n, i += blockDim.x)
      ordered =
          max(ordered, peaks.ordered(i < peaks.count() ? i : first));  // loads without a branch
  const Key bound = bound_by_value(from_ordered(ordered), best, k);
  return bound ? bound : bound_from_indexed_keys(peaks, k);
}

// Does what `bound_from_few_peaks` does, but gives a tight bound for any k.
template <class Keys>
__device__ __forceinline__ Key bound_from_peaks(SelectionScratch& s, Keys peaks, float best,
                                                int k) {
  if (k > peaks.count()) return MIN_FINITE_KEY;
  const bool tight = k <= SHORT_LIST || 2 * k < blockDim.x;
  const bool helps = k <= blockDim.x && peaks.count() > 16 * blockDim.x;
  const Key bound = tight || helps ? bound_from_few_peaks(peaks, best, k) : MIN_FINITE_KEY;
  return tight ? bound : kth_best(s, IndexedSource<Keys>{peaks}, bound, best, k, k / 4);
}

// Gathers the keys from `bound` up into the list, in no order, and returns how many there are. If
// they exceed `capacity`, it first raises the bound to one that k keys still reach.
template <class KeySource>
__device__ __forceinline__ u32 gather_best(SelectionScratch& s, KeySource source, Key bound,
                                           float best, int k, u32 capacity) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    __syncthreads();
    if (threadIdx.x == 0) s.count = 0;
    Appender append{.list = s.list, .count = &s.count, .capacity = capacity};
    Key mine = 0;
    source.for_each(bound, [&](Key key) { append(key), mine = max(mine, key); });
    const u32 count = s.count;
    // Three rounds suffice, unless another stream is changing the keys.
    if (count <= capacity || round == 2) return min(count, capacity);
    if (!round && k <= blockDim.x) bound = max(bound, bound_from_threads(mine, best, k));
    else bound = kth_best(s, source, bound, best, k, capacity - k);
  }
}
