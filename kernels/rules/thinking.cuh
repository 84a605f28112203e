// The thinking budget. A block of thinking starts with an opener and ends with a closer, each a
// sequence of ids. Once an open block has used up its budget, the closer is forced.
#pragma once
#include "rules/history.cuh"

struct Thinking {
  int budget;
  int opener_count, closer_count;  // their lengths in ids, or 0 without a budget
  int opened_at;  // the index just after the open block's opener, or 0 if no block is open
};

// A slot's opener and closer. The closer starts at index MAX_THINKING_IDS.
struct ThinkingMarkers {
  const int* ids;

  __device__ const int* opener() const { return ids; }
  __device__ const int* closer() const { return ids + MAX_THINKING_IDS; }

  // Returns the new `opened_at`, for a history that has grown by one id since `thinking` was
  // updated.
  __device__ int opened_at(const Thinking& thinking, const History& history) const {
    if (history.ends_with(opener(), thinking.opener_count, thinking.opener_count))
      return history.size();
    const bool closed = history.ends_with(closer(), thinking.closer_count, thinking.closer_count);
    return closed ? 0 : thinking.opened_at;
  }

  // Returns the token that the budget forces next, or -1. The model may have begun the closer
  // itself.
  __device__ int forced(const Thinking& thinking, const History& history) const {
    if (!thinking.opened_at || history.size() - thinking.opened_at < thinking.budget) return -1;
    int begun = max(thinking.closer_count - 1, 0);
#pragma unroll 1
    while (!history.ends_with(closer(), begun, begun)) --begun;
    return closer()[begun];
  }
};

// Returns the index just after the last occurrence of a marker in the history's stored ids, or 0 if
// there is none. The whole block calls this.
__device__ __forceinline__ int after_last(const History& history, const int* marker, int count) {
  u32 end = 0;
  history.for_each_index_of(marker[count - 1], [&](int i) {
    if (History{.stored = history.stored, .stored_count = i + 1}.ends_with(marker, count, count))
      end = max(end, u32(i + 1));
  });
  return block_max(end);
}
