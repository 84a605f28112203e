// What the two kernels of `verify`, the speculative decoding step, share. `draw_ahead` draws every
// position of every row at once, each as if the drafts before it had been accepted. `accept` then
// commits the tokens of the positions that were reached.
#pragma once
#include "decoder/commit.cuh"

// A position's outcome is its token, PENDING, SKIPPED, or `FAILED - status` if its draw failed.
constexpr int PENDING = -1, SKIPPED = -2;

// What `draw_ahead` leaves for `accept`, for each slot and each of its `positions`.
struct VerifyScratch {
  int* outcomes;  // all PENDING between calls
  LogprobArrays records;
  u32* allowed;  // a bitmap of allowed ids for each position but the first
  int positions;

  // Returns a position's bitmap of allowed ids. The first position has the slot's own.
  __device__ TokenBitmap bans(const RowRules& row_rules, int position) const {
    if (!position) return row_rules.allowed();
    return row_rules.bitmap(allowed, row_rules.slot * (positions - 1) + position - 1);
  }
};

struct VerifyArgs {
  DecoderState state;
  VerifyScratch scratch;
  Array logits, bitmask;  // indexed by position and then by row or, if ragged, by position alone
  Array drafts, slots, offsets, tokens, counts;
  int rows, draft_count;
  i64 ragged_rows;  // the number of rows of ragged logits
  int mask_words;   // negative if there is no mask
  int blocks;       // blocks per position
  bool drafting;    // set by `draft`, which draws only the position after all drafts, into `tokens`
};

// The positions in `logits` that belong to one row.
struct LogitSpan {
  i64 first;
  int count;  // 0 if the row's offsets are invalid
};

__device__ __forceinline__ LogitSpan span_of(const VerifyArgs& args, int row) {
  if (!args.offsets.data) return {0, args.draft_count + 1};
  const u64 first = args.offsets.integer(row), end = args.offsets.integer(row + 1);
  const bool valid = first <= end && end <= args.ragged_rows && end - first <= args.draft_count + 1;
  return valid ? LogitSpan{i64(first), int(end - first)} : LogitSpan{0, 0};
}

// Returns a row's nth draft, or -1 if it is not an id of the vocabulary.
__device__ __forceinline__ int draft_at(const VerifyArgs& args, int row, int n) {
  const u64 id = args.drafts.integer(row, n);
  return id < args.state.vocab_size ? int(id) : -1;
}
