// The summaries that partial launches of scoring/score.cu leave for the shards of a row, after they
// have been gathered into one buffer.
#pragma once
#include "core/select.cuh"
#include "scoring/rows.cuh"

struct ShardSummaries {
  ScoreArrays first;  // the arrays of shard 0
  Array width;
  i64 shard_stride;  // bytes from one shard's arrays to the next one's
  int count;

  template <class T>
  __device__ T of(int shard, const Array& array, RowIndex row, int column = 0) const {
    return *(const T*)(&array.at<char>(row, column) + shard * shard_stride);
  }

  // Returns the whole row's status. The whole warp calls this.
  __device__ int status(RowIndex row) const {
    bool bad = false, nan = false, any = false;
    for (int shard = lane(); shard < count; shard += 32) {
      const int code = of<int>(shard, first.status, row);
      bad |= code == STATUS_BAD_PARAMETER || of<int>(shard, width, row) != of<int>(0, width, row);
      nan |= code == STATUS_NAN_LOGITS, any |= code == STATUS_OK;
    }
    if (__ballot_sync(~0u, bad)) return STATUS_BAD_PARAMETER;
    if (__ballot_sync(~0u, nan)) return STATUS_NAN_LOGITS;
    return __ballot_sync(~0u, any) ? STATUS_OK : STATUS_NO_CANDIDATE;
  }

  // Returns the key of a shard's nth best token, or 0 if it has too few tokens.
  __device__ Key key(int shard, RowIndex row, int n) const {
    const int id = of<int>(shard, first.top_tokens, row, n);
    const float x = of<float>(shard, first.top_logprobs, row, n);
    return id < 0 ? 0 : make_key(to_ordered(x), id);
  }
};

// Returns how many keys of a sorted list come before `key`.
__device__ __forceinline__ int count_before(const Key* list, int length, Key key) {
  int past = 0;
#pragma unroll
  for (int step = SHORT_LIST; step; step /= 2)
    if (past + step <= length && list[past + step - 1] > key) past += step;
  return past;
}

// Merges the shards' top-k lists into `s.sorted`, and returns its length. Each round merges the
// best keys so far with as many lists as fit. The whole block calls this, and must have at least
// SHORT_LIST threads.
__device__ __forceinline__ int merge_lists(SelectionScratch& s, const ShardSummaries& summaries,
                                           RowIndex row) {
  const int k = summaries.first.top_count, fit = LIST_CAPACITY / k - 1;
  if (threadIdx.x < k) s.sorted[threadIdx.x] = 0;
  for (int begin = 0; begin < summaries.count; begin += fit) {
    const int keys = (1 + min(fit, summaries.count - begin)) * k;
    for (int i = threadIdx.x; i < keys; i += blockDim.x)
      s.list[i] = i < k ? s.sorted[i] : summaries.key(begin + i / k - 1, row, i % k);
    __syncthreads();
    for (int i = threadIdx.x; i < keys; i += blockDim.x) {
      const Key key = s.list[i];
      int rank = 0;
#pragma unroll 4
      for (int list = begin ? 0 : k; list < keys; list += k)
        rank += count_before(s.list + list, k, key);
      if (key && rank < k) s.sorted[rank] = key;
    }
    __syncthreads();
  }
  return __syncthreads_count(threadIdx.x < k && s.sorted[threadIdx.x]);
}
