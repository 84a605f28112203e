// Exact selection among keys, by one block and with no full sort.
//
// The keys come from a `KeySource`: a type whose `for_each(bound, visit)`, called by the whole block,
// visits each key of `bound` or more once, on some thread. A barrier comes before the first
// visit and after the last. Wherever a function takes `best`, no key's value may be above it.
#pragma once
#include "core/histogram.cuh"
#include "core/sort.cuh"

// Shared memory for the functions below. Each may overwrite all of it, except that `select`
// leaves the first PRESERVED_KEYS keys of the list.
constexpr int PRESERVED_KEYS = LIST_CAPACITY - SHORT_LIST;

struct SelectionScratch {
  Key list[LIST_CAPACITY];
  union {
    Bin bins[BINS];
    Key sorted[SHORT_LIST];  // for whoever ranks the list
    u32 counts[512];         // for whoever needs one a thread
  };
  u32 count;
};

// One thread's side of a list that the block fills in no order. Counting stops soon after the
// list is full, so that a row of ties does not queue at one address.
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

// A KeySource of the first keys of a SelectionScratch's list.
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

// A key, and what the keys down to it amount to.
struct Cutoff {
  Key key;
  u64 amount;
};

// As `select`, among at most SHORT_LIST keys in shared memory. A barrier must come first.
__device__ __noinline__ Cutoff select_among_few(SelectionScratch& s, const Key* keys, int count,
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

// Walks down a range of keys, to the one at which the amounts reach the target. It stops at the
// range's end if they fall short, and may go up to `slack` too far.
//
// A histogram finds the bin that holds the key. That bin is split in turn, until few keys are left.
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
          select_among_few(s, s.list + PRESERVED_KEYS, count, range.low, measure, target);
      return {cutoff.key, above + cutoff.amount};
    }

    const FoundBin found = find_bin(s.bins, target);
    if (found.bin == BINS) return {range.low, found.inclusive};
    range = histogram.binning.bin_range(range, found.bin);
    if (slack && found.inclusive - found.before - found.remaining <= slack)
      return {range.low, above + found.inclusive};
    above += found.before, target = {found.remaining};
    // This finds out ties. It can wait, since one round usually leaves few keys.
    if (!first || slack)
      range = {max(range.low, block_min(seen.low)), min(range.high, block_max(seen.high))};
  }
}

// The kth best key, or up to `slack` keys below it. `low` if fewer than k reach that.
template <class KeySource>
__device__ __forceinline__ Key kth_best(SelectionScratch& s, KeySource source, Key low, float best,
                                        int k, u32 slack = 0) {
  return select(s, source, {low, highest_key(best)}, CountOrMass::by_count(), {u64(k)}, slack).key;
}

// The next two functions find a lower bound for the kth best key from one key a thread: if k
// threads reach a bound, so do k keys. They stop when not many more than k threads reach it.
__device__ __forceinline__ bool is_close_to_k(int count, int k) { return count <= k + k / 4; }

// By halving a range of keys, which settles any ties. `mine` is 0 for a thread without a key.
// Returns MIN_FINITE_KEY if fewer than k threads have one.
__device__ __noinline__ Key bisect_thread_keys(Key mine, int k) {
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
  int count;  // 0 if no bound was found
};

// By halving the distance from the best value, which is quicker, but fails on ties and on a very
// wide spread. `count_from(x)` gives the whole block the number of keys that reach x.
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

// Returns 0 if that will not do.
__device__ __forceinline__ Key bisect_thread_values(float mine, float best, int k) {
  const auto [bound, count] = bisect_below_best(
      best, k, [&](float x) { return __syncthreads_count(ieee_at_least(mine, x)); });
  return count && count <= 2 * k + 32 ? bound : 0;
}

__device__ __noinline__ Key bound_from_threads(Key mine, float best, int k) {
  const Key quick = bisect_thread_values(value_of(mine), best, k);
  return quick ? quick : bisect_thread_keys(mine, k);
}

// A KeySource over a type with `count()`, `key(i)` and that key's `ordered(i)`.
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

// The best of this thread's keys, for `bisect_thread_keys`.
template <class Keys>
__device__ __forceinline__ Key bound_from_indexed_keys(Keys keys, int k) {
  Key mine = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < keys.count(); i += blockDim.x) mine = max(mine, keys.key(i));
  return bisect_thread_keys(mine, k);
}

// A key that k tokens reach, or MIN_FINITE_KEY, from the peaks of groups of tokens. It takes one peak from
// each thread, so it is tight only if k is well below their number.
template <class Keys>
__device__ __forceinline__ Key bound_from_few_peaks(Keys peaks, float best, int k) {
  u32 ordered = ORDERED_NEG_INF;
#pragma unroll 1
  for (int first = threadIdx.x; first < peaks.count(); first += 8 * blockDim.x)
#pragma unroll
    for (int n = 0, i = first; n < 8; ++n, i += blockDim.x)
      ordered =
          max(ordered, peaks.ordered(i < peaks.count() ? i : first));  // no branch between loads
  const Key bound = bisect_thread_values(from_ordered(ordered), best, k);
  return bound ? bound : bound_from_indexed_keys(peaks, k);
}

// The same for any k.
template <class Keys>
__device__ __forceinline__ Key bound_from_peaks(SelectionScratch& s, Keys peaks, float best,
                                                int k) {
  if (k > peaks.count()) return MIN_FINITE_KEY;
  const bool tight = k <= SHORT_LIST || 2 * k < blockDim.x;
  const bool helps = k <= blockDim.x && peaks.count() > 16 * blockDim.x;
  const Key bound = tight || helps ? bound_from_few_peaks(peaks, best, k) : MIN_FINITE_KEY;
  return tight ? bound : kth_best(s, IndexedSource<Keys>{peaks}, bound, best, k, k / 4);
}

// Gathers the keys from `bound` up into the list, in no order, and returns how many. If they are
// more than `capacity`, it first raises the bound, to one that k keys still reach.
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
