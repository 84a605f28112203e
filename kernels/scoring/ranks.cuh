// Counts how many tokens above -inf come before given ones. If a row has one id, the scan counts
// for it. Several ids take one more pass for every `blockDim.x` of them, over the shares that reach
// the worst of those ids.
#pragma once
#include "row/scanned_row.cuh"
#include "scoring/scan.cuh"

// Returns the key to count from, for a token whose logit is x and which may lie outside the shard.
// A token at -inf comes after all the tokens above -inf.
__device__ __forceinline__ Key rank_key(const ScoredRows& rows, int token, float x) {
  if (to_ordered(x) == ORDERED_NEG_INF) return make_key(ORDERED_NEG_INF, 0);
  return make_key(to_ordered(x), min(max(token - rows.first, 0), rows.size));
}

// Returns the number of tokens ahead of the key that the scan was given. The whole warp calls this.
template <class R>
__device__ __forceinline__ u32 scanned_ahead(const R& row, Key key) {
  const u32 id = id_of(key) / CHUNK * CHUNK + lane();
  u32 count = id < id_of(key) && to_ordered(row.at(id)) == key >> 32;
#pragma unroll
  for (int tile = lane(); tile < TILES; tile += 32) count += shared<TileExtras>().ahead[tile];
  return warp_sum(count);
}

// Gives each of the first `count` threads the number of tokens ahead of its key. The keys are
// sorted, each token is counted at the first key that it beats, and a prefix sum gives the totals.
// The whole block calls this.
template <class R>
__device__ __noinline__ u32 count_ahead_of_each(Key mine, int count) {
  SelectionScratch& s = shared<ScanSummary>().selection;
  Key *given = s.list, *sorted = s.list + blockDim.x;
  __syncthreads();
  given[threadIdx.x] = mine, s.counts[threadIdx.x] = 0;
  __syncthreads();
  int rank = 0;
  if (threadIdx.x < count) {
    for (int i = 0; i < count; ++i)
      rank += given[i] > mine || (given[i] == mine && i < threadIdx.x);
    sorted[rank] = mine;
  }
  __syncthreads();

  // Consecutive tokens that count at the same key are added with one atomic.
  u32 at = 0, streak = 0;
  ScannedRow<R>().for_each(sorted[count - 1] + 1, [&](Key key) {
    int low = 0;
    for (int high = count - 1; low < high;)
      if (const int middle = (low + high) / 2; sorted[middle] < key) high = middle;
      else low = middle + 1;
    if (low != at && streak) atomicAdd(&s.counts[at], streak), streak = 0;
    at = low, ++streak;
  });
  if (streak) atomicAdd(&s.counts[at], streak);
  __syncthreads();
  const u32 here = s.counts[threadIdx.x];
  s.counts[threadIdx.x] = block_prefix_sum(here).before + here;
  __syncthreads();
  return s.counts[rank];
}

// Calls `write(n, the number of tokens ahead)` for each of the row's ids. `key(n)` gives the key of
// id n, or 0 if it needs no count. The whole block calls this.
template <class R, class F, class G>
__device__ __forceinline__ void count_all_ahead(const R& row, int ids, F key, G write) {
  if (ids == 1) {
    if (warp() == 0)
      if (const u32 count = scanned_ahead(row, key(0)); lane() == 0) write(0, count);
    return;
  }
#pragma unroll 1
  for (u32 first = 0, n = threadIdx.x; first < ids; first += blockDim.x, n += blockDim.x) {
    const Key mine = n < ids ? key(n) : 0;
    const u32 count =
        count_ahead_of_each<R>(mine ? mine : highest_key(INF), min(ids - first, blockDim.x));
    if (n < ids) write(n, count);
  }
}
