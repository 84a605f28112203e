// What the kernels of `verify` share. The first draws every position of every row at once, each as
// if the drafts before it had been accepted. The second commits the tokens that were reached.
#pragma once
#include "decoder/commit.cuh"

// A position's outcome is its token or one of these. A status is `FAILED - status`.
constexpr int PENDING = -1, SKIPPED = -2, FAILED = -3;

// What the first kernel leaves for the second, for each slot and each of its `positions`.
struct Scratch {
  int* outcomes;  // PENDING between calls
  Records records;
  u32* allowed;  // a bitmap of bans for each position but the first
  int positions;
};

struct VerifyArgs {
  DecoderState state;
  Scratch scratch;
  Array logits, bitmask;  // by position, then by row; if ragged, by position alone
  Array drafts, slots, offsets, tokens, counts;
  int rows, draft_count;
  i64 ragged_rows;  // of logits
  int mask_words;   // negative if there is no mask
  int blocks;       // a position
  bool drafting;    // for `draft`: only the position after all drafts is drawn, into `tokens`
};

// Where a row's logits are.
struct LogitSpan {
  i64 first;
  int count;  // 0 if its offsets make no sense
};

__device__ __forceinline__ LogitSpan span_of(const VerifyArgs& args, int row) {
  if (!args.offsets.data) return {0, args.draft_count + 1};
  const u64 first = args.offsets.integer(row), end = args.offsets.integer(row + 1);
  const bool valid = first <= end && end <= args.ragged_rows && end - first <= args.draft_count + 1;
  return valid ? LogitSpan{i64(first), int(end - first)} : LogitSpan{0, 0};
}

// A draft that is no id becomes -1.
__device__ __forceinline__ int draft_at(const VerifyArgs& args, int row, int n) {
  const u64 id = args.drafts.integer(row, n);
  return id < args.state.vocab_size ? int(id) : -1;
}

// Penalties that also count the drafts in the block's PendingTokens, without a write to the marks.
struct DraftEdits : PenaltyEdits {
  template <int Chunks>
  __device__ __forceinline__ EditBits fetch(u32 first) const {
    EditBits edit = PenaltyEdits::fetch<Chunks>(first);
    if (!marks.planes) return edit;
    const PendingTokens& pending = shared<PendingTokens>();
    u32 drafted = 0;
#pragma unroll 1
    for (int i = 0; i < pending.count; ++i)
      if (const u32 gap = pending.tokens[i] - first;
          gap < Chunks * CHUNK_STRIDE && gap % CHUNK_STRIDE < CHUNK)
        drafted |= 1u << (gap / CHUNK_STRIDE * CHUNK + gap % CHUNK);
    static_assert(MARK_SEEN == 1);
    edit.planes.x |= drafted & ~edit.marked();
    return edit;
  }

  __device__ float marked_value(float x, u32 mark, int id) const {
    const PendingTokens& pending = shared<PendingTokens>();
    int times = 0;
#pragma unroll 1
    for (int i = 0; i < pending.count; ++i) times += pending.tokens[i] == id;
    return penalised(x, mark, id, table, penalty_values, times);
  }
};
