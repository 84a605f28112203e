// Exact selection among keys, by one block and with no full sort.
//
// The keys come from a `Source`: a type whose `for_each(bound, visit)`, called by the whole block,
// visits each key of `bound` or more once, on some thread. A barrier comes before the first
// visit and after the last. Wherever a function takes `best`, no key's value may be above it.
#pragma once
#include "core/block.cuh"
#include "core/softmax.cuh"

constexpr int BINS = 1024, LISTED = 1536;

// A 64-bit sum from native 32-bit atomics.
struct WideSum {
  u32 low, high;

  __device__ void add(u64 x) {
    const u32 before = atomicAdd(&low, u32(x));
    const u32 carry = u32((x + before) >> 32);
    if (carry) atomicAdd(&high, carry);
  }

  __device__ u64 total() const { return u64(high) << 32 | low; }
};

// Shared memory for the functions below. Each may overwrite all of it.
struct Selection {
  Key list[LISTED];
  union {
    WideSum bins[BINS];
    Key sorted[SHORT_LIST];  // for whoever ranks the list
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
    const u32 index = take_number(count);
    full = index >= capacity;
    if (!full) list[index] = key;
  }
};

// The next two functions find a lower bound for the kth best key from one key a thread: if k
// threads reach a bound, so do k keys. They stop when not many more than k threads reach it.
__device__ __forceinline__ bool few_more(int count, int k) { return count <= k + k / 4; }

// By halving a range of keys, which settles any ties. `mine` is 0 for a thread without a key.
// Returns WORST if fewer than k threads have one.
__device__ __noinline__ Key bound_by_key(Key mine, int k) {
  if (__syncthreads_count(mine >= WORST) < k) return WORST;
  Key low = block_min(mine >= WORST ? mine : ~Key(0)), high = block_max(mine);
  while (low < high) {
    const Key probe = high - (high - low) / 2;
    const int count = __syncthreads_count(mine >= probe);
    if (count < k) high = probe - 1;
    else if (low = probe; few_more(count, k)) break;
  }
  return low;
}

// By halving the distance from the best value, which is quicker. Returns 0 if that will not do.
__device__ __forceinline__ Key bound_by_value(float mine, float best, int k) {
  float least = 0, distance = 8;
  int reached = 0;
#pragma unroll 1
  for (float step = 8; step > 1 / 64.f;) {
    const int count = __syncthreads_count(ieee_at_least(mine, best - distance));
    if (count >= k) least = best - distance, reached = count;
    if (count >= k && few_more(count, k)) break;
    if (!reached && distance > 32) break;
    if (reached) step /= 2;
    distance += count < k ? step : -step;
  }
  return reached && reached <= 2 * k + 32 ? last_key(least) : 0;
}

__device__ __noinline__ Key bound_from_threads(Key mine, float best, int k) {
  const Key quick = bound_by_value(value_of(mine), best, k);
  return quick ? quick : bound_by_key(mine, k);
}

// Splits the keys from `high` down to `low` into bins, best first. Equal steps of value spread
// logits well; equal steps of key separate what they cannot, such as ties.
struct Binning {
  Key high;
  float top, per_value;  // 0 to go by key
  int shift;

  __device__ Binning(Key low, Key high, float widest) : high(high), top(value_of(high)) {
    const float span = fminf(top - value_of(low), widest);
    per_value = top < INF && span > 1e-30f && span < 1e30f ? __fdividef(BINS, span) : 0;
    shift = max(0, 64 - __clzll(high - low) - (__ffs(BINS) - 1));
  }

  __device__ int of(Key key) const {
    if (per_value == 0) return (high - key) >> shift;
    return fminf((top - value_of(key)) * per_value, BINS - 1);
  }
};

// The first bin at which the running total reaches `target`, which then drops by what came before
// that bin. BINS if there is none.
__device__ __forceinline__ int find_bin(const WideSum* bins, u64& target) {
  const int each = BINS / blockDim.x, first = threadIdx.x * each;
  u64 mine = 0;
#pragma unroll 1
  for (int i = 0; i < each; ++i) mine += bins[first + i].total();
  u64 before = block_prefix(mine).before;

  struct Found { u64 before; int bin; };
  Found& found = shared<Found>();
  const bool here = before < target && target <= before + mine;
  if (here) {
    int bin = first;
    for (; before + bins[bin].total() < target; ++bin) before += bins[bin].total();
    found = {before, bin};
  }
  if (!__syncthreads_or(here)) return BINS;
  target -= found.before;
  return found.bin;
}

// The keys from `low` to `high`: from the Source, or from a copy of `listed` keys if there is one.
template <class Source>
struct Range {
  Source source;
  Key low, high;
  u32 listed;

  template <class F>
  __device__ __forceinline__ void for_each(const Key* list, F visit) const {
    const auto within = [&](Key key) { if (key <= high) visit(key); };
    if (!listed) return source.for_each(low, within);
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < listed; i += blockDim.x)
      if (list[i] >= low) within(list[i]);
    __syncthreads();
  }
};

// Walks down from the best key and returns the one at which the count reaches `target` or, if
// `weights.scale` is not 0, the mass does. Returns `low` if the keys down to it fall short.
//
// A histogram finds the bin that holds the key. That bin is then split in turn, from a copy in
// shared memory as soon as it fits. The result may lie up to `slack` keys too far down.
template <class Source>
__device__ __noinline__ Key select(Selection& s, Source source, Key low, Weights weights,
                                   u64 target, u32 slack = 0) {
  Range<Source> range{source, low, first_key(weights.best), 0};
  // At first `low` may be far below every key, so the last bin takes all that is past a guess.
  for (float widest = 32;; widest = INF) {
    const Binning binning(range.low, range.high, widest);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < BINS; i += blockDim.x) s.bins[i] = {0, 0};
    if (threadIdx.x == 0) s.count = 0;

    // A thread adds a run of keys in one bin at once, for ties.
    int run = 0;
    u64 amount = 0;
    range.for_each(s.list, [&](Key key) {
      const int bin = binning.of(key);
      if (bin != run && amount) s.bins[run].add(amount), amount = 0;
      run = bin;
      amount += weights.scale ? weights.mass(key) : 1;
    });
    if (amount) s.bins[run].add(amount);
    __syncthreads();
    const int bin = find_bin(s.bins, target);
    if (bin == BINS) return range.low;

    Key least = ~Key(0), most = 0;
    Appender append{s.list, &s.count, LISTED, range.listed != 0};
    range.for_each(s.list, [&](Key key) {
      if (binning.of(key) != bin) return;
      least = min(least, key), most = max(most, key);
      append(key);
    });
    if (!range.listed && s.count <= LISTED) range.listed = s.count;
    range.low = block_min(least), range.high = block_max(most);
    if (range.low == range.high || (range.listed && range.listed <= slack)) return range.low;
  }
}

// A Source over a type with `count()` and `key(i)`.
template <class Keys>
struct Indexed {
  Keys keys;

  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < keys.count(); i += blockDim.x)
      if (const Key key = keys.key(i); key >= bound) visit(key);
    __syncthreads();
  }
};

// A key that k tokens reach, or WORST, from the peaks of groups of tokens.
template <class Keys>
__device__ __forceinline__ Key bound_from_peaks(Selection& s, Keys peaks, float best, int k) {
  if (k > peaks.count()) return WORST;
  if (k > SHORT_LIST && 2 * k >= blockDim.x)
    return select(s, Indexed<Keys>{peaks}, WORST, Weights{best, 0}, k, k / 4);
  u32 level = ABSENT;
#pragma unroll 1
  for (int first = threadIdx.x; first < peaks.count(); first += 8 * blockDim.x)
#pragma unroll
    for (int n = 0, i = first; n < 8; ++n, i += blockDim.x)
      level = max(level, peaks.level(i < peaks.count() ? i : first));  // no branch between loads
  if (const Key bound = bound_by_value(value_at(level), best, k)) return bound;
  Key mine = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < peaks.count(); i += blockDim.x) mine = max(mine, peaks.key(i));
  return bound_by_key(mine, k);
}

// Gathers the keys from `bound` up into the list, in no order, and returns how many. If they are
// more than `capacity`, it first raises the bound, to one that k keys still reach. Without
// `MaySelect`, it returns more than `capacity` instead of calling `select`.
template <bool MaySelect, class Source>
__device__ __forceinline__ u32 gather_best(Selection& s, Source source, Key& bound, float best,
                                           int k, u32 capacity) {
#pragma unroll 1
  for (bool first = true;; first = false) {
    __syncthreads();
    if (threadIdx.x == 0) s.count = 0;
    Appender append{s.list, &s.count, capacity};
    Key mine = 0;
    source.for_each(bound, [&](Key key) { append(key), mine = max(mine, key); });
    const u32 count = s.count;
    if (count <= capacity) return count;
    if (first && k <= SHORT_LIST) bound = max(bound, bound_from_threads(mine, best, k));
    else if constexpr (MaySelect) bound = select(s, source, bound, Weights{best, 0}, k);
    else return count;
  }
}

struct Measure {
  u64 mass;
  u32 count;
};

// The mass and number of the keys from `bound` up.
template <class Source>
__device__ __noinline__ Measure measure(Source source, Key bound, Weights weights) {
  Measure mine{};
  source.for_each(bound, [&](Key key) { mine.mass += weights.mass(key), ++mine.count; });
  return {block_sum(mine.mass), u32(block_sum(mine.count))};
}
