// A scanned row as a Source of keys for core/select.cuh. The row itself is `shared<R>()`.
#pragma once
#include "row/scan.cuh"

// Each share's peak with its highest id: a key that the share's best token reaches.
struct SharePeaks {
  int size;

  __device__ int count() const { return 32 * count_tiles(size); }
  __device__ u32 level(int share) const { return share_peaks()[share]; }
  __device__ Key key(int share) const { return make_key(level(share), last_id(share, size)); }
};

template <class R>
struct Tokens {
  bool marks = true;  // as in Row::visit_chunks

  __device__ static const R& row() { return shared<R>(); }
  __device__ static int tiles() { return count_tiles(row().logits.size); }

  // Lists the shares that may reach the bound, calling `visit(share, its peak)` for each.
  template <class F>
  __device__ __forceinline__ static void pick(Key bound, F visit) {
    const int shares = 32 * tiles();
    u32& picked = shared<Summary>().picked;
    if (threadIdx.x == 0) picked = 0;
    u32 hits = 0;
#pragma unroll 1
    for (int n = 0, first = threadIdx.x; first < shares; n += 8, first += 8 * blockDim.x)
#pragma unroll
      for (int i = 0, share = first; i < 8; ++i, share += blockDim.x) {
        const u32 peak = share_peaks()[share < shares ? share : first];  // no branch between loads
        hits |= u32((share < shares) & (peak >= u32(bound >> 32))) << i << n;
      }
    __syncthreads();
    for (; hits; hits &= hits - 1) {
      const int share = threadIdx.x + (__ffs(hits) - 1) * blockDim.x;
      const u32 peak = share_peaks()[share];
      if (make_key(peak, first_id(share)) < bound) continue;
      share_list(shares)[take_number(&picked)] = share;
      visit(share, peak);
    }
    __syncthreads();
  }

  __device__ __noinline__ static void pick(Key bound) { pick(bound, [](int, u32) {}); }

  // Spreads the listed shares' chunks over the block, calling `visit(share, its chunk's first id)`.
  template <class F>
  __device__ __forceinline__ static void for_each_picked(F visit) {
    const u16* list = share_list(32 * tiles());
    const u32 chunks = CHUNKS * shared<Summary>().picked;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x) {
      const int share = list[i / CHUNKS];
      visit(share, nth_id(share, i % CHUNKS * CHUNK));
    }
    __syncthreads();
  }

  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    pick(bound);
    for_each_picked([&](int, int first) { row().visit_chunks(first, 0, bound, visit, marks); });
  }
};

// Finds anew, from the row as it now is, the peaks that are at `level` or above. NaN is left out.
// A barrier must come first.
template <class R>
__device__ __forceinline__ void refresh_peaks(u32 level) {
  const auto raise = [](int share, int first) {
    Key best = 0;
    Tokens<R>::row().visit_chunks(first, 0, WORST, [&](Key key) { best = max(best, key); });
    atomicMax(share_peaks() + share, u32(best >> 32));
  };
  Tokens<R>::pick(make_key(level, ~0u), [](int share, u32) { share_peaks()[share] = ABSENT; });
  Tokens<R>::for_each_picked(raise);
}

// The kth best key, or WORST if there are fewer.
template <class R>
__device__ __noinline__ Key kth_key(float best, int k) {
  Selection& s = shared<Summary>().selection;
  const Key bound = bound_from_peaks(s, SharePeaks{Tokens<R>::row().logits.size}, best, k);
  return select(s, Tokens<R>(), bound, Weights{best, 0}, k);
}

struct ShortList {
  Key keys[SHORT_LIST];
};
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
  int count;  // negative if too many keys reach the bound
  Key bound;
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
    if (count > capacity) return {-1, bound};
    if (!high) break;
    const Key sure = penalise_list<R>(s, count, bound, best, k);
    count = s.count;
    if (!guessed || sure >= bound) break;
    bound = sure;
  }
  rank_keys(s.list, count, shared<ShortList>().keys, k);
  return {min(count, k), bound};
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

// Fills the block's ShortList with the best k tokens, best first, and returns how many there are.
// `best` is the highest of the peaks.
template <class R>
__device__ __forceinline__ int list_best(float best, int k, bool high) {
  const Listing tried = try_listing<R>(0, best, k, high);
  return tried.count >= 0 ? tried.count : list_by_selection<R>(tried.bound, best, k, high);
}
