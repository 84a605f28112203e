// Draws the token that would follow some drafts: the first half of `verify`, and all of `draft`.
//
// The teams go through all rows' first positions, then their second, and so on. So at large batch a
// position mostly starts after the one before it has ended, and need not be read if that differed.
#include "decoder/drafts.cuh"
#include "decoder/draw.cuh"

// Loads the first `count` drafts into the Run, and says whether the position after them is out of
// reach. The whole block calls it; it holds the barrier that `load_turn` needs.
__device__ __forceinline__ bool load_drafts(const VerifyArgs& args, int row, int slot, int count) {
  Run& run = shared<Run>();
  bool refused = false;
  if (threadIdx.x == blockDim.x - 1) run.count = count;
  if (const u32 n = threadIdx.x - 32; n < count && slot >= 0) {
    // A team's blocks could see different outcomes, and small batches gain nothing from them.
    const volatile int* outcomes = args.scratch.outcomes + slot * args.scratch.positions;
    const int outcome = args.blocks == 1 && !args.drafting ? outcomes[n] : PENDING;
    const int draft = run.tokens[n] = draft_at(args, row, n);
    refused = draft < 0 || (outcome != PENDING && outcome != draft);
  }
  return __syncthreads_or(refused);
}

// Whether the drafts end the request. The whole block calls it.
__device__ __noinline__ bool ended_by_drafts(const DecoderState& s) {
  return __syncthreads_or(warp() == 0 && judge(s, shared<Run>().count).finish != FINISH_RUNNING);
}

// One block of the team writes the bans for a position, for all of them to read.
__device__ __noinline__ void write_own_bans(const DecoderState& s, Allowed to) {
  assigned(s).write_bans(history_with(s, shared<Run>().count), to);
  __threadfence();
  __syncthreads();
}

// Kept in shared memory, where it costs no register during the scan and the draw.
struct Ahead {
  int row, cell;  // the second in the Scratch
};

__device__ __forceinline__ void leave_outcome(const VerifyArgs& args, Ahead at, int outcome) {
  if (args.drafting) args.tokens.at<i64>(at.row) = max(outcome, -1);
  else if (at.cell >= 0) args.scratch.outcomes[at.cell] = outcome;
}

template <class T>
__global__ void __launch_bounds__(512, 2) draw_ahead(const GRID_CONSTANT VerifyArgs args) {
  await_earlier_kernels();
  let_next_kernel_start();
  using R = Row<T, Drafted>;
  const DecoderState& s = args.state;
  const Team team(args.blocks);
  const int row = u32(team.row()) % args.rows;
  const int position = args.drafting ? args.draft_count : u32(team.row()) / args.rows;
  const Span span = span_of(args, row);
  const RowIndex index(span.first + position, row);
  const Logits<T> logits{&args.logits.at<char>(index), args.logits.step, s.vocab_size};
  if (position < span.count && (team.blocks > 1 || !position)) team.prefetch_row(logits);

  const int slot = slot_of(s, args.slots, row);
  const Ahead at{row, slot < 0 ? -1 : slot * args.scratch.positions + position};
  load_turn(s, slot);
  bool skipped = load_drafts(args, row, slot, position);
  skipped |= position >= min(span.count, room_left(s));
  if (args.drafting && position && !skipped) skipped = ended_by_drafts(s);

  const RuledRow ruled = assigned(s);
  const u32* bans = ruled.bans(shared<Turn>().generated + position);
  if (position && !skipped && ruled.rules.bans_by_history()) {
    const Allowed own = ruled.bitmap(args.scratch.allowed, at.cell - slot - 1);
    if (team.rank() == 0) write_own_bans(s, own);
    bans = own.words;
  }
  team.meet();
  team.meet_again();
  if (skipped) {
    if (team.rank() == 0 && threadIdx.x == 0) leave_outcome(args, at, SKIPPED);
    return team.leave();
  }

  if (threadIdx.x == 0) shared<Ahead>() = at;
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, index);
  if (!scan_turn<Drafted>(s, logits, mask, bans, position, team)) return;
  const Drawn drawn = draw_turn<R>(s, team);
  if (threadIdx.x == 0)
    leave_outcome(args, shared<Ahead>(), drawn.status() ? FAILED - drawn.status() : drawn.token());
  if (!args.drafting && !drawn.status())
    write_records<R>(args.scratch.records, shared<Ahead>().cell, drawn);
}
