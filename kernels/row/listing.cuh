// A scanned row's best few tokens, in order.
#pragma once
#include "core/sort.cuh"
#include "row/tokens.cuh"

// The list that `list_best` fills. Any selection overwrites it.
__device__ __forceinline__ Key* short_list() { return shared<Summary>().selection.sorted; }
static_assert(MAX_TOP_LOGPROBS <= SHORT_LIST);

// Applies the penalties to a list of at most two keys a thread, and drops most of those past the
// kth. Returns a key that k of them reach, or WORST; the list's new length is in `s.count`.
// `guess` is the bound that gathered them.
template <class R>
__device__ __forceinline__ Key penalise_list(Selection& s, int count, Key guess, float best,
                                             int k) {
  Key mine[2] = {};
#pragma unroll
  for (int n = 0, i = threadIdx.x; n < 2; ++n, i += blockDim.x)
    if (i < count) {
      const u32 id = id_of(s.list[i]);
      mine[n] = make_key(level_of(Tokens<R>::row().at(id)), id);
    }
  const Key top = max(mine[0], mine[1]);
  Key bound = bound_from_threads(top, best, k);
  if (threadIdx.x == 0) s.count = 0;
  // That bound has slack, so it may lie below a guess that holds.
  if (__syncthreads_count(top >= guess) >= k) bound = max(bound, guess);
#pragma unroll
  for (int n = 0; n < 2; ++n)
    if (mine[n] >= bound) s.list[take_number(&s.count)] = mine[n];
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
  const int spare = high ? min(k + 16, int(blockDim.x / 8)) : 0;
  const int capacity = high ? 2 * blockDim.x : RANKED;
  if (!bound)
    bound = bound_from_peaks(s, SharePeaks{Tokens<R>::row().logits.size}, best, k + spare);
  int count;
#pragma unroll 1
  for (bool guessed = high;; guessed = false) {
    count = gather_best<false>(s, Tokens<R>{!guessed}, bound, best, k, capacity);
    if (count > capacity) return {bound, 0, true};
    if (!high) break;
    const Key sure = penalise_list<R>(s, count, bound, best, k);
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
  Selection& s = shared<Summary>().selection;
  Key kth = select(s, Tokens<R>(), bound, Weights{best, 0}, k);
  if (guessed && kth == bound) kth = select(s, Tokens<R>(), WORST, Weights{best, 0}, k);
  return try_listing<R>(kth, best, k, false).count;
}

// Fills the short list with the best k tokens, best first, and returns how many there are.
// `best` is the highest of the peaks.
template <class R>
__device__ __forceinline__ int list_best(float best, int k, bool high) {
  const Listing tried = try_listing<R>(0, best, k, high);
  return tried.crowded ? list_by_selection<R>(tried.bound, best, k, high) : tried.count;
}
