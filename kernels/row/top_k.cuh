// Finds a scanned row's best k tokens in order, for k up to SHORT_LIST.
#pragma once
#include "row/sweep.cuh"

// The short list, which `list_top_k` fills with the best keys in order. Any selection overwrites
// it.
__device__ __forceinline__ Key* short_list() { return shared<ScanSummary>().selection.sorted; }
static_assert(MAX_TOP_LOGPROBS <= SHORT_LIST);

// Returns the ordered bits of the largest value in this thread's part of a short row.
template <class R>
__device__ __noinline__ u32 own_token_peak() {
  float peak = -INF;
#pragma unroll 1
  for (int id = threadIdx.x; id < ScannedRow<R>::row().logits.size; id += blockDim.x)
    peak = float_max<false>(peak, ScannedRow<R>::row().at(id));
  return to_ordered(peak);
}

// Returns a key that the peaks of k shares reach, or MIN_FINITE_KEY. If the row is too short to
// fill k shares, it returns a key that k tokens reach.
template <class R>
__device__ __forceinline__ Key bound_from_shares(float best, int k) {
  const int size = ScannedRow<R>::row().logits.size;
  u32 ordered = ORDERED_NEG_INF;
  if (32 * k > size) ordered = own_token_peak<R>();
  else ScannedRow<R>::for_own_peaks([&](int, u32 peak) { ordered = max(ordered, peak); });
  const Key bound = bound_by_value(from_ordered(ordered), best, k);
  return bound ? bound : bound_from_indexed_keys(SharePeaks{size}, k);
}

// Lists the keys from `bound` up, in no order, perhaps with a few lower keys of the same value.
// Returns how many there are, or more than `capacity` if they do not fit. Without `apply_marks`,
// only the bans are applied.
template <class R>
__device__ __forceinline__ int gather_tokens(Key bound, u32 capacity, bool apply_marks) {
  SelectionScratch& s = shared<ScanSummary>().selection;
  const R& row = ScannedRow<R>::row();
  if (threadIdx.x == 0) s.count = 0;
  ScannedRow<R>::list_shares(bound);
  ScannedRow<R>::for_each_listed_chunk([&](int, int first) {
#pragma unroll 1
    for (; first < row.logits.size; first += TILE_STRIDE) {
      const auto chunk = row.logits.template load<1>(first);
      const EditBits edit = row.template fetch<1>(first);
      const u32 hits = chunk.at_least(from_ordered((bound >> 32) + (id_of(bound) < first)));
      const u32 marked = apply_marks ? u8(edit.marked()) : 0;
      const u32 unmarked = hits & ~marked & ~edit.banned;
      if (unmarked) {
        // The best tokens crowd into few chunks, so a chunk uses one atomic and no loop.
        const u32 at = atomicAdd(&s.count, u32(__popc(unmarked)));
        const u32 stored = at < capacity ? unmarked : 0;
        Key* to = s.list + at;
        unrolled<CHUNK>([&](int n) {
          if (stored >> n & 1) *to++ = make_key(to_ordered(chunk[n]), first + n);
        });
      }
      const u32 recheck = marked & ~edit.banned & (row.edits.may_raise_logits() ? ~0u : hits);
      for (u32 remaining = recheck; remaining; remaining &= remaining - 1) {
        const int n = __ffs(remaining) - 1;
        const float x = row.edits.marked_value(nth_value(chunk, n), edit.mark(n), first + n);
        if (const Key key = make_key(to_ordered(x), first + n); key >= bound && x == x)
          if (const u32 at = atomic_next_index(&s.count); at < capacity) s.list[at] = key;
      }
    }
  });
  return s.count;
}

// Drops most of the keys past the kth from a list of at most two keys per thread, after applying
// the penalties if `penalise` is set. `guess` is the bound with which the list was gathered.
// Returns a key that k of them reach, or MIN_FINITE_KEY, and leaves the new length in `s.count`.
template <class R>
__device__ __forceinline__ Key trim_list(int count, bool penalise, Key guess, float best, int k) {
  SelectionScratch& s = shared<ScanSummary>().selection;
  Key mine[2] = {};
  unrolled<2>([&](int n) {
    if (const int i = threadIdx.x + n * blockDim.x; i < count) {
      const u32 id = id_of(mine[n] = s.list[i]);
      if (penalise)  // a second key is rare, so its load is not inlined
        mine[n] =
            make_key(to_ordered(n ? ScannedRow<R>::value(id) : ScannedRow<R>::row().at(id)), id);
    }
  });
  const Key top = max(mine[0], mine[1]);
  Key bound = bound_from_threads(top, best, k);
  if (threadIdx.x == 0) s.count = 0;
  // That bound is not tight, so it may be lower than the guess even if k keys reach the guess.
  if (__syncthreads_count(top >= guess) >= k) bound = max(bound, guess);
  unrolled<2>([&](int n) {
    if (mine[n] >= bound) s.list[atomic_next_index(&s.count)] = mine[n];
  });
  __syncthreads();
  return bound;
}

struct ListAttempt {
  Key bound;
  int count;
  bool overflowed;  // too many keys reach the bound, so nothing was listed
};

// The common path of `list_top_k`. It starts from `bound` or, if that is 0, finds a bound itself.
//
// If the peaks are only upper bounds (see SampleJob), a bound taken from them is a guess, so it is
// chosen to cover some extra tokens. Those are penalised after they are gathered, one per thread,
// since penalised tokens crowd into few chunks. If too many then fall below the guess, the kth best
// of them is a safe bound for a second gather.
template <class R>
__device__ __noinline__ ListAttempt try_listing(Key bound, float best, int k,
                                                bool peaks_are_upper_bounds) {
  SelectionScratch& s = shared<ScanSummary>().selection;
  const int extra = peaks_are_upper_bounds ? min(k + 16, int(blockDim.x / 8)) : 0;
  const int capacity = 2 * blockDim.x;
  if (!bound) bound = bound_from_shares<R>(best, k + extra);
  int count;
#pragma unroll 1
  for (bool guessed = peaks_are_upper_bounds;; guessed = false) {
    __syncthreads();
    count = gather_tokens<R>(bound, capacity, !guessed);
    if (count > capacity) return {.bound = bound, .count = 0, .overflowed = true};
    if (!guessed && count <= MAX_RANK_SORT) break;
    const Key safe_bound = trim_list<R>(count, guessed, bound, best, k);
    count = s.count;
    if (!guessed || safe_bound >= bound) break;
    bound = safe_bound;
  }
  rank_sort(s.list, count, short_list(), k);
  return {.bound = bound, .count = min(count, k), .overflowed = false};
}

// The path of `list_top_k` when too many keys reach `bound`. If the bound was `guessed`, fewer than
// k may reach it once they are penalised. This is a separate function because a `select` among
// tokens within `try_listing` would make the common path spill registers.
template <class R>
__device__ __noinline__ int list_by_selection(Key bound, float best, int k, bool guessed) {
  Key kth = kth_in_row<R>(bound, best, k).cutoff.key;
  if (guessed && kth == bound) kth = kth_in_row<R>(MIN_FINITE_KEY, best, k).cutoff.key;
  return try_listing<R>(kth, best, k, false).count;
}

// Fills the short list with the best k tokens, best first, and returns how many there are.
// `best` is the highest of the peaks.
template <class R>
__device__ __forceinline__ int list_top_k(float best, int k, bool peaks_are_upper_bounds) {
  const ListAttempt attempt = try_listing<R>(0, best, k, peaks_are_upper_bounds);
  return attempt.overflowed ? list_by_selection<R>(attempt.bound, best, k, peaks_are_upper_bounds)
                            : attempt.count;
}
