// The Edits (row/row.cuh) that a Decoder applies to a row: those that it shares with beam search,
// and then DRY.
#pragma once
#include "decoder/window.cuh"

// These two do what `penalised` does, and then apply `shared<DryTable>()`. The second also counts
// the block's PendingTokens and LeavingIds, which are not in the marks.
__device__ __noinline__ float penalised_in_step(float x, u32 mark, int id, HashTable table,
                                                PenaltyValues penalty_values) {
  const DryTable dry = shared<DryTable>();
  return dry.penalised(apply_mark(x, mark, id, table, penalty_values, {}), id);
}

__device__ __noinline__ float penalised_after_drafts(float x, u32 mark, int id, HashTable table,
                                                     PenaltyValues penalty_values) {
  const DryTable dry = shared<DryTable>();
  const PendingTokens& pending = shared<PendingTokens>();
  CountChange change = shared<LeavingIds>().change_of(id);
#pragma unroll 1
  for (int i = 0; i < pending.count; ++i) change.by += pending.tokens[i] == id;
  return dry.penalised(apply_mark(x, mark, id, table, penalty_values, change), id);
}

struct StepEdits : PenaltyEdits {
  __device__ float marked_value(float x, u32 mark, int id) const {
    return mark == MARK_SEEN ? penalty_values.apply_repetition(x)
                             : penalised_in_step(x, mark, id, table, penalty_values);
  }
};

// The edits for the token after some drafts. A draft without a mark counts as having MARK_SEEN.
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
    return penalised_after_drafts(x, mark, id, table, penalty_values);
  }
};

// Returns the edits for the token after `drafted` drafts, and fills `shared<DryTable>()`. One
// thread calls this. `own_bans` is a bitmap to use in place of the slot's, or null.
__device__ __forceinline__ PenaltyEdits load_edits(const DecoderState& s,
                                                   const RequestSnapshot& snapshot, int drafted,
                                                   Bitmask mask, const u32* own_bans) {
  const RowRules row_rules = snapshot.row_rules(s);
  const u32* bans = own_bans ? own_bans : row_rules.bans(snapshot.generated + drafted);
  shared<DryTable>() =
      snapshot.request.has_dry ? s.dry_of(snapshot.slot).table(drafted) : DryTable{};
  return row_rules.penalties(mask, bans);
}
