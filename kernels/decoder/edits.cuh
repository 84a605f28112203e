// The Edits (row/row.cuh) that a Decoder applies to a row: those that it shares with beam search,
// and then DRY.
#pragma once
#include "decoder/window.cuh"

struct StepEdits : PenaltyEdits {
  DryTable dry;

  __device__ float marked_value(float x, u32 mark, int id) const {
    x = PenaltyEdits::marked_value(x, mark, id);
    return dry.capacity ? dry.penalised(x, id) : x;
  }
};

// StepEdits that also count the block's PendingTokens and LeavingIds, without writing to the marks.
struct DraftEdits : StepEdits {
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
    CountChange change = shared<LeavingIds>().change_of(id);
#pragma unroll 1
    for (int i = 0; i < pending.count; ++i) change.by += pending.tokens[i] == id;
    x = penalised(x, mark, id, table, penalty_values, change);
    return dry.capacity ? dry.penalised(x, id) : x;
  }
};

// Returns the edits for the token after `drafted` drafts. `own_bans` is a bitmap to use in place of
// the slot's, or null.
__device__ __forceinline__ StepEdits edits_after(const DecoderState& s,
                                                 const RequestSnapshot& snapshot, int drafted,
                                                 Bitmask mask, const u32* own_bans) {
  const RowRules row_rules = snapshot.row_rules(s);
  const u32* bans = own_bans ? own_bans : row_rules.bans(snapshot.generated + drafted);
  return {row_rules.penalties(mask, bans),
          snapshot.request.has_dry ? s.dry_of(snapshot.slot).table(drafted) : DryTable{}};
}
