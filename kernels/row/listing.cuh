// A scanned row's best few tokens, in order.
#pragma once
#include "row/sweep.cuh"

// The list that `list_best` fills. Any selection overwrites it.
__device__ __forceinline__ Key* short_list() { return shared<Summary>().selection.sorted; }
static_assert(MAX_TOP_LOGPROBS <= SHORT_LIST);

// The highest level among this thread's part of a short row.
template <class R>
__device__ __noinline__ u32 own_token_peak() {
  float peak = -INF;
#pragma unroll 1
  for (int id = threadIdx.x; id < Tokens<R>::row().logits.size; id += blockDim.x)
    peak = larger<false>(peak, Tokens<R>::row().at(id));
  return level_of(peak);
}

// A key that k shares' peaks reach, or WORST. In a row with too few shares, k tokens reach it.
template <class R>
__device__ __forceinline__ Key bound_from_shares(float best, int k) {
  const int size = Tokens<R>::row().logits.size;
  u32 level = ABSENT;
  if (k > 32 * count_tiles(size)) level = own_token_peak<R>();
  else Tokens<R>::for_own_peaks([&](int, u32 peak) { level = max(level, peak); });
  const Key bound = bound_by_value(value_at(level), best, k);
  return bound ? bound : bound_by_keys(SharePeaks{size}, k);
}

// Lists the keys from `bound` up, and a few that tie with it, in no order. Returns how many, or more
// than `capacity` if they do not fit. Without `marks`, only bans apply.
template <class R>
__device__ __forceinline__ int gather_tokens(Key bound, u32 capacity, bool marks) {
  Selection& s = shared<Summary>().selection;
  const R& row = Tokens<R>::row();
  if (threadIdx.x == 0) s.count = 0;
  Tokens<R>::pick(bound);
  Tokens<R>::for_each_picked([&](int, int first) {
#pragma unroll 1
    for (; first < row.logits.size; first += FOLD) {
      const auto chunk = row.logits.template load<1>(first);
      const Edit edit = row.template fetch<1>(first);
      const u32 hits = chunk.at_least(value_at((bound >> 32) + (id_of(bound) < first)));
      const u32 marked = marks ? u8(edit.marked()) : 0, plain = hits & ~marked & ~edit.banned;
      if (plain) {
        // One turn at the counter and no loop, since the best tokens crowd into few chunks.
        const u32 at = atomicAdd(&s.count, u32(__popc(plain))), stored = at < capacity ? plain : 0;
        Key* to = s.list + at;
        unrolled<CHUNK>([&](int n) {
          if (stored >> n & 1) *to++ = make_key(level_of(chunk[n]), first + n);
        });
      }
      const u32 unsure = marked & ~edit.banned & (row.edits.may_raise() ? ~0u : hits);
      for (u32 left = unsure; left; left &= left - 1) {
        const int n = __ffs(left) - 1;
        const float x = row.edits.adjusted(nth(chunk, n), edit.mark(n), first + n);
        if (const Key key = make_key(level_of(x), first + n); key >= bound && x == x)
          if (const u32 at = take_number(&s.count); at < capacity) s.list[at] = key;
      }
    }
  });
  return s.count;
}

// Drops most keys past the kth from a list of at most two a thread, after applying the penalties if
// `penalise`. Returns a key that k of them reach, or WORST; the new length is in `s.count`.
// `guess` is the bound that gathered them.
template <class R>
__device__ __forceinline__ Key trim_list(int count, bool penalise, Key guess, float best, int k) {
  Selection& s = shared<Summary>().selection;
  Key mine[2] = {};
  unrolled<2>([&](int n) {
    if (const int i = threadIdx.x + n * blockDim.x; i < count) {
      const u32 id = id_of(mine[n] = s.list[i]);
      if (penalise)  // a second key is rare, so it goes out of line
        mine[n] = make_key(level_of(n ? Tokens<R>::value(id) : Tokens<R>::row().at(id)), id);
    }
  });
  const Key top = max(mine[0], mine[1]);
  Key bound = bound_from_threads(top, best, k);
  if (threadIdx.x == 0) s.count = 0;
  // That bound has slack, so it may lie below a guess that holds.
  if (__syncthreads_count(top >= guess) >= k) bound = max(bound, guess);
  unrolled<2>([&](int n) {
    if (mine[n] >= bound) s.list[take_number(&s.count)] = mine[n];
  });
  __syncthreads();
  return bound;
}

struct Listing {
  Key bound;
  int count;
  bool crowded;  // too many keys reach the bound, so nothing was listed
};

// The usual course of `list_best`, from a given bound or, if that is 0, from one that it finds.
//
// If the peaks are `high` (Job::high_peaks), their bound is a guess, so it covers some spare
// tokens. These are penalised after the gather, one a thread, since penalised tokens crowd into few
// chunks. Should too many sink below the guess, their kth is a sure bound for a second gather.
template <class R>
__device__ __noinline__ Listing try_listing(Key bound, float best, int k, bool high) {
  Selection& s = shared<Summary>().selection;
  const int spare = high ? min(k + 16, int(blockDim.x / 8)) : 0, capacity = 2 * blockDim.x;
  if (!bound) bound = bound_from_shares<R>(best, k + spare);
  int count;
#pragma unroll 1
  for (bool guessed = high;; guessed = false) {
    __syncthreads();
    count = gather_tokens<R>(bound, capacity, !guessed);
    if (count > capacity) return {bound, 0, true};
    if (!guessed && count <= RANKED) break;
    const Key sure = trim_list<R>(count, guessed, bound, best, k);
    count = s.count;
    if (!guessed || sure >= bound) break;
    bound = sure;
  }
  rank_keys(s.list, count, short_list(), k);
  return {bound, min(count, k), false};
}

// For when too many keys reach `bound`. If it was `guessed`, fewer than k may do so once penalised.
// Within `try_listing`, a `select` among tokens would make the usual course spill registers.
template <class R>
__device__ __noinline__ int list_by_selection(Key bound, float best, int k, bool guessed) {
  Key kth = kth_in_row<R>(bound, best, k).cut.key;
  if (guessed && kth == bound) kth = kth_in_row<R>(WORST, best, k).cut.key;
  return try_listing<R>(kth, best, k, false).count;
}

// Fills the short list with the best k tokens, best first, and returns how many there are.
// `best` is the highest of the peaks.
template <class R>
__device__ __forceinline__ int list_best(float best, int k, bool high) {
  const Listing tried = try_listing<R>(0, best, k, high);
  return tried.crowded ? list_by_selection<R>(tried.bound, best, k, high) : tried.count;
}
