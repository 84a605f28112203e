// Sorting a list of keys in shared memory. The whole block calls each function, after a barrier,
// and each function ends with a barrier.
#pragma once
#include "core/reduce.cuh"
#include "core/order.cuh"

constexpr int LIST_CAPACITY = 1536;  // the most keys in a list

// Writes the best k of a few keys to `sorted`, best first. Four lanes find each key's rank by
// counting the keys that are larger.
__device__ __forceinline__ void rank_sort(const Key* keys, int count, Key* sorted, int k) {
  for (int first = warp() * 8; first < count; first += warps() * 8) {
    const int i = first + lane() / 4;
    const Key key = i < count ? keys[i] : 0;
    int rank = 0;
#pragma unroll 4
    for (int other = lane() % 4; other < count; other += 4) rank += keys[other] > key;
    rank += __shfl_xor_sync(~0u, rank, 1);
    rank += __shfl_xor_sync(~0u, rank, 2);
    if (lane() % 4 == 0 && i < count && rank < k) sorted[rank] = key;
  }
  __syncthreads();
}

constexpr int MAX_RANK_SORT = 256;  // the most keys worth giving to rank_sort

// Sorts a list in place, best first, by merging runs of doubling length. Each key finds by binary
// search how many keys of the other run come before it. The block needs 512 threads or more.
__device__ __forceinline__ void merge_sort(Key* keys, int count) {
  constexpr int PER_THREAD = LIST_CAPACITY / 512;
#pragma unroll 1
  for (int run = 1; run < count; run *= 2) {
    Key mine[PER_THREAD];
    int indices[PER_THREAD];
#pragma unroll
    for (int e = 0; e < PER_THREAD; ++e) {
      const int i = threadIdx.x + e * blockDim.x;
      if (i >= count) break;
      mine[e] = keys[i];
      const int other = (i ^ run) & -run, end = min(other + run, count);
      int past = other;
#pragma unroll 1
      for (int step = run; step; step /= 2)
        if (past + step <= end && keys[past + step - 1] > mine[e]) past += step;
      indices[e] = (i & ~run) + past - other;
    }
    __syncthreads();
#pragma unroll
    for (int e = 0; e < PER_THREAD; ++e)
      if (threadIdx.x + e * blockDim.x < count) keys[indices[e]] = mine[e];
    __syncthreads();
  }
}
